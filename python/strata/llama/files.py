"""A model's files, without loading it: their names, their headers and their fingerprint."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

from gguf import GGUFValueType

from strata.errors import StartupError
from strata.llama import ggml
from strata.llama.log import Transcript
from strata.settings import POOLINGS, Kind
from strata.system.stamps import stamp_of

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
CLASSIFIER = frozenset({"cls.weight", "cls.output.weight"})
# In a cross-encoder that Strata has converted: what to add to the ids of a document's tokens.
SECOND_IDS_KEY = "strata.second_ids_offset"
_TEMPLATE_KEYS = "tokenizer.chat_template.tool_use", "tokenizer.chat_template"
_SAMPLES, _SAMPLE_BYTES = 256, 4096
_GETTERS = {
    GGUFValueType.STRING: ggml.string_value,
    GGUFValueType.UINT32: ggml.number_value,
    GGUFValueType.BOOL: ggml.bool_value,
    GGUFValueType.ARRAY: ggml.array_length,
}


def parts(first: str) -> list[str]:
    """Every file of a model that may be split, given any one of them."""
    match = PART.search(first)
    if not match:
        return [first]
    return [PART.sub(f"-{n:05}-of-{match[2]}", first) for n in range(1, int(match[2]) + 1)]


def files_of(model: Path) -> list[Path]:
    return [path for name in parts(model.name) if (path := model.with_name(name)).is_file()]


def size_of(model: Path) -> int:
    """In bytes, of all its files."""
    return sum(path.stat().st_size for path in files_of(model))


def fingerprint(paths: Sequence[Path]) -> bytes:
    """Size, time and samples from all over a file: hashing gigabytes would hold up the start."""
    digest = blake2b(digest_size=16)
    for path in paths:
        status = path.stat()
        digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
        with path.open("rb") as file:
            for index in range(_SAMPLES):
                file.seek(status.st_size * index // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


class ModelFiles:
    """Tells when files no longer hold what was loaded from them.

    Weights are mapped, so a file that is overwritten changes them under the cached state.
    """

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self.stamps = {path: stamp_of(path) for path in paths if os.access(path, os.R_OK)}
        self._fingerprints = {path: fingerprint([path]) for path in self.stamps}

    def have_changed(self) -> bool:
        for path, known in self.stamps.items():
            # A file that was deleted stays mapped, as it was.
            if (stamp := stamp_of(path)) in (known, None):
                continue
            # A new owner or link also changes the stamp.
            with suppress(OSError):
                if fingerprint([path]) != self._fingerprints[path]:
                    return True
                self.stamps[path] = stamp
        return False


@dataclass(frozen=True)
class Header:
    architecture: str
    vocabulary_size: int


def read_header(path: Path) -> Header:
    with _opened(path) as header:
        architecture = _architecture(header)
        tokens = _value(header, "tokenizer.ggml.tokens", GGUFValueType.ARRAY)
    if not architecture or tokens is None:
        raise StartupError(f"{path} has no architecture, or no vocabulary")
    return Header(architecture, tokens)


@dataclass(frozen=True)
class Purpose:
    kind: Kind
    pooling: str
    # 0 if the file does not say.
    trained_tokens: int
    architecture: str
    has_template: bool = False


def purpose_of(model: Path, embeddings: bool = False, pooling: str | None = None) -> Purpose:
    """The last two are the settings of those names, which beat the header."""
    with _opened(model) as header:
        prefix = _architecture(header)
        number = _value(header, f"{prefix}.pooling_type", GGUFValueType.UINT32) or 0
        trained_tokens = _value(header, f"{prefix}.context_length", GGUFValueType.UINT32) or 0
        is_encoder = _value(header, f"{prefix}.attention.causal", GGUFValueType.BOOL) is False
        has_template = any(_value(header, key, GGUFValueType.STRING) for key in _TEMPLATE_KEYS)
    if number >= len(POOLINGS):
        raise StartupError(f"cannot load the model {model}: its pooling type {number} is unknown")
    own = POOLINGS[number]
    # Most rerankers name no pooling, and are known by their classifier.
    if is_encoder and own == "none" and tensor_sizes(model).keys() & CLASSIFIER:
        own = "rank"
    if (pooling := pooling or own) == "rank":
        return Purpose("reranking", pooling, trained_tokens, prefix)
    if embeddings or is_encoder or own != "none":
        return Purpose("embedding", pooling, trained_tokens, prefix)
    return Purpose("chat", pooling, trained_tokens, prefix, has_template)


def tensor_sizes(model: Path) -> dict[str, int]:
    """In bytes, for all of its files."""
    sizes = {}
    for path in files_of(model):
        with _opened(path) as header:
            for index in range(ggml.tensor_count(header)):
                name = ggml.tensor_name(header, index).decode(errors="replace")
                sizes[name] = ggml.tensor_bytes(header, index)
    return sizes


def _architecture(header: int) -> str:
    name: bytes = _value(header, "general.architecture", GGUFValueType.STRING) or b""
    return name.decode(errors="replace")


def _value(header: int, key: str, kind: GGUFValueType) -> Any:
    """Of an array, its length. None also for another type, on which ggml would abort."""
    index = ggml.find_key(header, key.encode())
    is_there = index >= 0 and ggml.key_type(header, index) == kind
    return _GETTERS[kind](header, index) if is_there else None


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    with Transcript(quiet=True) as said:
        header = ggml.open_header(os.fsencode(path), ggml.HeaderOptions(no_alloc=True))
    if not header:
        cause = "its header is damaged or too new: " if os.access(path, os.R_OK) else ""
        raise StartupError(f"cannot load the model {path}: {cause}{said.reason}")
    try:
        yield header
    finally:
        ggml.free_header(header)
