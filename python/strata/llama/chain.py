"""llama.cpp's samplers, in the order that llama-server applies them."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np

from strata.llama.binding import Tokenizer, freer, keeping_the_gil, pointer_to

# So many candidates take llama.cpp less time than getting the GIL back can.
_FEW_CANDIDATES = 1024
# As in llama-server: how many of the best tokens Mirostat 1 fits its curve to.
_MIROSTAT_TOKENS = 100

_apply_to_few = keeping_the_gil(llama_cpp.llama_sampler_apply)
_accept = keeping_the_gil(llama_cpp.llama_sampler_accept)


@dataclass(frozen=True, kw_only=True)
class ChainOptions:
    """The fields of `Sampling`, with llama.cpp's defaults."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    infill: bool = False
    seed: int = 0


class Chain:
    """All but the bias and the penalties, which come with the candidates."""

    def __init__(self, tokenizer: Tokenizer, options: ChainOptions) -> None:
        params = llama_cpp.llama_sampler_chain_default_params()
        params.no_perf = True
        self._handle = llama_cpp.llama_sampler_chain_init(params)
        freer(self, llama_cpp.llama_sampler_free, self._handle)
        for sampler in (_mirostat if options.mirostat else _usual)(tokenizer, options):
            llama_cpp.llama_sampler_chain_add(self._handle, sampler)
        # Three words for each: its id, its logit and room for its probability.
        self.candidates = np.empty(3 * tokenizer.size, np.uint32)
        self._first = pointer_to(self.candidates, llama_cpp.llama_token_data)
        self._array = llama_cpp.llama_token_data_array()
        self._pointer = ctypes.pointer(self._array)

    def choose(self, count: int, *, is_sorted: bool) -> int:
        """Pick from so many of `candidates`, which this reorders."""
        array = self._array
        array.data, array.size, array.selected, array.sorted = self._first, count, -1, is_sorted
        apply = _apply_to_few if count <= _FEW_CANDIDATES else llama_cpp.llama_sampler_apply
        apply(self._handle, self._pointer)
        return int(array.data[array.selected].id)

    def accept(self, token: int) -> None:
        _accept(self._handle, token)


def _usual(tokenizer: Tokenizer, options: ChainOptions) -> Iterator[Any]:
    # Setting it up takes a pass over the vocabulary for each breaker.
    if options.dry_multiplier:
        breakers = [text.encode(errors="replace") for text in options.dry_sequence_breakers]
        yield llama_cpp.llama_sampler_init_dry(
            tokenizer.handle,
            options.dry_multiplier,
            options.dry_base,
            options.dry_allowed_length,
            options.dry_penalty_last_n,
            (ctypes.c_char_p * len(breakers))(*breakers),
            len(breakers),
        )
    yield llama_cpp.llama_sampler_init_top_n_sigma(options.top_n_sigma)
    yield llama_cpp.llama_sampler_init_top_k(options.top_k)
    yield llama_cpp.llama_sampler_init_typical(options.typical_p, 1)
    yield llama_cpp.llama_sampler_init_top_p(options.top_p, 1)
    yield llama_cpp.llama_sampler_init_min_p(options.min_p, 1)
    yield llama_cpp.llama_sampler_init_xtc(
        options.xtc_probability, options.xtc_threshold, 1, options.seed
    )
    yield llama_cpp.llama_sampler_init_temp_ext(
        options.temperature, options.dynatemp_range, options.dynatemp_exponent
    )
    if options.infill:
        yield llama_cpp.llama_sampler_init_infill(tokenizer.handle)
    yield llama_cpp.llama_sampler_init_dist(options.seed)


def _mirostat(tokenizer: Tokenizer, options: ChainOptions) -> Iterator[Any]:
    yield llama_cpp.llama_sampler_init_temp(options.temperature)
    given = options.seed, options.mirostat_tau, options.mirostat_eta
    if options.mirostat == 1:
        yield llama_cpp.llama_sampler_init_mirostat(tokenizer.size, *given, _MIROSTAT_TOKENS)
    else:
        yield llama_cpp.llama_sampler_init_mirostat_v2(*given)
