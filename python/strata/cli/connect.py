"""`strata connect`: a client's configuration for the running server."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from strata.cli.discovery import Remote, base_url, describe
from strata.cli.recipes import CLIENTS, Variables
from strata.cli.shells import SHELLS, default_shell

SMALL_MODEL = click.Option(
    ["--small-model"], metavar="MODEL", help="Another model, for titles and other small tasks."
)
URL = click.Option(["--url"], help="Where clients reach the server, instead of --host and --port.")


@contextmanager
def _failing_the_shell(ctx: click.Context) -> Iterator[None]:
    """Or `eval "$(strata connect claude)" && claude` would start it against the cloud."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except click.exceptions.Exit:
        raise
    except BaseException:
        # A terminal evaluates nothing, and a client's own file must not get a stray line.
        is_file = ctx.params.get("client") in ("codex", "opencode", "pi") and sys.stdout.seekable()
        if not (is_file or sys.stdout.isatty()):
            shell = SHELLS.get(ctx.params.get("shell", ""), SHELLS[default_shell()])
            click.echo(shell.failure.encode())
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Connect(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _failing_the_shell(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _failing_the_shell(ctx):
            return super().invoke(ctx)


@click.command(cls=_Connect, params=[SMALL_MODEL, URL])
@click.argument("client", type=click.Choice(list(CLIENTS)), is_eager=True)
@click.argument("model", required=False)
@click.option("--host", envvar="STRATA_HOST", default="127.0.0.1", help="The server's address.")
@click.option(
    "--port",
    envvar="STRATA_PORT",
    type=click.IntRange(1, 65535),
    default=8080,
    help="The server's port.",
)
@click.option(
    "--api-key", envvar="STRATA_API_KEY", default="", help="A key, if the server has any."
)
@click.option(
    "--shell",
    type=click.Choice(list(SHELLS)),
    default=default_shell,
    is_eager=True,
    help="The shell that will set the variables. On Windows the default is powershell.",
)
def connect(
    client: str, url: str | None, host: str, port: int, api_key: str, shell: str, **names: Any
) -> None:
    """Print what a client's configuration needs for the running server.

    That goes to standard output, and what to do with it to standard error. Of a server with
    several models it lists all, and MODEL is the one to start with.
    """
    remote = Remote(base_url(url, host, port), api_key.split(",")[0].strip())
    recipe = CLIENTS[client].recipe(describe(remote, client, **names))
    if isinstance(recipe, Variables):
        usage = SHELLS[shell].usage.format(f"strata connect {client}", recipe.command)
        hint = f"These are for {shell}, as in: {usage}\n{recipe.note}"
        text = SHELLS[shell].exports(recipe.values)
    else:
        hint, text = recipe.hint, recipe.text
    click.echo(hint, err=True)
    # As bytes, which get no carriage returns on Windows.
    click.echo(text.encode())
