"""A context: evaluating batches, and copying the state of its sequences."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError, StartupError
from strata.llama.batch import Batch, Span
from strata.llama.binding import Weights, forget_errors, freer, last_error, pointer_to
from strata.tokens import Logits

MAX_SEQUENCES = 256
CACHE_TYPES = {
    "f32": 0,
    "f16": 1,
    "bf16": 30,
    "q8_0": 8,
    "q4_0": 2,
    "q4_1": 3,
    "iq4_nl": 20,
    "q5_0": 6,
    "q5_1": 7,
}
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}


@dataclass(frozen=True, kw_only=True)
class ContextOptions:
    cells: int
    sequences: int
    batch_tokens: int
    threads: int
    flash_attention: str
    cache_type_k: str
    cache_type_v: str
    # None for the whole batch.
    piece_tokens: int | None = None
    # Rows of logits in a batch, beyond one for each sequence.
    extra_rows: int = 0

    @property
    def computed_tokens(self) -> int:
        """The most that are computed in one piece."""
        return min(self.piece_tokens or self.batch_tokens, self.batch_tokens)


class Context:
    """One unified llama.cpp context, for one thread at a time."""

    def __init__(self, weights: Weights, options: ContextOptions) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = options.cells
        params.n_seq_max = options.sequences
        params.n_outputs_max = min(options.sequences + options.extra_rows, options.batch_tokens)
        params.n_batch = options.batch_tokens
        params.n_ubatch = options.computed_tokens
        params.n_threads = params.n_threads_batch = options.threads
        params.flash_attn_type = _FLASH_ATTENTION[options.flash_attention]
        params.type_k = CACHE_TYPES[options.cache_type_k]
        params.type_v = CACHE_TYPES[options.cache_type_v]
        params.kv_unified, params.swa_full, params.no_perf = True, False, True
        forget_errors()
        self._handle: Any = llama_cpp.llama_init_from_model(weights.handle, params)
        if not self._handle:
            raise StartupError(f"cannot make a context of {options.cells} tokens: {last_error()}")
        self.close = freer(self, llama_cpp.llama_free, self._handle)
        self._memory: Any = llama_cpp.llama_get_memory(self._handle)
        if not self._memory:
            raise StartupError("this model does not generate text")
        self.options, self._weights = options, weights
        self._row = ctypes.c_float * weights.vocabulary_size
        self._batch = Batch(self._handle)

    def decode(self, spans: Sequence[Span]) -> list[Logits | None]:
        """Evaluate one batch. The rows are valid until the next one."""
        rows = self._batch.fill(spans)
        kind = llama_cpp.LLAMA_PROCESS_TYPE_DECODE
        if status := llama_cpp.llama_process(self._handle, kind, self._batch.handle):
            raise EngineError(f"llama.cpp could not evaluate a batch ({status}): {last_error()}")
        return [None if row is None else self._logits(row) for row in rows]

    def _logits(self, index: int) -> Logits:
        row: Any = llama_cpp.llama_get_logits_ith(self._handle, index)
        if not row:
            raise EngineError(f"llama.cpp gave no logits: {last_error()}")
        logits = np.frombuffer(self._row.from_address(ctypes.addressof(row.contents)), np.float32)
        # The row may be saved with a checkpoint after a driver has seen it.
        logits.flags.writeable = False
        return logits

    def remove(self, sequence: int, start: int = 0) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def share(self, source: int, target: int, start: int, end: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)

    def last_position(self, sequence: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, sequence))

    def get_state(self, sequence: int, *, partial: bool) -> NDArray[np.uint8]:
        flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
        size = llama_cpp.llama_state_seq_get_size_ext(self._handle, sequence, flags)
        blob = np.empty(size, np.uint8)
        into = pointer_to(blob, ctypes.c_uint8)
        if not llama_cpp.llama_state_seq_get_data_ext(self._handle, into, size, sequence, flags):
            raise EngineError(f"llama.cpp could not save state: {last_error()}")
        return blob

    def set_state(self, sequence: int, blob: NDArray[np.uint8], *, partial: bool) -> None:
        flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
        data = pointer_to(blob, ctypes.c_uint8)
        if not llama_cpp.llama_state_seq_set_data_ext(
            self._handle, data, len(blob), sequence, flags
        ):
            raise EngineError(f"llama.cpp refused saved state: {last_error()}")
