"""The doctor's rows."""

from collections.abc import Sequence

import click

from strata.monitor.console import printable


def show(name: str, value: str) -> None:
    click.echo(f"{name:<16} {printable(value)}")


def conclude(faults: Sequence[str], otherwise: str) -> None:
    if faults:
        show("verdict", f"FAILED: {'; '.join(faults)}")
        raise click.ClickException(faults[0])
    show("verdict", f"ok: {otherwise}")
