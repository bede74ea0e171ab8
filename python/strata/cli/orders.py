"""What the router can ask of a worker."""

import logging
import socket
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

from litestar import Litestar
from msgspec.structs import replace as with_fields

from strata.api import kinds
from strata.api.llama_server import props_of
from strata.api.server import loaded_server
from strata.cli.catalog import catalog_of, found
from strata.cli.command import settings_from
from strata.engine.setup.fit.room import make_room, unseen_bytes
from strata.engine.setup.summary import gpu_advice
from strata.monitor import Monitor
from strata.router import shared
from strata.router.messages import Catalog, CommandLine, Entry, Greeting, Loaded
from strata.router.relay import Relay
from strata.service import Service, SharedCache
from strata.settings import Settings
from strata.system.listener import BACKLOG

log = logging.getLogger(__name__)


class Orders:
    """To load a model: `find`, `fits` until it does, `load`, and then `serve`."""

    def __init__(self, greeting: Greeting) -> None:
        self._greeting, self._opened = greeting, ExitStack()
        self.is_serving = False
        # The first one imports its plug-ins, which a swap would otherwise wait for.
        Litestar(openapi_config=None, logging_config=None)

    def catalog(self, given: CommandLine, is_start: bool) -> Catalog:
        catalog = catalog_of(given, kinds.post_paths(), is_start=is_start)
        for line in gpu_advice(catalog.settings) if is_start else ():
            log.info("%s", line)
        return catalog

    def download(self, entry: Entry) -> Entry:
        return found(entry, offline=False)

    def find(self, entry: Entry) -> None:
        assert entry.options
        self._card = entry.card
        own: dict[str, Any] = {"alias": entry.card.id, "offline": True, "cors": ()}
        self._settings = settings_from(**entry.options | own, is_routed=True)
        address, key = self._greeting.address, self._greeting.key
        self._objects = shared.connect(address, key, "records", "budgets", "monitors")

    def fits(self, others: list[Loaded]) -> bool:
        taken = sum((Counter(other.card.memory_bytes) for other in others), Counter[str]())
        writes_text = self._card.kind == "chat"
        return make_room(self._beside(others), taken, writes_text, self._objects["budgets"])

    def load(self, others: list[Loaded]) -> Loaded:
        greeting, card, objects = self._greeting, self._card, self._objects
        relay = Relay(card.id, objects["monitors"])
        self._opened.callback(relay.send)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(greeting.socket_path)
        listener.listen(BACKLOG)
        cache = SharedCache(objects["records"], objects["budgets"])
        loading = loaded_server(self._beside(others), cast(Monitor, relay), cache, listener)
        self._server = server = self._opened.enter_context(loading)
        relay.stats = server.service.engine.stats
        self.is_serving = True
        named = {name: getattr(card, name) for name in ("aliases", "tags", "source")}
        card = with_fields(server.models.card(None), **named)
        return Loaded(
            card, props_of(server.service), unseen_bytes(server.service.model, card.memory_bytes)
        )

    def serve(self) -> None:
        with self._opened:
            self._server.run()

    def forget(self, scope: bytes, id: str) -> None:
        if isinstance(service := self._server.service, Service):
            service.eraser.erase_unrecorded(scope, id)

    def _beside(self, others: list[Loaded]) -> Settings:
        unseen = sum((Counter(other.unseen_bytes) for other in others), Counter[str]())
        return replace(self._settings, unseen_bytes=dict(unseen))
