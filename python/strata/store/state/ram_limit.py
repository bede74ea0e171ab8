"""Keeping the state in RAM within its budgets. The caller holds the store's lock."""

from collections.abc import Container

from strata._core import Budget
from strata.settings import MIB, Settings
from strata.store.state.blobs import Blobs
from strata.store.state.budgets import RAM
from strata.store.state.types import Body
from strata.store.state.writer import Writer

# Once less than this part of RAM is free, as much of what would go next is written ahead, so
# that an eviction seldom has to wait for the disk.
_RESERVE = 1 / 8
# State moves in pieces of that reserve's size, within these bounds. The largest is copied from a
# GPU in about the time of a pass.
_LEAST_PIECE_BYTES = MIB
_MOST_PIECE_BYTES = 32 * MIB


class RamLimit:
    def __init__(self, blobs: Blobs, writer: Writer, settings: Settings) -> None:
        self.ram_bytes = (settings.cache_ram_mib or 0) * MIB
        self._reserve_bytes = int(self.ram_bytes * _RESERVE)
        self.piece_bytes = min(max(self._reserve_bytes, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        self._most_checkpoints = settings.prompt_cache
        self._blobs = blobs
        self._index = blobs.index
        self._writer = writer

    def admit(self, incoming: int, size_bytes: int) -> None:
        """Get back within the budgets after an addition, waiting for the disk if need be."""
        self._blobs.incoming = incoming
        try:
            if size_bytes > self.ram_bytes:
                # It can never stay, so it must not push out everything else first.
                self._demote(incoming, wanted=True)
            self.cap_checkpoints()
            self.make_room()
        finally:
            self._blobs.incoming = None

    def make_room(self) -> None:
        while self._free_bytes() < 0 and (victim := self._victim(Budget.RAM_BYTES)):
            # A new segment has nothing on it yet, but its checkpoint is about to follow.
            is_new = victim == self._blobs.incoming
            self._demote(victim, wanted=is_new or self._index.is_durable(victim))

    def promote(self, item: int, body: Body, path: Container[int]) -> None:
        """Keep in RAM what a restore has read from disk, if that costs no wait, nor its `path`."""
        entry = self._blobs.entries.get(item)
        if entry is None or entry.body is not None:
            return
        while self._free_bytes() < body.size_bytes:
            victim = self._victim(Budget.RAM_BYTES)
            if victim is None or victim in path or not self._is_free_to_go(victim):
                return
            self._blobs.release_ram(victim)
        self._blobs.keep_in_ram(item, body)

    def next_to_go(self) -> list[int]:
        """The files to write now, so that an eviction finds them done."""
        if self._free_bytes() >= self._reserve_bytes:
            return []
        return self._index.unsaved_and_next_to_go(self._reserve_bytes)

    def cap_checkpoints(self) -> None:
        most = self._most_checkpoints
        if most is None:
            return
        while self._index.total(Budget.CHECKPOINTS) > most and (
            victim := self._victim(Budget.CHECKPOINTS)
        ):
            self._writer.wait_for(victim)
            self._blobs.evict(victim)

    def _free_bytes(self) -> int:
        return min(self.ram_bytes, self._blobs.limits()[RAM]) - self._index.total(Budget.RAM_BYTES)

    def _victim(self, budget: Budget) -> int | None:
        return self._index.victim(budget, self._blobs.incoming)

    def _is_free_to_go(self, item: int) -> bool:
        is_wanted = self._writer.writing == item or self._index.is_durable(item)
        return self._blobs.entries[item].has_file or not is_wanted

    def _demote(self, item: int, *, wanted: bool) -> None:
        """Take an item out of RAM, giving it a file first if it is `wanted`."""
        if wanted and not self._blobs.entries[item].has_file:
            self._writer.plan(self._index.unsaved_for(item))
            self._writer.wait()
        self._writer.wait_for(item)
        if item in self._blobs.entries:
            self._blobs.release_ram(item)
