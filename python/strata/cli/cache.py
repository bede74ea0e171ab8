"""`strata cache`: what is kept on disk."""

from datetime import datetime
from pathlib import Path

import click

from strata.cli.flags import CACHE_DIR
from strata.errors import StartupError
from strata.monitor.console import printable
from strata.settings import MIB
from strata.store import inventory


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
        states = inventory.summarize_state(cache_dir, name)
        records = inventory.summarize_records(cache_dir) if name is None else None
        models = inventory.list_models(cache_dir) if name is None else []
    except OSError as error:
        raise StartupError(f"cannot read {cache_dir}: {error}") from error
    if not (states or records or models):
        click.echo(f"Nothing{'' if name is None else f' of {name!r}'} is cached in {cache_dir}")
        return
    click.echo(cache_dir)
    for state in states:
        details = f"{state.files} files, {_written(state.written_ns)}, in {state.folder}"
        file, *others = state.names or ["an unnamed model"]
        also = "".join(f" ({other})" for other in others if f"{other}.gguf" != file)
        _echo_row("state", state.size_bytes, f"{file}{also}: {details}")
    if records is not None:
        rows = records.rows
        if isinstance(rows, str):
            details = f"unreadable: {rows}"
        else:
            details = f"{rows.records} turns, {rows.documents} stored responses and tool sets"
        _echo_row("records", records.size_bytes, details)
    for model in models:
        path = model.path.relative_to(cache_dir)
        _echo_row("model", model.size_bytes, f"{path}, {_written(model.modified_ns)}")


@cache.command("clear", params=[CACHE_DIR])
@click.option("--state-only", is_flag=True, help="Keep the records, which cannot be recomputed.")
@click.argument("name", metavar="[MODEL]", required=False)
def clear_cache(cache_dir: Path, state_only: bool, name: str | None) -> None:
    """Delete the saved state and records. Converted models stay.

    With a MODEL, only its state goes, since a conversation's records belong to no one model.
    """
    try:
        if name is not None and not inventory.summarize_state(cache_dir, name):
            raise StartupError(f"{cache_dir} has no state of {name!r}: see `strata cache list`")
        freed_bytes = inventory.clear(cache_dir, records=not state_only and not name, model=name)
    except OSError as error:
        raise StartupError(f"cannot clear {cache_dir}: {error}") from error
    click.echo(f"Freed {freed_bytes / MIB:.1f} MiB in {cache_dir}")


def _written(time_ns: int) -> str:
    return f"written {datetime.fromtimestamp(time_ns / 1e9):%Y-%m-%d %H:%M}"


def _echo_row(kind: str, size_bytes: int, details: str) -> None:
    click.echo(f"  {kind:<8}{size_bytes / MIB:>9.1f} MiB  {printable(details)}")
