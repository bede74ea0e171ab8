"""The state files of all models, as they lie on the disk."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from strata.store.folders import STATE_FOLDER, open_private
from strata.store.state.file import DamagedFileError, Header, read_header
from strata.tokens import Tokens

log = logging.getLogger(__name__)

# The user chooses the cache folder, so nothing is counted or deleted that Strata did not name.
_OWN_FOLDER = re.compile(r"[0-9a-f]{32}-[a-z]+")
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.[a-z]+")


@dataclass(frozen=True, slots=True, order=True)
class ListedFile:
    modified_ns: int
    path: Path
    size_bytes: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(status.st_mtime_ns, path, status.st_size)


def list_folders(cache_dir: Path) -> list[Path]:
    """There is one for each fingerprint."""
    paths = (cache_dir / STATE_FOLDER).glob("*")
    return [path for path in paths if _OWN_FOLDER.fullmatch(path.name)]


def list_files(*folders: Path) -> Iterator[ListedFile]:
    """One that vanishes meanwhile is left out."""
    for path in (path for folder in folders for path in folder.glob("*")):
        if _OWN_FILE.fullmatch(path.name):
            with contextlib.suppress(OSError):
                yield ListedFile.of(path)


def names_of(folder: Path) -> list[str]:
    """Of the model whose state is in a fingerprint's folder: its file's, and then any other."""
    try:
        return os.fsdecode(_label_of(folder).read_bytes()).split("\0")
    except OSError:
        return []


def label(folder: Path, names: list[str]) -> None:
    if names_of(folder) != names:
        with open(_label_of(folder), "wb", opener=open_private) as file:
            file.write(os.fsencode("\0".join(names)))


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
        _label_of(folder).unlink()


def delete_scope(
    files: Iterable[ListedFile], scope: bytes, is_kept: Callable[[Tokens], bool]
) -> None:
    """Delete the scope's, apart from those paths, and any too damaged to tell. Raises OSError."""
    headers, unwanted = {}, []
    for file in files:
        try:
            if (header := _header_of(file)).scope == scope:
                headers[file] = header
        except (DamagedFileError, FileNotFoundError):
            unwanted.append(file)
    kept: dict[bytes, Header] = {}
    for file, header in sorted(headers.items(), key=lambda pair: pair[1].start):
        if (header.base is None or header.base in kept) and is_kept(_tokens_of(header, kept)):
            kept[header.name] = header
        else:
            unwanted.append(file)
    for file in unwanted:
        file.path.unlink(missing_ok=True)
        remove_if_empty(file.path.parent)


def by_last_use(files: Iterable[ListedFile]) -> list[tuple[float, ListedFile]]:
    """The longest unused first, and none before a file that rests on it."""
    headers, others = {}, []
    for file in files:
        try:
            headers[file] = _header_of(file)
        except OSError:
            others.append((file.modified_ns / 1e9, 0, file))
    used_at = last_uses(headers)
    known = ((used_at[header.name], -header.start, file) for file, header in headers.items())
    return [(at, file) for at, _, file in sorted([*known, *others])]


def last_uses(headers: Mapping[ListedFile, Header]) -> dict[bytes, float]:
    """By name. A file was used whenever one was written that rests on it."""
    used_at = {header.name: file.modified_ns / 1e9 for file, header in headers.items()}
    for header in sorted(headers.values(), key=lambda header: -header.start):
        if header.base in used_at:
            used_at[header.base] = max(used_at[header.base], used_at[header.name])
    return used_at


def delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.debug("cannot delete %s: %s", path, error)


def _header_of(file: ListedFile) -> Header:
    return read_header(file.path, bytes.fromhex(file.path.parent.name.partition("-")[0]))


def _tokens_of(header: Header, by_name: Mapping[bytes, Header]) -> Tokens:
    """From the root to the file's end."""
    pieces = [header.tokens]
    while header.base:
        end, header = header.start, by_name[header.base]
        pieces.append(header.tokens[: end - header.start])
    return np.concatenate(pieces[::-1])


def _label_of(folder: Path) -> Path:
    return folder.with_suffix(".model")
