"""A context: evaluating batches, and copying the state of its sequences."""

import ctypes
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError, StartupError
from strata.llama.batch import Batch, Hidden, ImageSpan, Span
from strata.llama.binding import freer, keeping_the_gil, pointer_to
from strata.llama.log import Transcript
from strata.llama.weights import Weights
from strata.settings import POOLINGS, Rope
from strata.tokens import Logits

MAX_SEQUENCES = 256
# Out of memory, or a failed computation. Either may leave other sequences' state half moved.
_DEVICE_FAILED = -2, -3
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_ON_DEVICE = llama_cpp.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
CACHE_TYPES = {
    "f32": 0,
    "f16": 1,
    "bf16": 30,
    "f8_e4m3": 43,
    "q8_0": 8,
    "q4_0": 2,
    "q4_1": 3,
    "iq4_nl": 20,
    "q5_0": 6,
    "q5_1": 7,
}
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_ROPE_SCALING = {"none": 0, "linear": 1, "yarn": 2}

_logits_address = keeping_the_gil(llama_cpp.llama_get_logits_ith)
_logits_address.restype = ctypes.c_void_p
_pooled = keeping_the_gil(llama_cpp.llama_get_embeddings_seq)
_performance = keeping_the_gil(llama_cpp.llama_perf_context)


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
    # For batches of several tokens; None for `threads`.
    batch_threads: int | None = None
    kv_offload: bool = True
    # Room on the GPUs for the most used of the experts that are in RAM.
    expert_cache_bytes: int = 0
    # The share of that cache's misses that the CPU computes, which spares their upload.
    expert_cache_cpu_share: float = 0.0
    # So many earlier recurrent states are kept for each sequence, after a batch that is that short.
    rollback_tokens: int = 0
    # How many of the sequences only hold a recurrent state while a draft is tried.
    shadows: int = 0
    # Or else, how many sequences may have a copy of theirs on the device for that.
    state_copies: int = 0
    # It runs the draft head in place of the model.
    is_head: bool = False
    rope: Rope = field(default_factory=Rope)
    # Set for one that gives embeddings or scores in place of logits.
    pooling: str | None = None

    @property
    def computed_tokens(self) -> int:
        """The most that are computed in one piece."""
        return min(self.piece_tokens or self.batch_tokens, self.batch_tokens)


def _params(options: ContextOptions, *, is_dry_run: bool) -> Any:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = options.cells
    params.n_seq_max = options.sequences
    if is_dry_run:
        # llama.cpp allocates the copies later, so sequences stand in for them in an estimate.
        params.n_seq_max += -(-options.state_copies // (1 + options.rollback_tokens))
    params.n_outputs_max = min(options.sequences + options.extra_rows, options.batch_tokens)
    params.n_batch = options.batch_tokens
    params.n_ubatch = options.computed_tokens
    params.n_threads = options.threads
    params.n_threads_batch = options.batch_threads or options.threads
    params.flash_attn_type = _FLASH_ATTENTION[options.flash_attention]
    params.type_k = CACHE_TYPES[options.cache_type_k]
    params.type_v = CACHE_TYPES[options.cache_type_v]
    params.n_rs_seq = options.rollback_tokens
    if options.is_head:
        params.ctx_type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP
    if options.pooling:
        params.embeddings, params.pooling_type = True, POOLINGS.index(options.pooling)
    params.moe_cache_size = options.expert_cache_bytes
    params.moe_cache_cpu_share = options.expert_cache_cpu_share
    params.offload_kqv = options.kv_offload
    params.kv_unified, params.swa_full, params.no_perf = True, False, True
    rope = asdict(options.rope)
    rope["rope_scaling_type"] = _ROPE_SCALING.get(rope.pop("rope_scaling"))
    for name, value in rope.items():
        if value is not None:
            setattr(params, name, value)
    return params


@lru_cache(1024)
def _row_at(address: int, size: int) -> Logits:
    logits = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (size,))
    # The row may be saved with a checkpoint after a driver has seen it.
    logits.flags.writeable = False
    return logits


