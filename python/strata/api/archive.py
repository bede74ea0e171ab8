"""Stored replies, from which a client can go on: OpenAI's responses and Anthropic's threads.

A reply is two documents. Its *turn* holds the messages that it added and names its parent's turn,
so a round writes only what is new. Its *body* is what GET returns, and its presence is what lets a
client name the reply. Deleting removes the body; the store keeps a turn for as long as a later one
needs it.

GET and DELETE carry no `cache_salt`, so documents are filed by API key, and a turn notes its salt.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from threading import Lock

import msgspec
from cachetools import LRUCache
from msgspec import Raw, Struct
from msgspec.structs import replace

from strata.images.ids import MARK, from_storable, storable
from strata.request import Message, Scope
from strata.settings import MIB
from strata.store import RecordStore

_REMEMBERED_BYTES = 64 * MIB
_AS_THE_PARENTS = Raw()


class StoredChain(Struct, frozen=True):
    """A reply with everything before it."""

    id: str | None = None
    salt: str = ""
    # What the protocol keeps beside the messages, such as the tools, as JSON.
    setup: bytes = b"{}"
    messages: tuple[Message, ...] = ()
    images: dict[str, str] = {}
    # Of its messages, as JSON.
    text_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        # As objects it takes some times the room of its encoding.
        return 4 * self.text_bytes + len(self.setup) + sum(map(len, self.images.values()))


class NewTurn(Struct, frozen=True):
    """What a request adds to a chain, to be stored with its reply."""

    scope: Scope
    earlier: StoredChain
    setup: Struct
    messages: Sequence[Message]
    images: dict[str, str]


class _Turn(Struct, omit_defaults=True):
    messages: tuple[Message, ...]
    parent: str | None = None
    salt: str = ""
    setup: Raw = _AS_THE_PARENTS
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


class Archive:
    """Thread-safe. Its methods may wait for the disk. Callers check that an id has their prefix."""

    def __init__(self, records: RecordStore) -> None:
        self._records = records
        self._recent: LRUCache[tuple[bytes, str], StoredChain] = LRUCache(
            _REMEMBERED_BYTES, getsizeof=lambda history: history.size_bytes
        )
        self._lock = Lock()

    def body(self, owner: str, id: str) -> bytes | None:
        return self._records.document(Scope(owner).key, id)

    def scope_of(self, owner: str, id: str) -> Scope | None:
        turn = self._turn(Scope(owner).key, id)
        return Scope(owner, turn.salt) if turn else None

    def delete(self, owner: str, id: str) -> Scope | None:
        """The scope that the reply was made in; None if it is not stored."""
        key, scope = Scope(owner).key, self.scope_of(owner, id)
        if not self._records.delete_document(key, id):
            return None
        with self._lock:
            self._recent.pop((key, id), None)
        return scope or Scope(owner)

    def save(self, id: str, new: NewTurn, reply: Sequence[Message], body: bytes = b"{}") -> None:
        key, salt, earlier = Scope(new.scope.owner).key, new.scope.salt, new.earlier
        messages, setup = (*new.messages, *reply), msgspec.json.encode(new.setup)
        history = earlier.messages + messages
        # The parent may have been deleted or evicted while this reply was being written.
        if earlier.id and self._records.document(key, _turn_name(earlier.id)):
            changed = _AS_THE_PARENTS if setup == earlier.setup else Raw(setup)
            turn = _Turn(messages, earlier.id, salt, changed)
        else:
            turn = _Turn(history, None, salt, Raw(setup))
        if images := earlier.images | new.images:
            turn = turn.for_storing(images)
        parent_name = _turn_name(turn.parent) if turn.parent else None
        self._records.put_document(key, _turn_name(id), msgspec.json.encode(turn), parent_name)
        self._records.put_document(key, id, body, _turn_name(id))
        text_bytes = earlier.text_bytes + len(msgspec.json.encode(messages))
        self._remember(key, StoredChain(id, salt, setup, history, images, text_bytes))

    def history(self, scope: Scope, id: str) -> StoredChain | None:
        found = self._load(Scope(scope.owner).key, id) if self.body(scope.owner, id) else None
        return found if found and found.salt == scope.salt else None

    def _turn(self, key: bytes, id: str) -> _Turn | None:
        document = self._records.document(key, _turn_name(id))
        return None if document is None else msgspec.json.decode(document, type=_Turn)

    def _load(self, key: bytes, id: str) -> StoredChain | None:
        with self._lock:
            if recent := self._recent.get((key, id)):
                return recent
        newest_first: list[_Turn] = []
        name: str | None = id
        while name:
            if (turn := self._turn(key, name)) is None:
                return None
            newest_first.append(turn)
            name = turn.parent
        setup = next((bytes(turn.setup) for turn in newest_first if turn.setup), b"{}")
        messages = tuple(m for turn in reversed(newest_first) for m in turn.marked_messages())
        images = {name: data for turn in newest_first for name, data in turn.images.items()}
        text_bytes = len(msgspec.json.encode(messages))
        return StoredChain(id, newest_first[0].salt, setup, messages, images, text_bytes)

    def _remember(self, key: bytes, history: StoredChain) -> None:
        """Keep the newest histories whole, so that a round does not walk its chain."""
        # The cache refuses one that is larger than all its room.
        with self._lock, suppress(ValueError):
            self._recent[key, history.id or ""] = history


def _turn_name(id: str) -> str:
    return f"turn:{id}"
