"""The files of one fingerprint, and the room that other fingerprints' files take beside them."""

import contextlib
import logging
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128_digest

from strata.store.folders import STATE_FOLDER, FolderLock, make_private_folder, open_private
from strata.store.state import file as state_file
from strata.store.state.file import DamagedFileError, Header
from strata.store.state.types import Body, Layout

log = logging.getLogger(__name__)

# The user chooses the cache folder, so nothing is counted or deleted that Strata did not name.
_OWN_FOLDER = re.compile(r"[0-9a-f]{32}-[a-z]+")
_OWN_FILE = re.compile(rf"{_OWN_FOLDER.pattern}/[0-9a-f]{{32}}\.[a-z]+")


@dataclass(frozen=True, slots=True, order=True)
class ListedFile:
    modified_ns: int
    path: Path
    size_bytes: int


def list_files(root: Path) -> Iterator[ListedFile]:
    """The files in every fingerprint's folder. One that vanishes meanwhile is left out."""
    for path in root.glob("*/*"):
        if _OWN_FILE.fullmatch(f"{path.parent.name}/{path.name}"):
            with contextlib.suppress(OSError):
                status = path.stat()
                yield ListedFile(status.st_mtime_ns, path, status.st_size)


def list_folders(root: Path) -> list[Path]:
    return [path for path in root.glob("*") if _OWN_FOLDER.fullmatch(path.name)]


def model_of(folder: Path) -> str | None:
    """The name of the model whose state is in a fingerprint's folder, if that was noted."""
    try:
        return os.fsdecode(_label_of(folder).read_bytes())
    except OSError:
        return None


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
        _label_of(folder).unlink()


def delete_scope(files: Iterable[ListedFile], scope: bytes) -> None:
    """Delete those that are the scope's, or too damaged to tell. Raises OSError."""
    for file in files:
        fingerprint = bytes.fromhex(file.path.parent.name.partition("-")[0])
        with contextlib.suppress(DamagedFileError, FileNotFoundError):
            if state_file.read_header(file.path, fingerprint).scope != scope:
                continue
        file.path.unlink(missing_ok=True)
        remove_if_empty(file.path.parent)


def _label_of(folder: Path) -> Path:
    return folder.with_suffix(".model")


class StateFolder:
    """Raises OSError if the folder cannot be made, or another process keeps state in it."""

    def __init__(self, cache_dir: Path, layout: Layout, fingerprint: bytes, model: str) -> None:
        self._model = model
        self.fingerprint = xxh3_128_digest(fingerprint)
        root = cache_dir / STATE_FOLDER
        make_private_folder(cache_dir)
        make_private_folder(root)
        self._lock = FolderLock(root)
        self.path = root / f"{self.fingerprint.hex()}-{layout.value}"
        files = sorted(list_files(root))
        self._found = [file for file in files if file.path.parent == self.path]
        # Files that take room and are not used: other fingerprints', and those set aside.
        self._foreign = deque(self._order_foreign(files))
        self.foreign_bytes = sum(file.size_bytes for file in self._foreign)
        self._has_unread_files = False

    def _order_foreign(self, files: list[ListedFile]) -> list[ListedFile]:
        """Longest unused folder first, and in it the newest file first.

        A file is newer than the segments that it rests on, so what is left stays usable.
        """
        last_used = {file.path.parent: file.modified_ns for file in files}
        foreign = [file for file in reversed(files) if file.path.parent != self.path]
        return sorted(foreign, key=lambda file: last_used[file.path.parent])

    def take_headers(self) -> list[Header]:
        """The sound files found at start-up, oldest first. Damaged ones are deleted."""
        headers = []
        for file in self._found:
            try:
                headers.append(state_file.read_header(file.path, self.fingerprint))
            except DamagedFileError as error:
                log.warning("dropped the state file %s: %s", file.path.name, error)
                _delete(file.path)
            except OSError as error:
                log.warning("left the state file %s for the next start: %s", file.path.name, error)
                self._has_unread_files = True
                self._set_aside(file)
        self._found = []
        return headers

    def reject(self, header: Header) -> None:
        """It has no place in the trie, unless it rests on a file that could not be read."""
        if self._has_unread_files:
            self._set_aside(ListedFile(0, self._path_of(header.name), header.file_bytes))
        else:
            self.delete(header.name)

    def write(self, header: Header, body: Body) -> None:
        # Every time, since the user may delete the cache under a running server.
        for folder in (self.path.parent.parent, self.path.parent, self.path):
            make_private_folder(folder)
        self._lock.renew()
        if not model_of(self.path):
            with open(_label_of(self.path), "wb", opener=open_private) as label:
                label.write(os.fsencode(self._model))
        state_file.write(self._path_of(header.name), header, body)

    def read(self, name: bytes, mapped: bool = False) -> Body:
        return state_file.read_body(self._path_of(name), self.fingerprint, mapped)

    def delete(self, name: bytes) -> None:
        _delete(self._path_of(name))

    def delete_foreign_file(self) -> bool:
        """False if there is none left."""
        if not self._foreign:
            return False
        file = self._foreign.popleft()
        self.foreign_bytes -= file.size_bytes
        _delete(file.path)
        remove_if_empty(file.path.parent)
        return True

    def recount_foreign(self) -> None:
        """After some were deleted from outside."""
        self._foreign = deque(file for file in self._foreign if file.path.exists())
        self.foreign_bytes = sum(file.size_bytes for file in self._foreign)

    def close(self) -> None:
        self._lock.release()

    def _set_aside(self, file: ListedFile) -> None:
        self._foreign.append(file)
        self.foreign_bytes += file.size_bytes

    def _path_of(self, name: bytes) -> Path:
        return self.path / state_file.file_name(name)


def _delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.debug("cannot delete %s: %s", path, error)
