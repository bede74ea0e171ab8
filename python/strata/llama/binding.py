"""The library itself: its handles to models, tokenizers and samplers."""

import ctypes
import os
import weakref
from collections.abc import Callable, Mapping
from enum import IntFlag
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from strata.errors import StartupError
from strata.llama.log import Transcript
from strata.tokens import Tokens


def freer(owner: object, free: Callable[[Any], None], handle: Any) -> Callable[[], None]:
    finalizer = weakref.finalize(owner, free, handle)
    # At exit another thread may still be inside llama.cpp.
    finalizer.atexit = False
    return finalizer


def pointer_to(array: NDArray[Any], item: Any) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(item))


def keeping_the_gil(function: Any) -> Any:
    """For a call made once a token. Beside a busy thread, getting the GIL back takes longer."""
    address = ctypes.cast(function, ctypes.c_void_p).value
    assert address
    return ctypes.PYFUNCTYPE(function.restype, *function.argtypes)(address)


def build() -> str:
    """Names this build of llama.cpp."""
    return f"{llama_cpp.__version__} {llama_cpp.llama_version().decode()}"


class TokenAttribute(IntFlag):
    UNKNOWN = llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
    CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
    USER_DEFINED = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


def load_model(path: Path, params: Any, *, quiet: bool) -> tuple[Any, list[str]]:
    """Its handle, and what llama.cpp logged."""
    if not path.is_file():
        raise StartupError(f"cannot load the model {path}: no such file")
    with Transcript(quiet=quiet) as said:
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not handle:
        raise StartupError(f"cannot load the model {path}: {said.reason}")
    return handle, said.lines


def metadata_overrides(values: Mapping[str, object]) -> Any:
    # An entry with an empty key ends the list.
    overrides: Any = (llama_cpp.llama_model_kv_override * (len(values) + 1))()
    for entry, (key, value) in zip(overrides, values.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, bool):
            entry.tag, entry.value.val_bool = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
        elif isinstance(value, int):
            entry.tag, entry.value.val_i64 = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, value
        else:
            entry.tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR
            entry.value.val_str = str(value).encode()
    return overrides


class Tokenizer:
    """A model file's vocabulary without its weights. Safe to use from any thread."""

    def __init__(self, path: Path, *, space_prefix: bool = True) -> None:
        params: Any = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        no_devices = ctypes.c_void_p()
        params.devices = ctypes.addressof(no_devices)
        if not space_prefix:
            params.kv_overrides = metadata_overrides({"tokenizer.ggml.add_space_prefix": False})
        # Its warnings come with the weights too.
        model, _ = load_model(path, params, quiet=True)
        freer(self, llama_cpp.llama_model_free, model)
        self.handle: Any = llama_cpp.llama_model_get_vocab(model)
        kind = llama_cpp.llama_vocab_type(self.handle)
        if kind == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise StartupError(f"cannot load the model {path}: it has no vocabulary")
        self.is_sentencepiece = kind == llama_cpp.LLAMA_VOCAB_TYPE_SPM
        self.size = llama_cpp.llama_vocab_n_tokens(self.handle)
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(self.handle)
        bos, eos = llama_cpp.llama_vocab_bos(self.handle), llama_cpp.llama_vocab_eos(self.handle)
        self.bos, self.eos = (token if token >= 0 else None for token in (bos, eos))

    def pair_frame(self) -> tuple[list[int], list[int], list[int]]:
        """What stands before, between and after a reranker's query and document."""
        sep = llama_cpp.llama_vocab_sep(self.handle)
        start = [self.bos] if self.adds_bos and self.bos is not None else []
        end = [sep if self.eos is None else self.eos] * llama_cpp.llama_vocab_get_add_eos(
            self.handle
        )
        return start, end + [sep] * llama_cpp.llama_vocab_get_add_sep(self.handle), end

    def infill_markers(self) -> dict[str, list[int]]:
        """Each one's token, or none where the model lacks it."""
        names = "pre", "suf", "mid", "rep", "sep"
        found = {name: getattr(llama_cpp, f"llama_vocab_fim_{name}")(self.handle) for name in names}
        return {name: [token] * (token >= 0) for name, token in found.items()}

    def tokenize(self, text: bytes, *, special: bool = True, framed: bool = False) -> Tokens:
        """`framed` adds what the model wants around a whole input, such as BOS or SEP."""
        needed = len(text) + 8
        while True:
            out = np.empty(needed, np.int32)
            into = pointer_to(out, ctypes.c_int32)
            count = llama_cpp.llama_tokenize(
                self.handle, text, len(text), into, len(out), framed, special
            )
            if count >= 0:
                return out[:count].copy()
            needed = -count

    def pieces(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(256)
        spell, pieces = llama_cpp.llama_token_to_piece, []
        for token in range(self.size):
            while (count := spell(self.handle, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-count)
            pieces.append(buffer.raw[:count])
        return pieces

    def attributes(self) -> NDArray[np.int32]:
        get = llama_cpp.llama_vocab_get_attr
        return np.array([get(self.handle, token) for token in range(self.size)], np.int32)

    def end_tokens(self) -> frozenset[int]:
        ends = llama_cpp.llama_vocab_is_eog
        return frozenset(token for token in range(self.size) if ends(self.handle, token))

    def suppressed_tokens(self) -> list[int]:
        count = ctypes.c_int32()
        tokens: Any = llama_cpp.llama_vocab_get_suppress_tokens(self.handle, ctypes.pointer(count))
        return [tokens[i] for i in range(count.value)]
