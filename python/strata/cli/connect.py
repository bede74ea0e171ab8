"""`strata connect`: a client's configuration for the running server."""

import json
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import click

from strata.cli.recipes import CLIENTS, Server, Variables
from strata.cli.shells import SHELLS, default_shell

_CONNECT_TIMEOUT_SECONDS = 10
# A server that was started just now needs a moment to take its port.
_ATTEMPTS, _PAUSE_SECONDS = 10, 0.2
_LOADING_AFTER_SECONDS = 1.0
_CONTEXT_STEP_TOKENS = 16384


def _base_url(url: str | None, host: str, port: int) -> str:
    if url is None:
        # A server that listens on every address is also on loopback.
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def _list_models(url: str, api_key: str) -> bytes:
    """Directly: a proxy set for the internet cannot reach this server, and would see the key."""
    say_once = cache(lambda: click.echo(f"Waiting for {url} to load its model.", err=True))
    address, failures = urlsplit(url), 0
    kind = {"http": HTTPConnection, "https": HTTPSConnection}[address.scheme]
    while True:
        try:
            with closing(kind(address.netloc, timeout=_CONNECT_TIMEOUT_SECONDS)) as connection:
                connection.request("GET", f"{address.path}/v1/models", None, {"x-api-key": api_key})
                # Connections wait on the port for as long as the model downloads and loads.
                while not select.select([connection.sock], [], [], _LOADING_AFTER_SECONDS)[0]:
                    say_once()
                connection.sock.settimeout(None)
                response = connection.getresponse()
                body: bytes = response.read()
        except ConnectionError:
            if (failures := failures + 1) == _ATTEMPTS:
                raise
        else:
            if response.status == HTTPStatus.OK:
                return body
            if response.status != HTTPStatus.SERVICE_UNAVAILABLE:
                advice = "; give its key with --api-key" if response.status == 401 else ""
                raise click.ClickException(f"{url} answered with HTTP {response.status}{advice}")
            say_once()
        time.sleep(_PAUSE_SECONDS)


def _ask(url: str, api_key: str) -> Server:
    try:
        model = json.loads(_list_models(url, api_key))["data"][0]
        modalities = model.get("architecture", {}).get("input_modalities", ["text"])
        return Server(url, api_key, str(model["id"]), int(model["context_length"]), modalities)
    except ConnectionError:
        raise click.ClickException(f"no server answers at {url}; run `strata serve`") from None
    except OSError as error:
        raise click.ClickException(f"cannot reach {url}: {error.strerror or error}") from None
    except (HTTPException, AttributeError, LookupError, TypeError, ValueError):
        raise click.ClickException(f"{url} is not a Strata server") from None


def _warn_of_a_small_context(name: str, server: Server) -> None:
    least_tokens = CLIENTS[name].least_context_tokens
    if server.context_tokens < least_tokens:
        click.echo(
            f"Warning: {name} will compact again and again. Its own prompt and its least reserves "
            f"leave too little room, since the context holds {server.context_tokens}. "
            "Start the server with --ctx-size "
            f"{least_tokens + -least_tokens % _CONTEXT_STEP_TOKENS} or more.",
            err=True,
        )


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


@click.command(cls=_Connect)
@click.argument("client", type=click.Choice(list(CLIENTS)), is_eager=True)
@click.option("--url", help="Where clients reach the server, instead of --host and --port.")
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
def connect(client: str, url: str | None, host: str, port: int, api_key: str, shell: str) -> None:
    """Print a client's configuration for the running server, once that has loaded its model.

    The configuration goes to standard output, and what to do with it to standard error.
    """
    # Clients insist on some key, even where the server has none.
    key = api_key.split(",")[0].strip() or "local"
    if not (key.isascii() and key.isprintable()):
        raise click.BadParameter("it must be printable ASCII", param_hint="--api-key")
    server = _ask(_base_url(url, host, port), key)
    _warn_of_a_small_context(client, server)
    recipe = CLIENTS[client].configuration(server)
    if isinstance(recipe, Variables):
        usage = SHELLS[shell].usage.format(f"strata connect {client}", recipe.command)
        hint, text = f"These are for {shell}, as in: {usage}", SHELLS[shell].exports(recipe.values)
    else:
        hint, text = f"Save this as {recipe.path}.", recipe.text
    click.echo(f"{hint}\n{recipe.note}".strip(), err=True)
    # As bytes, which get no carriage returns on Windows.
    click.echo(text.encode())