def _copied(rows: Any, count: int, width: int) -> Hidden:
    if not rows:
        raise EngineError("llama.cpp gave no embedding")
    return np.ndarray((count, width), np.float32, ctypes.string_at(rows, 4 * count * width))


class Context:
    """One unified llama.cpp context, for one thread at a time."""

    def __init__(self, weights: Weights, options: ContextOptions) -> None:
        with Transcript(quiet=weights.is_dry_run) as said:
            self._handle: Any = llama_cpp.llama_init_from_model(
                weights.handle, _params(options, is_dry_run=weights.is_dry_run)
            )
        if not self._handle:
            raise StartupError(f"cannot make a context of {options.cells} tokens: {said.reason}")
        self.close = freer(self, llama_cpp.llama_free, self._handle)
        self._memory: Any = llama_cpp.llama_get_memory(self._handle)
        if not (self._memory or options.pooling):
            self.close()
            raise StartupError("this model does not generate text")
        self.options, self._weights, self.log_lines = options, weights, said.lines
        # As llama.cpp settled it.
        self.flash_attention = options.flash_attention
        if options.flash_attention == "auto":
            is_on = any(line.endswith("Flash Attention enabled") for line in said.lines)
            self.flash_attention = "on" if is_on else "off"
        # Set for good once a device has failed: nothing in the context can be trusted then.
        self.fault: str | None = None
        # In llama.cpp: for the last batch, and for all so far.
        self.last_seconds = self.busy_seconds = 0.0
        self._batch = Batch(self._handle)
        # llama.cpp keeps none for an architecture that cannot use them.
        self.rollback_tokens: int = llama_cpp.llama_n_rs_seq(self._handle)
        self._apply_adapters()
        if options.is_head:
            llama_cpp.llama_set_embeddings_nextn(self._handle, True, True)

    def keep_hidden_rows(self) -> None:
        """From now on, for every token."""
        llama_cpp.llama_set_embeddings_nextn(self._handle, True, False)

    def hidden_rows(self, first: int, count: int) -> Hidden:
        """Of the last batch, and valid until the next. A head has them only with its logits."""
        rows: Any = llama_cpp.llama_get_embeddings_nextn_ith(self._handle, first)
        if not rows:
            raise EngineError("llama.cpp gave no hidden rows")
        return np.ctypeslib.as_array(rows, (count, self._weights.hidden_width))

    def _apply_adapters(self) -> None:
        if count := len(self._weights.adapters):
            handles, scales = zip(*self._weights.adapters, strict=True)
            adapters: Any = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*handles)
            factors: Any = (ctypes.c_float * count)(*scales)
            if llama_cpp.llama_set_adapters_lora(self._handle, adapters, count, factors):
                raise StartupError("llama.cpp could not apply --lora")

    def _transcript(self) -> Transcript:
        """For a call that uses the device. `_check` must follow its success."""
        self._check(None)
        return Transcript()

    def _check(self, said: Transcript | None) -> None:
        """Metal reports a failure, such as a lack of memory, only in the log."""
        if said and said.errors:
            self.fault = said.reason
        if self.fault is not None:
            raise EngineError(f"the device failed: {self.fault}")

    def decode(self, spans: Sequence[Span]) -> list[Logits]:
        """Evaluate one batch. Its outputs come in order, and are valid until the next one."""
        rows = self._batch.fill(spans)
        self._process()
        return list(map(self._logits, rows))

    def decode_image(self, span: ImageSpan) -> None:
        if not span.part.is_causal and len(span.cells) > self.options.computed_tokens:
            raise EngineError(f"an image needs -ub {len(span.cells)} or more")
        self._batch.fill_with_image(span)
        llama_cpp.llama_set_causal_attn(self._handle, span.part.is_causal)
        try:
            self._process()
        finally:
            llama_cpp.llama_set_causal_attn(self._handle, True)

    @property
    def pools_in_pieces(self) -> bool:
        """Whether an input may span batches: only its last token counts, and sees the rest."""
        is_causal = self._memory and llama_cpp.llama_get_causal_attn(self._handle)
        return bool(is_causal) and self.options.pooling in ("last", "rank")

    def pool(self, spans: Sequence[Span]) -> list[Hidden]:
        """Evaluate one batch. Each span gets one row, or without pooling one for each token."""
        if self._memory and not spans[0].start:
            llama_cpp.llama_memory_clear(self._memory, False)
        self._batch.fill(spans)
        self._process()
        width = 1 if self.options.pooling == "rank" else self._weights.hidden_width
        if self.options.pooling == "none":
            ends = np.cumsum([len(span.tokens) for span in spans]).tolist()
            rows = _copied(llama_cpp.llama_get_embeddings(self._handle), ends[-1], width)
            return np.split(rows, ends[:-1])
        return [_copied(_pooled(self._handle, span.sequence), 1, width) for span in spans]

    def _process(self) -> None:
        kind = llama_cpp.LLAMA_PROCESS_TYPE_DECODE
        with self._transcript() as said:
            started_at = time.perf_counter()
            if status := llama_cpp.llama_process(self._handle, kind, self._batch.handle):
                if status in _DEVICE_FAILED and self._weights.gpu_layers:
                    self.fault = said.reason
                raise EngineError(f"llama.cpp could not evaluate a batch ({status}): {said.reason}")
            if self._weights.gpus:
                # A GPU works on after the call returns, and only this brings a failure to light.
                llama_cpp.llama_synchronize(self._handle)
            self.last_seconds = time.perf_counter() - started_at
            self.busy_seconds += self.last_seconds
        self._check(said)

    def _logits(self, index: int) -> Logits:
        if not (address := _logits_address(self._handle, index)):
            raise EngineError("llama.cpp gave no logits")
        return _row_at(address, self._weights.vocabulary_size)

    def graphs_reused(self) -> int:
        return int(_performance(self._handle).n_reused)

    def parameter_count(self) -> int:
        return int(llama_cpp.llama_model_n_params(self._weights.handle))

    def remove(self, sequence: int, start: int = 0) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def share(self, source: int, target: int, start: int, end: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)

    def last_position(self, sequence: int) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self._memory, sequence))

    def get_state(
        self,
        sequence: int,
        *,
        partial: bool,
        then: NDArray[np.uint8] | None = None,
        on_device: bool = False,
    ) -> NDArray[np.uint8]:
        """`then` follows it in the same array, which spares a copy.

        With `on_device` the tensors stay there, in place of the sequence's last such copy.
        """
        flags = _PARTIAL * partial | _ON_DEVICE * on_device
        size = llama_cpp.llama_state_seq_get_size_ext(self._handle, sequence, flags)
        blob = np.empty(size + (0 if then is None else len(then)), np.uint8)
        if then is not None:
            blob[size:] = then
        into = pointer_to(blob, ctypes.c_uint8)
        with self._transcript() as said:
            if not llama_cpp.llama_state_seq_get_data_ext(
                self._handle, into, size, sequence, flags
            ):
                raise EngineError(f"llama.cpp could not save state: {said.reason}")
        self._check(said)
        return blob

    def set_state(
        self, sequence: int, blob: NDArray[np.uint8], *, partial: bool, on_device: bool = False
    ) -> None:
        flags = _PARTIAL * partial | _ON_DEVICE * on_device
        data = pointer_to(blob, ctypes.c_uint8)
        with self._transcript() as said:
            if not llama_cpp.llama_state_seq_set_data_ext(
                self._handle, data, len(blob), sequence, flags
            ):
                raise EngineError(f"llama.cpp refused saved state: {said.reason}")
        self._check(said)
