"""Stored responses.

A response is two documents. Its *turn* holds the messages that it added and names its parent's
turn, so a round writes only what is new. Its *body* is what GET returns, and its presence is what
lets a client name the response. Deleting removes the body; the store keeps a turn for as long as
a later one needs it.

GET and DELETE carry no `cache_salt`, so documents are filed by API key, and a turn notes its salt.
"""

from collections.abc import Mapping
from contextlib import suppress
from threading import Lock

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from strata.api.failures import UnknownResponseError
from strata.api.responses.wire import Item, WireTool
from strata.api.turn_ids import turn_id_in
from strata.errors import InvalidRequestError
from strata.images.ids import MARK, from_storable, storable
from strata.request import Message, Scope
from strata.settings import MIB
from strata.store import RecordStore

ID_PREFIX = "resp_"
_REMEMBERED_BYTES = 64 * MIB


class Setup(Struct, frozen=True, omit_defaults=True):
    instructions: str | None = None
    tools: list[WireTool] = []
    # Those that input items brought: before the first turn, and later.
    early_tools: list[WireTool] = []
    late_tools: list[WireTool] = []


class StoredChain(Struct, frozen=True):
    """A response with everything before it."""

    response_id: str | None = None
    salt: str = ""
    setup: Setup = Setup()
    messages: tuple[Message, ...] = ()
    images: dict[str, str] = {}
    # Of its messages, as JSON.
    text_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        # As objects it takes some times the room of its encoding.
        encoded = self.text_bytes + len(msgspec.json.encode(self.setup))
        return 4 * encoded + sum(map(len, self.images.values()))


class _Turn(Struct, omit_defaults=True):
    messages: tuple[Message, ...]
    parent: str | None = None
    salt: str = ""
    # None for the same as the parent's.
    setup: Setup | None = None
    # Those of its own messages.
    images: dict[str, str] = {}

    def for_storing(self, images: Mapping[str, str]) -> "_Turn":
        own = {name: images[name] for m in self.messages for name in MARK.findall(m.text)}
        messages = tuple(replace(m, text=storable(m.text)) for m in self.messages)
        return replace(self, messages=messages, images=own) if own else self

    def marked_messages(self) -> list[Message]:
        if not self.images:
            return list(self.messages)
        return [replace(m, text=from_storable(m.text)) for m in self.messages]


class _Body(Struct):
    output: list[Item]


class Archive:
    """Thread-safe. Its methods may wait for the disk."""

    def __init__(self, records: RecordStore) -> None:
        self._records = records
        self._recent: LRUCache[tuple[bytes, str], StoredChain] = LRUCache(
            _REMEMBERED_BYTES, getsizeof=lambda history: history.size_bytes
        )
        self._lock = Lock()

    def response(self, owner: str, id: str) -> bytes | None:
        return self._records.document(Scope(owner).key, id) if id.startswith(ID_PREFIX) else None

    def delete(self, owner: str, id: str) -> bool:
        key = Scope(owner).key
        if not id.startswith(ID_PREFIX) or not self._records.delete_document(key, id):
            return False
        with self._lock:
            self._recent.pop((key, id), None)
        return True

    def save(
        self,
        scope: Scope,
        id: str,
        body: bytes,
        *,
        earlier: StoredChain,
        setup: Setup,
        messages: tuple[Message, ...],
        images: dict[str, str],
    ) -> None:
        key, parent = Scope(scope.owner).key, earlier.response_id
        # The parent may have been deleted or evicted while this reply was being written.
        if parent and self._records.document(key, _turn_name(parent)):
            turn = _Turn(messages, parent, scope.salt, None if setup == earlier.setup else setup)
        else:
            turn = _Turn(earlier.messages + messages, None, scope.salt, setup)
        if images := earlier.images | images:
            turn = turn.for_storing(images)
        parent_name = _turn_name(turn.parent) if turn.parent else None
        self._records.put_document(key, _turn_name(id), msgspec.json.encode(turn), parent_name)
        self._records.put_document(key, id, body, _turn_name(id))
        text_bytes = earlier.text_bytes + len(msgspec.json.encode(messages))
        history = StoredChain(
            id, scope.salt, setup, earlier.messages + messages, images, text_bytes
        )
        self._remember(key, history)

    def history(self, scope: Scope, id: str | None) -> StoredChain:
        if not id:
            return StoredChain()
        found = self._load(Scope(scope.owner).key, id) if self.response(scope.owner, id) else None
        if found is None or found.salt != scope.salt:
            raise UnknownResponseError(
                f"previous response {id!r:.100} not found; send the full history as input",
                "previous_response_id",
            )
        return found

    def resolve(self, scope: Scope, items: list[Item]) -> list[Item]:
        """The items, with each reference replaced by the stored output item that it names."""
        known: dict[str | None, Item] = {}

        def referent(id: str | None) -> Item:
            turn_id = turn_id_in(id)
            if id not in known and turn_id and (body := self._body(scope, ID_PREFIX + turn_id)):
                known.update(
                    (item.id, item) for item in msgspec.json.decode(body, type=_Body).output
                )
            if id not in known:
                message = f"item {id!r:.100} not found; send the full history as input"
                raise InvalidRequestError(message, "input")
            return known[id]

        return [referent(item.id) if item.kind == "item_reference" else item for item in items]

    def _body(self, scope: Scope, id: str) -> bytes | None:
        """A stored response, if it was made with this salt."""
        turn = self._records.document(Scope(scope.owner).key, _turn_name(id))
        is_own = turn is not None and msgspec.json.decode(turn, type=_Turn).salt == scope.salt
        return self.response(scope.owner, id) if is_own else None

    def _load(self, key: bytes, id: str) -> StoredChain | None:
        with self._lock:
            if recent := self._recent.get((key, id)):
                return recent
        newest_first: list[_Turn] = []
        name: str | None = id
        while name:
            if (document := self._records.document(key, _turn_name(name))) is None:
                return None
            newest_first.append(msgspec.json.decode(document, type=_Turn))
            name = newest_first[-1].parent
        setup = next((turn.setup for turn in newest_first if turn.setup), Setup())
        messages = tuple(m for turn in reversed(newest_first) for m in turn.marked_messages())
        images = {name: data for turn in newest_first for name, data in turn.images.items()}
        text_bytes = len(msgspec.json.encode(messages))
        return StoredChain(id, newest_first[0].salt, setup, messages, images, text_bytes)

    def _remember(self, key: bytes, history: StoredChain) -> None:
        """Keep the newest histories whole, so that a round does not walk its chain."""
        # The cache refuses one that is larger than all its room.
        with self._lock, suppress(ValueError):
            self._recent[key, history.response_id or ""] = history


def _turn_name(response_id: str) -> str:
    return f"turn:{response_id}"
