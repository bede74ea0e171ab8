"""The bytes behind the core's items, in RAM and on disk.

Invariants: every item of the index has one entry; an entry has a body in RAM, a file, or both;
the index's sizes say which. The caller holds the store's lock.
"""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from strata._core import Budget, StateIndex
from strata.store.state.budgets import DISK, Budgets, Holding
from strata.store.state.file import NAME_BYTES, Header
from strata.store.state.folder import StateFolder
from strata.store.state.listing import last_uses
from strata.store.state.types import Body, Layout
from strata.tokens import Tokens, packed

_TIERS = Budget.RAM_BYTES, Budget.DISK_BYTES


@dataclass(slots=True)
class Entry:
    # Random, so that a name stands for one path of tokens for ever.
    name: bytes
    scope: bytes
    has_logits: bool
    size_bytes: int
    body: Body | None = None
    has_file: bool = False
    # The index orders one model's items. This compares them with another's.
    used_at: float = field(default_factory=time.time)


class Blobs:
    def __init__(
        self, layout: Layout, folder: StateFolder | None, budgets: Budgets, model: str
    ) -> None:
        self.index = StateIndex(layout is not Layout.WHOLE, layout is not Layout.SEGMENTS)
        # The longest unused first.
        self.entries: dict[int, Entry] = {}
        self.folder = folder
        self._budgets, self._model = budgets, model
        self._reported: list[int] = []
        self.evictions = 0
        # The item for which room is being made. It and its segments go last, from disk too.
        self.incoming: int | None = None
        if folder is not None:
            self._recover(folder)
        self.make_disk_room()

    def limits(self, *, anew: bool = False) -> list[int]:
        """The most that this store may hold in each tier, beside those of other models."""
        sizes = list(map(self.index.total, _TIERS))
        if anew or sizes != self._reported:
            in_ram = (entry.used_at for entry in self.entries.values() if entry.body)
            on_disk = (entry.used_at for entry in self.entries.values() if entry.has_file)
            holdings = tuple(
                Holding(size, next(times, time.time())) if size else Holding()
                for size, times in zip(sizes, (in_ram, on_disk), strict=True)
            )
            self._limits, self.usage = self._budgets.report(self._model, holdings)
            self._reported = sizes
        return self._limits

    def note_use(self, items: Iterable[int]) -> None:
        now = time.time()
        for item in items:
            self.entries[item] = entry = self.entries.pop(item)
            entry.used_at = now

    def hold(self, item: int, scope: bytes, body: Body) -> None:
        name = secrets.token_bytes(NAME_BYTES)
        self.entries[item] = Entry(name, scope, body.logits is not None, body.size_bytes)
        self.keep_in_ram(item, body)

    def keep_in_ram(self, item: int, body: Body) -> None:
        entry = self.entries[item]
        entry.body, entry.size_bytes = body, body.size_bytes
        self.index.set_ram_bytes(item, body.size_bytes)

    def drop(self, item: int) -> int:
        """Forget the item and all that rests on it, and say how many that were."""
        dropped = self.index.remove(item)
        for each in dropped:
            self._delete_file(self.entries.pop(each))
        return len(dropped)

    def cut(self, scope: bytes, tokens: Tokens) -> int | None:
        """Drop every path that begins with `tokens`. Gives a segment whose bytes go too far."""
        dropped, shortened = self.index.cut(scope, tokens)
        for each in dropped:
            self._delete_file(self.entries.pop(each))
        return shortened

    def _delete_file(self, entry: Entry) -> None:
        if entry.has_file and self.folder is not None:
            self.folder.delete(entry.name)
        entry.has_file = False

    def evict(self, item: int) -> None:
        self.evictions += self.drop(item)

    def release_ram(self, item: int) -> None:
        entry = self.entries[item]
        if entry.has_file:
            entry.body = None
            self.index.set_ram_bytes(item, None)
        else:
            self.evict(item)

    def release_disk(self, item: int) -> None:
        entry = self.entries[item]
        if entry.body is None:
            self.evict(item)
            return
        self._delete_file(entry)
        self.index.set_disk_bytes(item, None)

    def reserve_file(self, item: int) -> Header | None:
        """Make room for the item's file. None if it needs none, or is not worth the room."""
        entry, place = self.entries.get(item), self.index.placement(item)
        if self.folder is None or entry is None or place is None or entry.body is None:
            return None
        is_checkpoint, kinds, base_item, start, tokens = place
        base = None if base_item is None else self.entries[base_item]
        if entry.has_file or (base is not None and not base.has_file):
            return None
        header = Header(
            fingerprint=self.folder.fingerprint,
            name=entry.name,
            is_checkpoint=is_checkpoint,
            kinds=kinds,
            scope=entry.scope,
            base=None if base is None else base.name,
            start=start,
            tokens=tokens,
            blob_bytes=entry.body.blob.nbytes,
            logits_count=0 if entry.body.logits is None else len(entry.body.logits),
        )
        if header.file_bytes > self.usage.disk_budget_bytes:
            return None
        self.index.set_disk_bytes(item, header.file_bytes)
        return header if item not in self.make_disk_room() else None

    def make_disk_room(self) -> set[int]:
        """Get within the budget, and return the items that lost their place on disk."""
        released = set()
        while self.index.total(Budget.DISK_BYTES) > self.limits()[DISK]:
            victim = self.index.victim(Budget.DISK_BYTES, self.incoming)
            if victim is None:
                break
            self.release_disk(victim)
            released.add(victim)
        return released

    def _recover(self, folder: StateFolder) -> None:
        """Rebuild the trie from the files' headers. Bodies are read when they are needed."""
        headers = folder.read_headers()
        used_at = last_uses(headers)
        items: dict[bytes, int] = {}
        for file, header in sorted(headers.items(), key=lambda pair: pair[1].start):
            item = self._attach(header, items)
            if item is None:
                folder.reject(file)
                continue
            items[header.name] = item
            has_logits = header.logits_count > 0
            entry = Entry(header.name, header.scope, has_logits, header.body_bytes, has_file=True)
            self.entries[item], entry.used_at = entry, used_at[header.name]
            self.index.set_disk_bytes(item, header.file_bytes)
        self.entries = dict(sorted(self.entries.items(), key=lambda pair: pair[1].used_at))
        self.index.settle_forks()
        # A file's time is that of its last use before it was written.
        for header in headers.values():
            if header.name in items:
                self.index.mark(items[header.name], header.kinds)

    def _attach(self, header: Header, items: dict[bytes, int]) -> int | None:
        tokens = packed(header.tokens)
        if header.base is not None:
            before = self.index.tokens(items[header.base]) if header.base in items else None
            if before is None:
                return None
            tokens = np.concatenate([before[: header.start], tokens])
        if header.is_checkpoint:
            return self.index.add_checkpoint(header.scope, tokens, kinds=0)
        return self.index.add_segment(header.scope, tokens, header.start)
