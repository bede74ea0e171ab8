"""A model's vision encoder, through llama.cpp's mtmd."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from strata.errors import EngineError, StartupError
from strata.images.pixels import Pixels
from strata.llama import log
from strata.llama.batch import Embedded
from strata.llama.devices import HOST, Gpu
from strata.llama.files import fingerprint
from strata.llama.usage import Usage, usage_by_device
from strata.llama.weights import Weights
from strata.settings import Settings
from strata.system.machine import available_cores
from strata.tokens import Tokens

mtmd.mtmd_helper_log_set(log.callback, ctypes.c_void_p())


@dataclass(frozen=True)
class SliceSize:
    cells: int
    positions: int


def _gpu_of(weights: Weights, settings: Settings) -> Gpu | None:
    """The encoder goes to the model's first GPU, and a local one if there is any."""
    gpus = weights.gpus if settings.mmproj_offload and weights.gpu_layers else []
    return min(gpus, key=lambda gpu: gpu.backend == "RPC", default=None)


class Projector:
    """Safe to use from any thread. Close it before the weights."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        assert settings.mmproj
        # Of a slice, where the model must prefill that in one piece.
        self.most_cells: int | None = None
        params: Any = mtmd.mtmd_context_params_default()
        self._gpu = gpu = _gpu_of(weights, settings)
        params.use_gpu, params.device = bool(gpu), gpu and gpu.handle
        params.n_threads = settings.threads_batch or settings.threads or available_cores()
        params.print_timings = False
        limits = settings.image_min_tokens or -1, settings.image_max_tokens or -1
        params.image_min_tokens, params.image_max_tokens = limits
        model: Any = None if weights.is_dry_run else weights.handle
        with log.Transcript(quiet=weights.is_dry_run) as said:
            self._handle: Any = mtmd.mtmd_init_from_file(
                os.fsencode(settings.mmproj), model, params
            )
        if not self._handle:
            raise StartupError(f"cannot load the projector {settings.mmproj}: {said.reason}")
        self._log_lines, self._weights_bytes = said.lines, settings.mmproj.stat().st_size
        # Cutting reads the model's vocabulary, and encoding has one buffer.
        self._cutting, self._encoding = threading.Lock(), threading.Lock()
        if not mtmd.mtmd_support_vision(self._handle):
            self.close()
            raise StartupError(f"the projector {settings.mmproj} is not for images")
        no_chunk: Any = None
        self.is_causal = not mtmd.mtmd_decode_use_non_causal(self._handle, no_chunk)
        self._width = llama_cpp.llama_model_n_embd_inp(weights.handle)
        identity = fingerprint([settings.mmproj]) + repr(limits).encode()
        self.fingerprint = blake2b(identity, digest_size=16).digest()

    def usage(self) -> tuple[str, Usage]:
        """Its device's name, and what it takes there."""
        name = self._gpu.name if self._gpu else HOST
        usage = usage_by_device(self._log_lines, [self._gpu] if self._gpu else [])
        return name, Usage(self._weights_bytes, 0, usage.get(name, Usage()).compute_bytes)

    def layout(self, width: int, height: int) -> list[Tokens | SliceSize]:
        """What an image of this size becomes: slices, and the model's own markers around them."""
        with self._cut(width, height, None) as chunks:
            return [_size(chunk) if _is_slice(chunk) else _text(chunk) for chunk in chunks]

    def encode(self, pixels: Pixels, first: int = 0) -> Iterator[Embedded]:
        """Its slices, from the `first` on."""
        height, width, _ = pixels.shape
        data = pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        with self._cut(width, height, data) as chunks:
            for chunk in list(filter(_is_slice, chunks))[first:]:
                yield self._encode(chunk)

    def close(self) -> None:
        """An encoding cannot be interrupted, so one that is running keeps its memory."""
        with self._cutting:
            handle, self._handle = self._handle, None
        if handle and self._encoding.acquire(blocking=False):
            mtmd.mtmd_free(handle)
            self._encoding.release()

    def _encode(self, chunk: Any) -> Embedded:
        cells = _size(chunk).cells
        with self._encoding, log.Transcript() as said:
            handle = self._open_handle()
            if mtmd.mtmd_encode_chunk(handle, chunk) or said.errors:
                raise EngineError(f"llama.cpp could not encode an image: {said.reason}")
            output: Any = mtmd.mtmd_get_output_embd(handle)
            rows = np.ctypeslib.as_array(output, (cells, self._width)).copy()
        at_zero = _positions(chunk, cells, 0)
        return Embedded(rows, at_zero, _positions(chunk, cells, 1) - at_zero, self.is_causal)

    @contextmanager
    def _cut(self, width: int, height: int, data: Any) -> Iterator[list[Any]]:
        bitmap: Any = mtmd.mtmd_bitmap_init(width, height, data)
        chunks: Any = mtmd.mtmd_input_chunks_init()
        try:
            parts: Any = ctypes.pointer(ctypes.pointer(mtmd.mtmd_input_part(bitmap=bitmap)))
            with self._cutting, log.Transcript() as said:
                if mtmd.mtmd_tokenize_from_parts(self._open_handle(), chunks, parts, 1, False):
                    raise EngineError(f"llama.cpp could not take an image: {said.reason}")
            count = mtmd.mtmd_input_chunks_size(chunks)
            yield [mtmd.mtmd_input_chunks_get(chunks, index) for index in range(count)]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def _open_handle(self) -> Any:
        if not (handle := self._handle):
            raise EngineError("the projector is closed")
        return handle


def _is_slice(chunk: Any) -> bool:
    return bool(mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE)


def _size(chunk: Any) -> SliceSize:
    return SliceSize(
        mtmd.mtmd_input_chunk_get_n_tokens(chunk), mtmd.mtmd_input_chunk_get_n_pos(chunk)
    )


def _text(chunk: Any) -> Tokens:
    count = ctypes.c_size_t()
    tokens: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
    return np.array(tokens[: count.value], np.int32)


def _positions(chunk: Any, cells: int, start: Any) -> NDArray[np.int32]:
    """mtmd gives t, x, y, z, and a batch takes t, y, x, z."""
    places = np.empty((cells, 4), np.int32)
    image: Any = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
    into = places.ctypes.data_as(ctypes.POINTER(mtmd.mtmd_decoder_pos))
    mtmd.mtmd_helper_image_get_decoder_pos(image, start, into)
    return np.ascontiguousarray(places[:, [0, 2, 1, 3]])
