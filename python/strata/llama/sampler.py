"""Choosing a token from a row of logits."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError, InvalidRequestError
from strata.llama.binding import CANDIDATE, Chain, ChainOptions
from strata.request import Sampling
from strata.tokens import Logits, Tokens

# OpenAI documents -100 as a ban. Merely adding it would not stop a confident model.
BAN_BIAS = -100.0
# llama.cpp takes the one seed above these to mean "random".
_SEEDS = 2**32 - 1
# How many interleaved groups the row is cut into to find a bound on its best logits.
_GROUPS = 1024

_LLAMA_DEFAULTS = ChainOptions(
    temperature=0.8,
    top_k=40,
    top_p=0.95,
    min_p=0.05,
    typical_p=1.0,
    repeat_penalty=1.0,
    repeat_last_n=64,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    seed=0,
)
_METADATA_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repeat_penalty": ("penalty_repeat", float),
    "repeat_last_n": ("penalty_last_n", int),
}


def recommended_options(metadata: Callable[[str], str | None]) -> ChainOptions:
    """The GGUF's own sampling settings, and llama.cpp's for the rest."""
    given: dict[str, Any] = {}
    for name, (key, kind) in _METADATA_KEYS.items():
        try:
            given[name] = kind(float(metadata(f"general.sampling.{key}") or ""))
        except (ValueError, OverflowError):
            continue
    return replace(_LLAMA_DEFAULTS, **given)


def chain_options(sampling: Sampling, defaults: ChainOptions, context_tokens: int) -> ChainOptions:
    given = {name: getattr(sampling, name) for name in vars(defaults)}
    options = replace(defaults, **{name: v for name, v in given.items() if v is not None})
    if options.repeat_penalty <= 0:
        raise InvalidRequestError("repeat_penalty must be above 0", "repeat_penalty")
    last_n = options.repeat_last_n
    return replace(
        options,
        top_k=min(max(options.top_k, 0), 2**31 - 1),
        repeat_last_n=context_tokens if last_n < 0 else min(last_n, context_tokens),
        seed=options.seed % _SEEDS if sampling.is_seeded else secrets.randbelow(_SEEDS),
    )


class Sampler:
    """llama.cpp's own samplers, for one reply. Penalties see only the accepted tokens."""

    def __init__(
        self,
        vocabulary_size: int,
        options: ChainOptions,
        logit_bias: dict[int, float],
        suppressed_tokens: Sequence[int] = (),
    ) -> None:
        for token in logit_bias:
            if not 0 <= token < vocabulary_size:
                message = f"logit_bias names token {token}, but there are only {vocabulary_size}"
                raise InvalidRequestError(message, "logit_bias")
        biases = logit_bias | dict.fromkeys(suppressed_tokens, BAN_BIAS)
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(
            [-np.inf if bias <= BAN_BIAS else min(bias, 1e9) for bias in biases.values()],
            np.float32,
        )
        self._chain = Chain(vocabulary_size, options)
        self._top_k = 1 if options.temperature <= 0 and options.typical_p >= 1 else options.top_k
        penalties = (
            options.repeat_penalty - 1,
            options.presence_penalty,
            options.frequency_penalty,
        )
        self._penalty_tokens = options.repeat_last_n if any(penalties) else 0
        self._accepted: list[int] = []

    def sample(self, logits: Logits, allowed: NDArray[np.bool_] | None = None) -> int:
        """Choose among the `allowed` tokens. `logits` stays as it is."""
        scores = logits if allowed is None else np.where(allowed, logits, np.float32(-np.inf))
        if len(self._biased):
            biased = scores.copy()
            biased[self._biased] += self._biases
            # Where bans leave a constraint no token, the constraint wins.
            if biased.max() > -np.inf:
                scores = biased
        tokens = self._contenders(scores)
        candidates = np.zeros(len(tokens), CANDIDATE)
        candidates["id"], candidates["logit"] = tokens, scores[tokens]
        return self._chain.choose(candidates)

    def accept(self, token: int) -> None:
        if self._penalty_tokens:
            self._accepted.append(token)
            self._chain.accept(token)

    def _contenders(self, scores: Logits) -> Tokens:
        """A few tokens that include the top k, so that llama.cpp need not sort the vocabulary."""
        penalised = self._accepted[-self._penalty_tokens :]
        needed = self._top_k + len(penalised)
        bound = np.finfo(np.float32).min
        if self._top_k and needed <= _GROUPS <= len(scores):
            # If n groups each have a logit at or above the bound, the best n all reach it.
            best = scores[: len(scores) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
            best.partition(_GROUPS - needed)
            bound = max(bound, best[_GROUPS - needed])
        contends = scores >= bound
        if penalised:
            # A negative penalty can lift a token from anywhere.
            contends[penalised] = scores[penalised] > -np.inf
        tokens = np.flatnonzero(contends).astype(np.int32)
        if not len(tokens):
            raise EngineError("the model gave no token a finite logit")
        return tokens
