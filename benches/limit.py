"""The limit: what bare `llama_process` needs for a batch of tokens at a context length."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median, median_low
from typing import Self

import numpy as np

from benches.token_counter import Extent
from strata.llama.batch import Span
from strata.llama.context import Context, ContextOptions
from strata.llama.weights import Weights
from strata.settings import Settings

BATCH_TOKENS = 512
FLASH_SETTINGS = ("on", "off")
_BLOCK_TOKENS = 128
_REPEATS = 3
_MAIN, _SPARE = 0, 1


@dataclass(frozen=True)
class Limit:
    held_tokens: int
    batch_tokens: int
    seconds_by_flash: dict[str, float]

    @classmethod
    def median_of(cls, limits: Sequence[Self]) -> Self:
        return cls(
            median_low(limit.held_tokens for limit in limits),
            median_low(limit.batch_tokens for limit in limits),
            {f: median(limit.seconds_by_flash[f] for limit in limits) for f in FLASH_SETTINGS},
        )

    @property
    def flash(self) -> str:
        """The faster flash-attention setting."""
        return min(self.seconds_by_flash, key=self.seconds_by_flash.__getitem__)

    @property
    def seconds(self) -> float:
        return self.seconds_by_flash[self.flash]


class BareModel:
    def __init__(self, path: Path, threads: int) -> None:
        self._weights = Weights(Settings(model=path))
        self._threads = threads
        self._random = np.random.default_rng(0)

    def limit(self, extent: Extent) -> Limit:
        seconds = {flash: self._seconds(extent, flash) for flash in FLASH_SETTINGS}
        return Limit(extent.held_tokens, extent.floor_tokens, seconds)

    def close(self) -> None:
        self._weights.close()

    def _seconds(self, extent: Extent, flash: str) -> float:
        batch = extent.floor_tokens
        repeats = _REPEATS if batch < BATCH_TOKENS // 2 else 1
        # Each repeat adds its tokens, so it is the middle one that runs at the length asked for.
        held = max(0, extent.held_tokens - repeats // 2 * batch)
        options = ContextOptions(
            cells=held + repeats * batch + 2 * BATCH_TOKENS,
            sequences=2,
            batch_tokens=BATCH_TOKENS,
            threads=self._threads,
            flash_attention=flash,
            cache_type_k="f16",
            cache_type_v="f16",
        )
        with closing(Context(self._weights, options)) as context:
            self._fill(context, held)
            return median(self._read(context, _MAIN, batch) for _ in range(repeats))

    def _fill(self, context: Context, tokens: int) -> None:
        """Give the main sequence that many cells.

        Attention costs the same whatever its cells hold, so copies of one block stand in for a
        read of minutes. They share their positions, which a sliding window cannot allow.
        """
        if self._weights.window_tokens or tokens <= _BLOCK_TOKENS:
            self._read(context, _MAIN, tokens)
            return
        self._read(context, _SPARE, _BLOCK_TOKENS)
        block = context.get_state(_SPARE, partial=False)
        for _ in range(tokens // _BLOCK_TOKENS - 1):
            context.set_state(_SPARE, block, partial=False)
            context.share(_SPARE, _MAIN, 0, -1)
        context.remove(_SPARE)
        # A real read of the rest also pages in the compute buffers for this length.
        self._read(context, _MAIN, _BLOCK_TOKENS + tokens % _BLOCK_TOKENS)

    def _read(self, context: Context, sequence: int, count: int) -> float:
        tokens = self._random.integers(self._weights.vocabulary_size, size=count, dtype=np.int32)
        position = context.last_position(sequence) + 1
        spans = [
            Span(
                sequence, position + at, tokens[at : at + BATCH_TOKENS], at + BATCH_TOKENS >= count
            )
            for at in range(0, count, BATCH_TOKENS)
        ]
        start = time.perf_counter()
        for span in spans:
            context.decode([span])
        return time.perf_counter() - start
