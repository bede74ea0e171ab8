"""One segment or checkpoint as a file, as docs/storage.md describes it."""

import os
import struct
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from strata.store.folders import open_private
from strata.store.state.types import Body
from strata.tokens import Tokens

SUFFIX = ".state"
PARTIAL_SUFFIX = ".partial"
NAME_BYTES = 16

_MAGIC = b"STRATAST"
_VERSION = 2
# Version 1 is the same, with no images and no draft head.
_READABLE = (1, _VERSION)
_CHECKSUM_BYTES = 16
_BUFFER_BYTES = 256 * 1024
_NO_BASE = bytes(NAME_BYTES)
_FIXED = struct.Struct("<8sHBB16s16s16sIIIIQ")


class DamagedFileError(OSError):
    """The file is not what was written under its name."""


@dataclass(frozen=True, slots=True)
class Header:
    fingerprint: bytes
    name: bytes
    is_checkpoint: bool
    kinds: int
    scope: bytes
    # `tokens` follow the first `start` tokens of the path that the segment named `base` ends.
    base: bytes | None
    start: int
    tokens: Tokens
    blob_bytes: int
    logits_count: int

    @property
    def body_bytes(self) -> int:
        return self.blob_bytes + 4 * self.logits_count

    @property
    def file_bytes(self) -> int:
        variable = len(self.scope) + 4 * len(self.tokens) + self.body_bytes
        return _FIXED.size + variable + 2 * _CHECKSUM_BYTES


def file_name(name: bytes) -> str:
    return name.hex() + SUFFIX


def write(path: Path, header: Header, body: Body) -> None:
    """Either the whole file appears under `path`, or nothing does."""
    head = _FIXED.pack(
        _MAGIC,
        _VERSION,
        header.is_checkpoint,
        header.kinds,
        header.fingerprint,
        header.name,
        header.base or _NO_BASE,
        header.start,
        len(header.scope),
        len(header.tokens),
        header.logits_count,
        header.blob_bytes,
    )
    head += header.scope + header.tokens.astype("<i4").tobytes()
    logits = b"" if body.logits is None else body.logits.astype("<f4").tobytes()
    partial = path.with_suffix(PARTIAL_SUFFIX)
    try:
        with open(partial, "wb", opener=open_private) as file:
            checksum = xxh3_128(head)
            file.write(head + checksum.digest())
            for part in (body.blob.data, logits):
                checksum.update(part)
                file.write(part)
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def read_header(path: Path, fingerprint: bytes) -> Header:
    """Check the header and the file's length, without reading the body."""
    if path.suffix == PARTIAL_SUFFIX:
        raise DamagedFileError("the server stopped while writing it")
    with path.open("rb") as file:
        return _read_header(file, path, fingerprint, xxh3_128())


def read_body(path: Path, fingerprint: bytes, mapped: bool) -> Body:
    """Check every byte of the file. A `mapped` blob takes no memory that cannot be paged out."""
    checksum = xxh3_128()
    with path.open("rb") as file:
        header = _read_header(file, path, fingerprint, checksum)
        offset = file.tell()
        blob = np.empty(_BUFFER_BYTES if mapped else header.blob_bytes, np.uint8)
        logits = np.empty(header.logits_count, "<f4")
        parts = [blob]
        if mapped:
            # Not through the map, where a failing disk raises a signal and no error.
            starts = range(0, header.blob_bytes, _BUFFER_BYTES)
            parts = [blob[: header.blob_bytes - start] for start in starts]
        for part in (*parts, logits):
            file.readinto(part.data)
            checksum.update(part.data)
        if file.read() != checksum.digest():
            raise DamagedFileError("its contents fail their checksum")
        if mapped:
            blob = np.memmap(file, np.uint8, "r", offset, header.blob_bytes)
    return Body(blob, logits if header.logits_count else None)


def _read_header(
    file: BufferedReader, path: Path, fingerprint: bytes, checksum: xxh3_128
) -> Header:
    fixed = file.read(_FIXED.size)
    if len(fixed) < _FIXED.size:
        raise DamagedFileError("it is cut short")
    magic, version, is_checkpoint, kinds, made_for, name, base, *numbers = _FIXED.unpack(fixed)
    start, scope_bytes, token_count, logits_count, blob_bytes = numbers
    if magic != _MAGIC or version not in _READABLE:
        raise DamagedFileError(f"it is not a state file of version {_VERSION} or older")
    size_bytes = os.fstat(file.fileno()).st_size
    # The lengths are not verified yet, so they must not decide how much memory is taken.
    rest = file.read(min(scope_bytes + 4 * token_count, size_bytes))
    checksum.update(fixed + rest)
    if file.read(_CHECKSUM_BYTES) != checksum.digest():
        raise DamagedFileError("its header fails its checksum")
    if made_for != fingerprint or path.name != file_name(name):
        raise DamagedFileError("it was written for another model or under another name")
    header = Header(
        fingerprint=made_for,
        name=name,
        is_checkpoint=bool(is_checkpoint),
        kinds=kinds,
        scope=rest[:scope_bytes],
        base=None if base == _NO_BASE else base,
        start=start,
        tokens=np.frombuffer(rest[scope_bytes:], "<i4"),
        blob_bytes=blob_bytes,
        logits_count=logits_count,
    )
    if header.file_bytes != size_bytes:
        raise DamagedFileError("it has the wrong length")
    return header
