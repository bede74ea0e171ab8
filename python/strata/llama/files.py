"""A model's files, without loading it: their names, their tensors and their fingerprint."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

from gguf import GGUFValueType

from strata.errors import StartupError
from strata.llama import ggml
from strata.llama.log import Transcript
from strata.system.stamps import stamp_of

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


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
        name = _key(header, b"general.architecture", GGUFValueType.STRING)
        tokens = _key(header, b"tokenizer.ggml.tokens", GGUFValueType.ARRAY)
        if name is None or tokens is None:
            raise StartupError(f"{path} has no architecture, or no vocabulary")
        architecture = ggml.string_value(header, name).decode(errors="replace")
        return Header(architecture, ggml.array_length(header, tokens))


def tensor_sizes(model: Path) -> dict[str, int]:
    """In bytes, for all of its files."""
    sizes = {}
    for path in files_of(model):
        with _opened(path) as header:
            for index in range(ggml.tensor_count(header)):
                name = ggml.tensor_name(header, index).decode(errors="replace")
                sizes[name] = ggml.tensor_bytes(header, index)
    return sizes


def _key(header: int, name: bytes, kind: GGUFValueType) -> int | None:
    index: int = ggml.find_key(header, name)
    return index if index >= 0 and ggml.key_type(header, index) == kind else None


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    with Transcript(quiet=True) as said:
        header = ggml.open_header(os.fsencode(path), ggml.HeaderOptions(no_alloc=True))
    if not header:
        raise StartupError(f"cannot read {path}: {said.reason}")
    try:
        yield header
    finally:
        ggml.free_header(header)
