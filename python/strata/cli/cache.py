"""`strata cache`: what is kept on disk."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import click

from strata.cli.flags import CACHE_DIR
from strata.errors import StartupError
from strata.monitor.console import printable
from strata.settings import MIB, MODELS_FOLDER
from strata.store import inventory
from strata.store.folders import DATABASE_FILE
from strata.store.records.database import count_rows
from strata.store.state.listing import ListedFile, names_of


@click.group()
def cache() -> None:
    """List or clear what is kept on disk."""


@cache.command("list", params=[CACHE_DIR])
@click.argument("name", metavar="[MODEL]", required=False)
def list_cache(cache_dir: Path, name: str | None) -> None:
    """Show the saved state, records and converted models, or one MODEL's state.

    It works while a server runs.
    """
    try:
        rows = list(_state_rows(cache_dir, name))
        if name is None:
            rows += [*_record_rows(cache_dir), *_model_rows(cache_dir)]
    except OSError as error:
        raise StartupError(f"cannot read {cache_dir}: {error}") from error
    nothing = f"Nothing{'' if name is None else f' of {name!r}'} is cached in {cache_dir}"
    click.echo("\n".join([str(cache_dir), *rows]) if rows else nothing)


@cache.command("clear", params=[CACHE_DIR])
@click.option("--state-only", is_flag=True, help="Keep the records, which cannot be recomputed.")
@click.argument("name", metavar="[MODEL]", required=False)
def clear_cache(cache_dir: Path, state_only: bool, name: str | None) -> None:
    """Delete the saved state and records. Converted models stay.

    With a MODEL, only its state goes, since a conversation's records belong to no one model.
    """
    try:
        if name is not None and not inventory.state_files(cache_dir, name):
            raise StartupError(f"{cache_dir} has no state of {name!r}: see `strata cache list`")
        freed_bytes = inventory.clear(cache_dir, records=not state_only and not name, model=name)
    except OSError as error:
        raise StartupError(f"cannot clear {cache_dir}: {error}") from error
    click.echo(f"Freed {freed_bytes / MIB:.1f} MiB in {cache_dir}")


def _state_rows(cache_dir: Path, name: str | None) -> Iterator[str]:
    """One for each model and set of cache settings, the most recently written first."""
    by_folder = defaultdict(list)
    for file in sorted(inventory.state_files(cache_dir, name), reverse=True):
        by_folder[file.path.parent].append(file)
    for folder, files in by_folder.items():
        model, *others = names_of(folder) or ["an unnamed model"]
        also = "".join(f" ({other})" for other in others if f"{other}.gguf" != model)
        details = f"{len(files)} files, {_written(files[0])}, in {folder.name}"
        yield _row("state", files, f"{model}{also}: {details}")


def _record_rows(cache_dir: Path) -> Iterator[str]:
    if (database := cache_dir / DATABASE_FILE).exists():
        files = inventory.database_files(cache_dir)
        try:
            turns, documents = count_rows(database)
            details = f"{turns} turns, {documents} stored responses and tool sets"
        except (sqlite3.Error, StartupError) as error:
            details = f"unreadable: {error}"
        yield _row("records", files, details)


def _model_rows(cache_dir: Path) -> Iterator[str]:
    paths = filter(Path.is_file, (cache_dir / MODELS_FOLDER).glob("*.gguf"))
    for file in sorted(map(ListedFile.of, paths), reverse=True):
        yield _row("model", [file], f"{file.path.relative_to(cache_dir)}, {_written(file)}")


def _written(file: ListedFile) -> str:
    return f"written {datetime.fromtimestamp(file.modified_ns / 1e9):%Y-%m-%d %H:%M}"


def _row(kind: str, files: list[ListedFile], details: str) -> str:
    size_bytes = sum(file.size_bytes for file in files)
    return f"  {kind:<8}{size_bytes / MIB:>9.1f} MiB  {printable(details)}"
