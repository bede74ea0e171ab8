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
def list_cache(cache_dir: Path) -> None:
    """Show the saved state, records and converted models. Works while a server runs."""
    try:
        states = inventory.summarize_state(cache_dir)
        records = inventory.summarize_records(cache_dir)
        models = inventory.list_models(cache_dir)
    except OSError as error:
        raise StartupError(f"cannot read {cache_dir}: {error}") from error
    if not (states or records or models):
        click.echo(f"Nothing is cached in {cache_dir}")
        return
    click.echo(cache_dir)
    for state in states:
        details = f"{state.files} files, {_written(state.written_ns)}, in {state.folder}"
        _echo_row("state", state.size_bytes, f"{state.model or 'an unnamed model'}: {details}")
    if records is not None:
        rows = records.rows
        if isinstance(rows, str):
            details = f"unreadable: {rows}"
        else:
            details = f"{rows.records} turns, {rows.documents} stored responses and tool sets"
        _echo_row("records", records.size_bytes, details)
    for model in models:
        name = model.path.relative_to(cache_dir)
        _echo_row("model", model.size_bytes, f"{name}, {_written(model.modified_ns)}")


@cache.command("clear", params=[CACHE_DIR])
@click.option("--state-only", is_flag=True, help="Keep the records, which cannot be recomputed.")
def clear_cache(cache_dir: Path, state_only: bool) -> None:
    """Delete the saved state and records. Converted models stay."""
    try:
        freed_bytes = inventory.clear(cache_dir, records=not state_only)
    except OSError as error:
        raise StartupError(f"cannot clear {cache_dir}: {error}") from error
    click.echo(f"Freed {freed_bytes / MIB:.1f} MiB in {cache_dir}")


def _written(time_ns: int) -> str:
    return f"written {datetime.fromtimestamp(time_ns / 1e9):%Y-%m-%d %H:%M}"


def _echo_row(kind: str, size_bytes: int, details: str) -> None:
    click.echo(f"  {kind:<8}{size_bytes / MIB:>9.1f} MiB  {printable(details)}")
