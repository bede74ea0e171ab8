"""Looking at a cache folder and emptying it, from outside a server."""

import contextlib
import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from strata.errors import StartupError
from strata.settings import MODELS_FOLDER
from strata.store.folders import DATABASE_FILE, STATE_FOLDER, FolderLock
from strata.store.records.database import RowCounts, count_rows
from strata.store.state.listing import (
    ListedFile,
    list_files,
    list_folders,
    names_of,
    remove_if_empty,
)


@dataclass(frozen=True, slots=True)
class StateSummary:
    """The state of one model under one set of cache settings."""

    folder: str
    # Its file's, and then any other.
    names: list[str]
    files: int
    size_bytes: int
    written_ns: int


@dataclass(frozen=True, slots=True)
class RecordSummary:
    size_bytes: int
    # Or why they cannot be counted.
    rows: RowCounts | str


def summarize_state(cache_dir: Path, model: str | None = None) -> list[StateSummary]:
    """Of that model, or of all. Most recently written first."""
    by_folder = defaultdict(list)
    for file in sorted(_state_files(cache_dir, model), reverse=True):
        by_folder[file.path.parent].append(file)
    return [
        StateSummary(
            folder.name,
            names_of(folder),
            len(files),
            sum(file.size_bytes for file in files),
            files[0].modified_ns,
        )
        for folder, files in by_folder.items()
    ]


def list_models(cache_dir: Path) -> list[ListedFile]:
    """The converted models, most recently written first."""
    paths = filter(Path.is_file, (cache_dir / MODELS_FOLDER).glob("*.gguf"))
    files = (ListedFile(path.stat().st_mtime_ns, path, path.stat().st_size) for path in paths)
    return sorted(files, reverse=True)


def summarize_records(cache_dir: Path) -> RecordSummary | None:
    if not (cache_dir / DATABASE_FILE).exists():
        return None
    size_bytes = sum(path.stat().st_size for path in _database_files(cache_dir))
    try:
        return RecordSummary(size_bytes, count_rows(cache_dir / DATABASE_FILE))
    except (sqlite3.Error, StartupError) as error:
        return RecordSummary(size_bytes, str(error))


def clear(cache_dir: Path, *, records: bool, model: str | None = None) -> int:
    """Delete Strata's own files and no others, and return the bytes freed. Raises OSError."""
    state = cache_dir / STATE_FOLDER
    with contextlib.ExitStack() as locks:
        try:
            for folder in filter(Path.is_dir, (cache_dir, state)):
                locks.callback(FolderLock(folder).release)
        except BlockingIOError:
            raise StartupError(f"a Strata server is using {cache_dir}: stop it first") from None
        state_files = [file.path for file in _state_files(cache_dir, model)]
        freed_bytes = 0
        for path in state_files + (_database_files(cache_dir) if records else []):
            freed_bytes += path.stat().st_size
            path.unlink()
        for folder in list_folders(state):
            remove_if_empty(folder)
        with contextlib.suppress(OSError):
            state.rmdir()
    return freed_bytes


def _state_files(cache_dir: Path, model: str | None) -> list[ListedFile]:
    root = cache_dir / STATE_FOLDER
    if model is None:
        return list(list_files(root))
    # A path stands for its file, and a repository's name comes without a quantisation.
    meant = {_bare(name) for name in (model, Path(model).name, model.rpartition(":")[0]) if name}
    folders = (one for one in list_folders(root) if meant.intersection(map(_bare, names_of(one))))
    return [file for folder in folders for file in list_files(root, folder.name)]


def _bare(name: str) -> str:
    return name.casefold().removesuffix(".gguf")


def _database_files(cache_dir: Path) -> list[Path]:
    """With damaged copies. The database comes last: its log must never outlive it."""
    patterns = ("-wal", "-shm", ".damaged-*", "")
    return [path for suffix in patterns for path in cache_dir.glob(DATABASE_FILE + suffix)]
