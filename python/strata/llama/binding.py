"""The only module that imports llama.cpp: handles, arrays and errors, with no policy."""

import ctypes
import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntFlag
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError, StartupError
from strata.tokens import Logits, Tokens

log = logging.getLogger(__name__)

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
# The layout of `llama_token_data`.
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_LOG_ERROR = 4

_errors: deque[str] = deque(maxlen=4)


def _on_log(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        line = " ".join(text.decode(errors="replace").split())
        _errors.append(line)
        log.debug("llama.cpp: %s", line)


_log_callback = llama_cpp.llama_log_callback(_on_log)
llama_cpp.llama_log_set(_log_callback, ctypes.c_void_p(0))
llama_cpp.llama_backend_init()


def _reason() -> str:
    """llama.cpp's own account of a failure. Its first line gives the cause."""
    line = next(iter(_errors), "no reason given")
    _errors.clear()
    return line.split(": ", 1)[-1]


def _freer(owner: object, free: Callable[[Any], None], handle: Any) -> Callable[[], None]:
    finalizer = weakref.finalize(owner, free, handle)
    # At exit another thread may still be inside llama.cpp.
    finalizer.atexit = False
    return finalizer


def _pointer(array: NDArray[Any], item: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(item))


def build() -> str:
    """Names this build of llama.cpp."""
    return f"{llama_cpp.__version__} {llama_cpp.llama_version().decode()}"


def has_gpu() -> bool:
    return bool(llama_cpp.llama_supports_gpu_offload())


class TokenAttribute(IntFlag):
    UNKNOWN = llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
    CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
    USER_DEFINED = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


def _load(path: Path, params: Any) -> Any:
    if not path.is_file():
        raise StartupError(f"cannot load the model {path}: no such file")
    _errors.clear()
    handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not handle:
        raise StartupError(f"cannot load the model {path}: {_reason()}")
    return handle


class Tokenizer:
    """A model file's vocabulary without its weights. Safe to use from any thread."""

    def __init__(self, path: Path, *, space_prefix: bool = True) -> None:
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        # An entry with an empty key ends the list.
        overrides: Any = (llama_cpp.llama_model_kv_override * 2)()
        if not space_prefix:
            overrides[0].key = b"tokenizer.ggml.add_space_prefix"
            overrides[0].tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL
            overrides[0].value.val_bool = False
            params.kv_overrides = overrides
        model = _load(path, params)
        _freer(self, llama_cpp.llama_model_free, model)
        self._vocab: Any = llama_cpp.llama_model_get_vocab(model)
        kind = llama_cpp.llama_vocab_type(self._vocab)
        if kind == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise StartupError(f"cannot load the model {path}: it has no vocabulary")
        self.is_sentencepiece = kind == llama_cpp.LLAMA_VOCAB_TYPE_SPM
        self.size = llama_cpp.llama_vocab_n_tokens(self._vocab)
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(self._vocab)
        bos, eos = llama_cpp.llama_vocab_bos(self._vocab), llama_cpp.llama_vocab_eos(self._vocab)
        self.bos, self.eos = (token if token >= 0 else None for token in (bos, eos))

    def tokenize(self, text: bytes) -> Tokens:
        needed = len(text) + 8
        while True:
            out = np.empty(needed, np.int32)
            into = _pointer(out, ctypes.c_int32)
            count = llama_cpp.llama_tokenize(
                self._vocab, text, len(text), into, len(out), False, True
            )
            if count >= 0:
                return out[:count].copy()
            needed = -count

    def pieces(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(256)
        spell, pieces = llama_cpp.llama_token_to_piece, []
        for token in range(self.size):
            while (count := spell(self._vocab, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-count)
            pieces.append(buffer.raw[:count])
        return pieces

    def attributes(self) -> NDArray[np.int32]:
        get = llama_cpp.llama_vocab_get_attr
        return np.array([get(self._vocab, token) for token in range(self.size)], np.int32)

    def end_tokens(self) -> frozenset[int]:
        ends = llama_cpp.llama_vocab_is_eog
        return frozenset(token for token in range(self.size) if ends(self._vocab, token))

    def suppressed_tokens(self) -> list[int]:
        count = ctypes.c_int32()
        tokens: Any = llama_cpp.llama_vocab_get_suppress_tokens(self._vocab, ctypes.pointer(count))
        return [tokens[i] for i in range(count.value)]


class Weights:
    """A loaded model. Close its contexts first."""

    def __init__(self, path: Path, gpu_layers: int) -> None:
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        self.handle = model = _load(path, params)
        self.close = _freer(self, llama_cpp.llama_model_free, model)
        self.trained_tokens = llama_cpp.llama_model_n_ctx_train(model)
        self.window_tokens = llama_cpp.llama_model_n_swa(model)
        self.is_recurrent = llama_cpp.llama_model_is_recurrent(model)
        self.is_hybrid = llama_cpp.llama_model_is_hybrid(model)
        self.is_causal = not (
            llama_cpp.llama_model_has_encoder(model) or llama_cpp.llama_model_is_diffusion(model)
        )
        vocab: Any = llama_cpp.llama_model_get_vocab(model)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(vocab)

    def metadata(self, key: str) -> str | None:
        read = llama_cpp.llama_model_meta_val_str
        length = read(self.handle, key.encode(), b"", 0)
        if length < 0:
            return None
        buffer = ctypes.create_string_buffer(length + 1)
        read(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace")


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


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens of one sequence in a batch. Logits come for the last one, if at all."""

    sequence: int
    start: int
    tokens: Tokens
    wants_logits: bool


class Context:
    """One unified llama.cpp context, for one thread at a time."""

    def __init__(self, weights: Weights, options: ContextOptions) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = options.cells
        params.n_seq_max = params.n_outputs_max = options.sequences
        params.n_batch = options.batch_tokens
        params.n_ubatch = min(options.piece_tokens or options.batch_tokens, options.batch_tokens)
        params.n_threads = params.n_threads_batch = options.threads
        params.flash_attn_type = _FLASH_ATTENTION[options.flash_attention]
        params.type_k = CACHE_TYPES[options.cache_type_k]
        params.type_v = CACHE_TYPES[options.cache_type_v]
        params.kv_unified, params.swa_full, params.no_perf = True, False, True
        _errors.clear()
        self._handle: Any = llama_cpp.llama_init_from_model(weights.handle, params)
        if not self._handle:
            raise StartupError(f"cannot make a context of {options.cells} tokens: {_reason()}")
        self.close = _freer(self, llama_cpp.llama_free, self._handle)
        self._memory: Any = llama_cpp.llama_get_memory(self._handle)
        if not self._memory:
            raise StartupError("this model does not generate text")
        self.options, self._weights = options, weights
        self._row = ctypes.c_float * weights.vocabulary_size

        size = options.batch_tokens
        self._tokens, self._positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self._outputs, self._owner_counts = np.zeros(size, np.int8), np.ones(size, np.int32)
        # A token's owner is a pointer to its sequence's id in `_ids`.
        self._ids = np.arange(options.sequences, dtype=np.int32)
        self._id_addresses = [self._ids.ctypes.data + 4 * i for i in range(options.sequences)]
        self._owners = np.zeros(size, np.uintp)
        self._batch = llama_cpp.llama_batch(
            token=_pointer(self._tokens, ctypes.c_int32),
            pos=_pointer(self._positions, ctypes.c_int32),
            n_seq_id=_pointer(self._owner_counts, ctypes.c_int32),
            seq_id=_pointer(self._owners, ctypes.POINTER(ctypes.c_int32)),
            logits=_pointer(self._outputs, ctypes.c_int8),
        )

    def decode(self, spans: Sequence[Span]) -> list[Logits | None]:
        """Evaluate one batch. The rows are valid until the next one."""
        ends, end = [], 0
        for span in spans:
            start, end = end, end + len(span.tokens)
            self._tokens[start:end] = span.tokens
            self._positions[start:end] = np.arange(span.start, span.start + end - start)
            self._owners[start:end] = self._id_addresses[span.sequence]
            self._outputs[start:end] = 0
            self._outputs[end - 1] = span.wants_logits
            ends.append(end)
        self._batch.n_tokens = end
        if status := llama_cpp.llama_decode(self._handle, self._batch):
            raise EngineError(f"llama.cpp could not evaluate a batch ({status}): {_reason()}")
        return [
            self._logits(end - 1) if span.wants_logits else None
            for span, end in zip(spans, ends, strict=True)
        ]

    def _logits(self, index: int) -> Logits:
        row: Any = llama_cpp.llama_get_logits_ith(self._handle, index)
        if not row:
            raise EngineError(f"llama.cpp gave no logits: {_reason()}")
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
        into = _pointer(blob, ctypes.c_uint8)
        if not llama_cpp.llama_state_seq_get_data_ext(self._handle, into, size, sequence, flags):
            raise EngineError(f"llama.cpp could not save state: {_reason()}")
        return blob

    def set_state(self, sequence: int, blob: NDArray[np.uint8], *, partial: bool) -> None:
        flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
        data = _pointer(blob, ctypes.c_uint8)
        if not llama_cpp.llama_state_seq_set_data_ext(
            self._handle, data, len(blob), sequence, flags
        ):
            raise EngineError(f"llama.cpp refused saved state: {_reason()}")


@dataclass(frozen=True, kw_only=True)
class ChainOptions:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    seed: int


class Chain:
    """llama.cpp's samplers, in the order that llama-server applies them."""

    def __init__(self, vocabulary_size: int, options: ChainOptions) -> None:
        params = llama_cpp.llama_sampler_chain_default_params()
        params.no_perf = True
        self._handle = llama_cpp.llama_sampler_chain_init(params)
        _freer(self, llama_cpp.llama_sampler_free, self._handle)
        for sampler in (
            llama_cpp.llama_sampler_init_penalties(
                vocabulary_size,
                options.repeat_last_n,
                options.repeat_penalty,
                options.frequency_penalty,
                options.presence_penalty,
            ),
            llama_cpp.llama_sampler_init_top_k(options.top_k),
            llama_cpp.llama_sampler_init_typical(options.typical_p, 1),
            llama_cpp.llama_sampler_init_top_p(options.top_p, 1),
            llama_cpp.llama_sampler_init_min_p(options.min_p, 1),
            llama_cpp.llama_sampler_init_temp(options.temperature),
            llama_cpp.llama_sampler_init_dist(options.seed),
        ):
            llama_cpp.llama_sampler_chain_add(self._handle, sampler)

    def choose(self, candidates: NDArray[np.void]) -> int:
        """Pick from an array of `CANDIDATE`, which this reorders."""
        data = _pointer(candidates, llama_cpp.llama_token_data)
        array = llama_cpp.llama_token_data_array(data, len(candidates), -1, False)
        llama_cpp.llama_sampler_apply(self._handle, ctypes.pointer(array))
        return int(array.data[array.selected].id)

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._handle, token)
