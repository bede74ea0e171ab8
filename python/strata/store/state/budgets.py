"""One budget of RAM and one of disk for the state of all models. The longest unused goes first.

Each model's store reports what it holds, and hears how much it may keep. The store with the oldest
item must make room. The files of models that are not loaded are deleted here.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from strata.monitor.stats import CacheUsage
from strata.settings import MIB
from strata.store.folders import STATE_FOLDER, FolderLock, make_private_folder
from strata.store.state.listing import (
    ListedFile,
    by_last_use,
    delete,
    list_files,
    list_folders,
    remove_if_empty,
)

RAM, DISK = TIERS = 0, 1
# Writing gigabytes of state to a slow disk takes a while.
_SHRINK_SECONDS = 120


class Holding(NamedTuple):
    """What a store has in one tier."""

    size_bytes: int = 0
    # When its longest unused item was last used, in seconds since the Unix epoch.
    oldest_at: float = math.inf


@dataclass
class _Store:
    # The budget for all that the memory beside this model allows.
    ram_offer_bytes: int
    folder: Path | None = None
    holdings: tuple[Holding, ...] = (Holding(), Holding())
    # Another model needs some of its room.
    is_due: bool = False
    is_giving_way: bool = False
    has_left: bool = False


class Budgets:
    """Thread-safe. Only `forget_elsewhere` calls a store, so all else suits a store's lock."""

    def __init__(
        self,
        cache_dir: Path,
        disk_mib: int,
        ram_mib: int | None,
        forget: Callable[[str, bytes, str], None] = lambda model, scope, id: None,
    ) -> None:
        """Without `ram_mib`, the lowest offer holds. `forget` tells a model of a deletion."""
        self._root, self._forget = cache_dir / STATE_FOLDER, forget
        self._disk_bytes = disk_mib * MIB
        self._ram_bytes = None if ram_mib is None else ram_mib * MIB
        self._shrunk_bytes: int | None = None
        self._changed = threading.Condition()
        self._stores: dict[str, _Store] = {}
        self._lock: FolderLock | None = None
        # The files of models that are not loaded, and those that a store has set aside.
        self._unused: set[ListedFile] = set()
        self._unused_bytes = 0
        # Made only once the disk is full, since it takes every file's header.
        self._queue: deque[tuple[float, ListedFile]] | None = None
        self.recount()

    def join(self, model: str, ram_offer_bytes: int) -> None:
        with self._changed:
            self._stores[model] = _Store(ram_offer_bytes)

    def claim(self, model: str, folder: Path) -> None:
        """Raises OSError, as when another model or another server has that folder."""
        with self._changed:
            if any(store.folder == folder for store in self._stores.values()):
                raise BlockingIOError
            self.renew()
            self._stores[model].folder = folder
            self._count(file for file in self._unused if file.path.parent != folder)

    def renew(self) -> None:
        """Make the folder and lock it, again if the user has deleted it."""
        with self._changed:
            make_private_folder(self._root.parent)
            make_private_folder(self._root)
            self._lock = self._lock or FolderLock(self._root)
            self._lock.renew()

    def set_aside(self, file: ListedFile) -> None:
        """A file in a store's folder that the store cannot use."""
        with self._changed:
            self._unused.add(file)
            self._unused_bytes, self._queue = self._unused_bytes + file.size_bytes, None

    def leave(self, model: str) -> None:
        with self._changed:
            if store := self._stores.pop(model, None):
                store.has_left = True
                self._changed.notify_all()
                self.recount()

    def report(self, model: str, holdings: tuple[Holding, ...]) -> tuple[list[int], CacheUsage]:
        """The most that it may hold in each tier, and what all hold."""
        with self._changed:
            self._stores[model].holdings = holdings
            if self._lock:
                self._delete_unused()
            self._call_on(self._stores.keys() - {model})
            return [self._limit(model, tier) for tier in TIERS], self.usage()

    def wait_until_due(self, model: str) -> bool:
        """True once the model must make room for another, and False once it has left."""
        with self._changed:
            if (store := self._stores.get(model)) is None:
                return False
            store.is_giving_way = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: store.is_due or store.has_left)
            store.is_due, store.is_giving_way = False, True
            return not store.has_left

    def spare_ram_bytes(self) -> int:
        """What the stores can give up for a new model. A budget that the user has set stays."""
        return self.usage().ram_bytes if self._ram_bytes is None else 0

    def shrink_ram(self, most_bytes: int) -> None:
        """Have the stores keep no more than that, for now, and wait for them."""
        with self._changed:
            self._shrunk_bytes, stores = most_bytes, self._stores.values()
            self._call_on(self._stores)
            self._changed.wait_for(
                lambda: not any(store.is_due or store.is_giving_way for store in stores),
                _SHRINK_SECONDS,
            )
            self._shrunk_bytes = None

    def forget_elsewhere(self, model: str, scope: bytes, id: str) -> None:
        """Tell the other models that are loaded that this record is being deleted."""
        for other in list(self._stores):
            if other != model:
                self._forget(other, scope, id)

    def usage(self) -> CacheUsage:
        with self._changed:
            ram_bytes, disk_bytes = map(self._total, TIERS)
            return CacheUsage(ram_bytes, self._budget(RAM), disk_bytes, self._budget(DISK))

    def folders_in_use(self) -> set[Path | None]:
        with self._changed:
            return {store.folder for store in self._stores.values()}

    def recount(self) -> None:
        """List the files that no store uses."""
        with self._changed:
            claimed = self.folders_in_use()
            folders = set(list_folders(self._root.parent) if self._disk_bytes else ()) - claimed
            aside = (f for f in self._unused if f.path.parent in claimed and f.path.exists())
            self._count([*aside, *list_files(*folders)])

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def _count(self, unused: Iterable[ListedFile]) -> None:
        self._unused, self._queue = set(unused), None
        self._unused_bytes = sum(file.size_bytes for file in self._unused)

    def _budget(self, tier: int) -> int:
        if tier == DISK:
            return self._disk_bytes
        if self._ram_bytes is not None:
            return self._ram_bytes
        if self._shrunk_bytes is not None:
            return self._shrunk_bytes
        return min((store.ram_offer_bytes for store in self._stores.values()), default=0)

    def _total(self, tier: int) -> int:
        held = sum(store.holdings[tier].size_bytes for store in self._stores.values())
        return held + self._unused_bytes * (tier == DISK)

    def _oldest_at(self, tier: int) -> float:
        return min(store.holdings[tier].oldest_at for store in self._stores.values())

    def _limit(self, model: str, tier: int) -> int:
        own = self._stores[model].holdings[tier]
        others_stay = own.oldest_at <= self._oldest_at(tier)
        return self._budget(tier) - (self._total(tier) - own.size_bytes) * others_stay

    def _call_on(self, models: Iterable[str]) -> None:
        """Wake those that hold too much."""
        for model in models:
            sizes = (holding.size_bytes for holding in self._stores[model].holdings)
            if any(size > max(self._limit(model, tier), 0) for tier, size in enumerate(sizes)):
                self._stores[model].is_due = True
                self._changed.notify_all()

    def _delete_unused(self) -> None:
        while self._total(DISK) > self._disk_bytes and self._unused:
            if self._queue is None:
                self._queue = deque(by_last_use(self._unused))
            used_at, file = self._queue[0]
            if used_at > self._oldest_at(DISK):
                return
            self._queue.popleft()
            self._unused.remove(file)
            self._unused_bytes -= file.size_bytes
            delete(file.path)
            remove_if_empty(file.path.parent)
