"""Asking a running server what it serves."""

import json
import select
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit
from uuid import uuid4

import click

from strata.cli.recipes import CLIENTS, Model, Server
from strata.monitor.console import printable
from strata.router.names import loosely

_CONNECT_TIMEOUT_SECONDS = 10
# A server that was started just now needs a moment to take its port.
_ATTEMPTS, _PAUSE_SECONDS = 10, 0.2
_LOADING_AFTER_SECONDS = 1.0
_CONTEXT_STEP_TOKENS = 16384
# A model's readiness. One that is loading or asleep was at least wanted.
_LOADED, _WANTED, _UNLOADED, _FAILED = range(4)

Entry = dict[str, Any]


def own_host(host: str) -> str:
    """A server that listens on every address is also on loopback."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def base_url(url: str | None, host: str, port: int) -> str:
    if url is None:
        url = f"[{own_host(host)}]:{port}" if ":" in host else f"{own_host(host)}:{port}"
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


class Remote:
    """`waiting` is called now and then while the server loads a model."""

    def __init__(self, url: str, api_key: str, waiting: Callable[[], None] | None = None) -> None:
        if not (api_key.isascii() and api_key.isprintable()):
            raise click.BadParameter("it must be printable ASCII", param_hint="--api-key")
        # Clients insist on some key, even where the server has none.
        self.url, self.api_key = url, api_key or "local"
        say_once = cache(lambda: click.echo(f"Waiting for {url} to load its model.", err=True))
        self._waiting = waiting or say_once

    def models(self) -> dict[str, Entry]:
        """By id, and only those that write text."""
        entries = self._get("/v1/models")["data"]
        return {entry["id"]: entry for entry in entries if "text" in _modalities(entry, "output")}

    def default(self) -> str | None:
        """The model that an unknown name stands for, if any does."""
        with suppress(click.ClickException):
            return str(self._get(f"/v1/models/{uuid4()}")["id"])
        return None

    def props(self, model: str) -> Any:
        """A server with several models first loads this one."""
        return self._get(f"/props?model={quote(model)}&autoload=true")

    def _get(self, path: str) -> Any:
        """Directly: a proxy set for the internet cannot reach the server, and would see the key."""
        address, failures = urlsplit(self.url), 0
        kind = {"http": HTTPConnection, "https": HTTPSConnection}[address.scheme]
        while True:
            try:
                with closing(kind(address.netloc, timeout=_CONNECT_TIMEOUT_SECONDS)) as http:
                    http.request("GET", address.path + path, None, {"x-api-key": self.api_key})
                    # Connections wait on the port for as long as the model downloads and loads.
                    while not select.select([http.sock], [], [], _LOADING_AFTER_SECONDS)[0]:
                        self._waiting()
                    http.sock.settimeout(None)
                    response = http.getresponse()
                    body = response.read()
            except ConnectionError:
                if (failures := failures + 1) == _ATTEMPTS:
                    raise
            else:
                if response.status == HTTPStatus.OK:
                    return json.loads(body)
                if response.status != HTTPStatus.SERVICE_UNAVAILABLE:
                    answer = f"HTTP {response.status}{_advice(response.status, body)}"
                    raise click.ClickException(f"{self.url} answered with {answer}")
                self._waiting()
            time.sleep(_PAUSE_SECONDS)


def _advice(status: int, body: bytes) -> str:
    if status == HTTPStatus.UNAUTHORIZED:
        return "; give its key with --api-key"
    try:
        return f": {printable(json.loads(body)['error']['message'])}"
    except (AttributeError, LookupError, TypeError, ValueError):
        return "; if that is another program, see --port"


def _modalities(entry: Entry, side: str) -> list[str]:
    return list(entry.get("architecture", {}).get(f"{side}_modalities", ["text"]))


def _model(entry: Entry) -> Model:
    return Model(entry["id"], int(entry["context_length"]), _modalities(entry, "input"))


def _readiness(entry: Entry) -> int:
    status = entry.get("status", {"value": "loaded"})
    values = {"loaded": _LOADED, "unloaded": _UNLOADED}
    return _FAILED if status.get("failed") else values.get(status["value"], _WANTED)


@contextmanager
def _explaining_failures(url: str) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise click.ClickException(f"no server answers at {url}; run `strata serve`") from None
    except OSError as error:
        raise click.ClickException(f"cannot reach {url}: {error.strerror or error}") from None
    except (HTTPException, AttributeError, LookupError, TypeError, ValueError):
        raise click.ClickException(f"{url} is not a Strata server") from None


def describe(
    remote: Remote,
    client: str,
    model: str | None,
    small_model: str | None,
    identify: Callable[[str, list[str]], str] = lambda name, _ids: name,
) -> Server:
    """`identify` gives the id for a name that the server does not list."""
    with _explaining_failures(remote.url):
        entries = remote.models()
        if not entries:
            raise click.ClickException(f"{remote.url} has no model that writes text")
        listed = ", ".join(map(printable, entries))
        names = ((name, id) for id in entries for name in (*entries[id].get("aliases", ()), id))
        ids = {loosely(name): id for name, id in names} | {id: id for id in entries}

        def id_of(name: str) -> str:
            id = ids.get(name) or ids.get(loosely(name)) or identify(name, list(entries))
            if id not in entries:
                raise click.ClickException(f"{remote.url} does not serve {name}, only: {listed}")
            return id

        default = remote.default() if len(entries) > 1 and not model else None
        likeliest = min(entries, key=lambda id: (id != default, _readiness(entries[id])))
        first = id_of(model) if model else likeliest
        small = id_of(small_model) if small_model else first
        if _readiness(entries[first]) != _LOADED:
            # Only loading tells how much context fits.
            remote.props(first)
            entries = remote.models()
        listing = entries.pop(first), *(e for e in entries.values() if _readiness(e) != _FAILED)
        models = [CLIENTS[client].fitted(_model(entry)) for entry in listing]
    if entries:
        click.echo(f"The server's models: {listed}. Starting with {printable(first)}.", err=True)
    if small != first and not CLIENTS[client].has_small_tasks:
        click.echo(f"Warning: {client} has no setting for a small model.", err=True)
    _warn_of_a_small_context(client, models[0])
    return Server(remote.url, remote.api_key, models, small)


def _warn_of_a_small_context(client: str, model: Model) -> None:
    least_tokens = CLIENTS[client].least_context_tokens
    if model.context_tokens < least_tokens:
        click.echo(
            f"Warning: {client} will compact again and again. Its own prompt and its least "
            f"reserves leave too little room, since the context holds {model.context_tokens}. "
            "Start the server with --ctx-size "
            f"{least_tokens + -least_tokens % _CONTEXT_STEP_TOKENS} or more.",
            err=True,
        )
