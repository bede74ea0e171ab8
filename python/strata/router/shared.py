"""The objects that live in the router, and that workers call over a private socket."""

import copyreg
import secrets
import threading
from collections.abc import Callable, Mapping
from multiprocessing.managers import BaseManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from strata.store import Record

_FIELDS = "id", "history", "parent", "payload"


def _copy_of(record: Record) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    return SimpleNamespace, (), {name: getattr(record, name) for name in _FIELDS}


class Sharing:
    """The router's end. `objects` may be filled in later."""

    def __init__(self, folder: Path) -> None:
        self.address, self.key = str(folder / "shared"), secrets.token_bytes(32)
        self.objects: dict[str, object] = {}
        copyreg.pickle(Record, _copy_of)
        BaseManager.register("find", self.objects.__getitem__)
        self._server: Any = BaseManager(self.address, self.key).get_server()
        threading.Thread(None, self._server.serve_forever, "strata-shared", daemon=True).start()

    def close(self) -> None:
        self._server.listener.close()


def connect(address: str, key: bytes, *names: str) -> Mapping[str, Any]:
    """A worker's end: for each name, a stand-in with that object's public methods."""
    BaseManager.register("find")
    manager: Any = BaseManager(address, key)
    manager.connect()
    return {name: manager.find(name) for name in names}
