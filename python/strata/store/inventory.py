"""Looking at a cache folder and emptying it, from outside a server."""

import contextlib
from pathlib import Path

from strata.errors import StartupError
from strata.store.folders import DATABASE_FILE, STATE_FOLDER, FolderLock
from strata.store.state.listing import (
    ListedFile,
    list_files,
    list_folders,
    names_of,
    remove_if_empty,
)


def state_files(cache_dir: Path, model: str | None) -> list[ListedFile]:
    """Of that model, or of all."""
    folders = list_folders(cache_dir)
    if model is not None:
        # A path stands for its file, and a repository's name comes without a quantisation.
        meant = set(map(_bare, filter(None, (model, Path(model).name, model.rpartition(":")[0]))))
        folders = [one for one in folders if meant.intersection(map(_bare, names_of(one)))]
    return list(list_files(*folders))


def database_files(cache_dir: Path) -> list[ListedFile]:
    """With damaged copies. The database comes last: its log must never outlive it."""
    patterns = (DATABASE_FILE + suffix for suffix in ("-wal", "-shm", ".damaged-*", ""))
    return [ListedFile.of(path) for pattern in patterns for path in cache_dir.glob(pattern)]


def clear(cache_dir: Path, *, records: bool, model: str | None = None) -> int:
    """Delete Strata's own files and no others, and return the bytes freed. Raises OSError."""
    state = cache_dir / STATE_FOLDER
    with contextlib.ExitStack() as locks:
        try:
            for folder in filter(Path.is_dir, (cache_dir, state)):
                locks.callback(FolderLock(folder).release)
        except BlockingIOError:
            raise StartupError(f"a Strata server is using {cache_dir}: stop it first") from None
        files = state_files(cache_dir, model) + (database_files(cache_dir) if records else [])
        for file in files:
            file.path.unlink()
        for folder in list_folders(cache_dir):
            remove_if_empty(folder)
        with contextlib.suppress(OSError):
            state.rmdir()
    return sum(file.size_bytes for file in files)


def _bare(name: str) -> str:
    return name.casefold().removesuffix(".gguf")
