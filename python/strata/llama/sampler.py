"""Choosing a token from a row of logits.

The Rust core applies the bias and the penalties, and picks the candidates. llama.cpp's samplers
then choose among those what they would have chosen from the whole row.
"""

import math
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata._core import Cut, Picker
from strata.errors import EngineError, InvalidRequestError
from strata.llama.binding import Tokenizer
from strata.llama.chain import Chain, ChainOptions
from strata.request import Sampling
from strata.tokens import Logits, Tokens

# OpenAI documents -100 as a ban. Merely adding it would not stop a confident model.
BAN_BIAS = -100.0
MAX_BREAKERS = 32
# The infill sampler compares each candidate with every other.
_INFILL_CANDIDATES = 256
# llama.cpp takes the one seed above these to mean "random".
_SEEDS = 2**32 - 1
_MAX_INT = 2**31 - 1
# Where nothing truncates, a token is left out if it is e to this power less likely than the best.
_NEGLIGIBLE = 30

_METADATA_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repeat_penalty": ("penalty_repeat", float),
    "repeat_last_n": ("penalty_last_n", int),
    "xtc_probability": ("xtc_probability", float),
    "xtc_threshold": ("xtc_threshold", float),
    "mirostat": ("mirostat", int),
    "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
}


def recommended_options(metadata: Callable[[str], str | None]) -> ChainOptions:
    """The GGUF's own sampling settings that are valid, and llama.cpp's for the rest."""
    given: dict[str, Any] = {}
    for name, (key, kind) in _METADATA_KEYS.items():
        with suppress(ValueError, OverflowError, InvalidRequestError):
            value = {name: kind(float(metadata(f"general.sampling.{key}") or ""))}
            _check(ChainOptions(**value))
            given |= value
    return ChainOptions(**given)


def chain_options(sampling: Sampling, defaults: ChainOptions, context_tokens: int) -> ChainOptions:
    given = {name: getattr(sampling, name) for name in vars(defaults)}
    options = replace(defaults, **{name: v for name, v in given.items() if v is not None})
    _check(options)

    def window(tokens: int) -> int:
        return context_tokens if tokens < 0 else min(tokens, context_tokens)

    return replace(
        options,
        top_k=min(max(options.top_k, 0), _MAX_INT),
        repeat_last_n=window(options.repeat_last_n),
        dry_penalty_last_n=window(options.dry_penalty_last_n),
        dry_allowed_length=window(options.dry_allowed_length),
        seed=options.seed % _SEEDS if sampling.is_seeded else secrets.randbelow(_SEEDS),
    )


def _check(options: ChainOptions) -> None:
    breakers = options.dry_sequence_breakers
    rules = {
        "repeat_penalty": (options.repeat_penalty > 0, "above 0"),
        "dry_multiplier": (options.dry_multiplier >= 0, "0 or more"),
        "dry_base": (options.dry_base >= 1, "1 or more"),
        "dry_allowed_length": (options.dry_allowed_length >= 0, "0 or more"),
        "dry_sequence_breakers": (
            len(breakers) <= MAX_BREAKERS and all(text and "\0" not in text for text in breakers),
            f"at most {MAX_BREAKERS} texts, none of them empty or with a NUL",
        ),
        "top_k": (
            not options.infill or 0 < options.top_k <= _INFILL_CANDIDATES,
            f"among the samplers, and between 1 and {_INFILL_CANDIDATES}, for infill",
        ),
        "mirostat": (options.mirostat in (0, 1, 2), "0, 1 or 2"),
        "mirostat_tau": (0 <= options.mirostat_tau <= 50, "between 0 and 50"),
        "mirostat_eta": (0 <= options.mirostat_eta <= 1, "between 0 and 1"),
    }
    for name, (holds, demand) in rules.items():
        if not holds:
            raise InvalidRequestError(f"{name} must be {demand}", name)


class Sampler:
    """For one reply. As in llama-server, the penalties also see the end of the prompt."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: ChainOptions,
        logit_bias: Mapping[int, float],
        prompt: Tokens,
    ) -> None:
        for token in logit_bias:
            if not 0 <= token < tokenizer.size:
                message = f"logit_bias names token {token}, but there are only {tokenizer.size}"
                raise InvalidRequestError(message, "logit_bias")
        biases = {
            token: -math.inf if bias <= BAN_BIAS else min(bias, 1e9)
            for token, bias in logit_bias.items()
        }
        penalties = options.repeat_penalty, options.frequency_penalty, options.presence_penalty
        # Mirostat replaces all other samplers.
        is_penalised = penalties != (1, 0, 0) and not options.mirostat
        penalty_tokens = options.repeat_last_n if is_penalised else 0
        dry_tokens = options.dry_penalty_last_n if options.dry_multiplier else 0
        self._picker = Picker(biases, penalty_tokens, *penalties)
        self._cut, self._is_sorted = _cut_for(options, dry_tokens)
        # A nucleus has been cut already.
        self._chain = Chain(tokenizer, replace(options, top_p=1.0) if self._is_sorted else options)
        self._looks_back = max(penalty_tokens, dry_tokens)
        if self._looks_back:
            for token in prompt[prompt >= 0][-self._looks_back :].tolist():
                self.accept(token)

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        """Choose among the `allowed` tokens, also if all are banned. `logits` stays as it is."""
        scores = logits if allowed is None else np.where(allowed, logits, np.float32(-np.inf))
        if not (count := self._picker.pick(scores, self._cut, self._chain.candidates)):
            raise EngineError("the model gave no token a finite logit")
        return self._chain.choose(count, is_sorted=self._is_sorted)

    def accept(self, token: int) -> None:
        if self._looks_back:
            self._picker.accept(token)
            self._chain.accept(token)


def _cut_for(options: ChainOptions, dry_tokens: int) -> tuple[Cut, bool]:
    """Which tokens the chain has to see, and whether those are a nucleus."""
    everything = Cut.within(math.inf), False
    if options.mirostat or options.top_n_sigma > 0:
        return everything
    # These may remove the best token.
    is_plain = options.typical_p >= 1 and options.xtc_probability <= 0 and not options.infill
    is_greedy = is_plain and options.temperature <= 0 and options.dynatemp_range <= 0
    if top_k := 1 if is_greedy else options.top_k:
        # DRY only lowers logits, and only those of recent tokens.
        return Cut.best(top_k + dry_tokens), False
    if dry_tokens or options.typical_p < 1:
        return everything
    if options.top_p < 1:
        return Cut.nucleus(options.top_p, min(options.min_p, 1)), True
    if options.min_p > 0:
        # A little further, so that llama.cpp's own rounding decides at the edge.
        return Cut.within(max(-math.log(options.min_p), 0) + 0.01), False
    if is_plain and options.dynatemp_range <= 0:
        return Cut.within(_NEGLIGIBLE * options.temperature), False
    return everything
