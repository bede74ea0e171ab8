"""Segments and checkpoints under budgets of RAM, disk and number.

Invariants:
- When a method returns, the state in RAM is within its budget. A blob that waits to be written
  counts until its file is complete, so it can be restored at every moment.
- No byte of a file is returned before its checksum and fingerprint are verified.
- Files are written when idle, when RAM is short, on closing, and when a path has grown by a
  stretch since its last files.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from strata._core import Budget
from strata.errors import EngineError
from strata.monitor.stats import StoreStats
from strata.settings import Settings
from strata.store.state.blobs import Blobs
from strata.store.state.budgets import Budgets
from strata.store.state.file import PARTIAL_SUFFIX
from strata.store.state.folder import StateFolder
from strata.store.state.listing import delete_scope, list_files, list_folders
from strata.store.state.ram_limit import RamLimit
from strata.store.state.restore import Restore
from strata.store.state.types import Blob, Body, CheckpointKind, Layout, Match
from strata.store.state.writer import Writer
from strata.system import machine
from strata.tokens import Logits, Tokens, packed

log = logging.getLogger(__name__)

# What a kill may cost a busy conversation, unless checkpoints are so large that they lie further
# apart. Writing every round's would wear the disk.
STRETCH_TOKENS = 2048


class StateStore:
    """Used by one thread, but for `stats`, `unwanted` and `purge`. It copies no blob."""

    def __init__(
        self,
        layout: Layout,
        fingerprint: bytes,
        settings: Settings,
        shared: Budgets | None = None,
        ram_offer_bytes: int = 0,
    ) -> None:
        """`shared` is for a model that has others beside it."""
        self._layout, self._model = layout, settings.alias
        self._budgets = budgets = shared or Budgets(
            settings.cache_dir, settings.cache_disk_mib, settings.cache_ram_mib or 0
        )
        self._owns_budgets = shared is None
        budgets.join(self._model, ram_offer_bytes)
        self._enabled = settings.prompt_cache != 0
        self._lock = threading.Condition(threading.Lock())
        folder = _open_folder(layout, fingerprint, settings, budgets)
        self._blobs = Blobs(layout, folder, budgets, self._model)
        self._index = self._blobs.index
        self._writer = Writer(self._blobs, self._lock, self._publish)
        self._reader = ThreadPoolExecutor(1, "strata-fetch")
        self._cache_dir = settings.cache_dir if settings.cache_disk_mib else None
        self._stretch_tokens = max(STRETCH_TOKENS, settings.checkpoint_every or 0)
        self._ram_limit = RamLimit(self._blobs, self._writer, settings)
        self.piece_bytes = self._ram_limit.piece_bytes
        with self._lock:
            self._ram_limit.cap_checkpoints()
            self._publish()

    def match(self, scope: bytes, tokens: Tokens) -> Match:
        with self._lock:
            held_tokens, position, item = self._index.find(scope, packed(tokens))
            has_logits = item is not None and self._blobs.entries[item].has_logits
            return Match(held_tokens, position, has_logits)

    def restore(self, scope: bytes, tokens: Tokens, start: int = 0) -> Restore | None:
        """The state of all of `tokens`, with segments from `start` on. None if it is not held."""
        tokens = packed(tokens)
        with self._lock:
            _, position, checkpoint = self._index.find(scope, tokens)
            if position != len(tokens):
                return None
            spans = self._index.spans(scope, tokens, start)
            items: dict[int, range | None] = {item: range(*ends) for item, *ends in spans}
            if checkpoint is not None:
                items[checkpoint] = None
            if items:
                self._index.touch(next(reversed(items)))
                self._blobs.note_use(items)
            return Restore(items, self._blobs, self._ram_limit, self._lock, self._reader)

    def add_segment(self, scope: bytes, tokens: Tokens, start: int, blob: Blob) -> None:
        """Keep the KV of `tokens[start:]`, unless it leaves a gap or is held already."""
        if not self._enabled:
            return
        with self._lock:
            tokens = packed(tokens)
            self._blobs.note_use(span[0] for span in self._index.spans(scope, tokens[:start], 0))
            item = self._index.add_segment(scope, tokens, start)
            if item is not None:
                body = Body(np.ascontiguousarray(blob))
                self._admit(item, scope, body, is_restorable=self._layout is Layout.SEGMENTS)

    def add_checkpoint(
        self,
        scope: bytes,
        tokens: Tokens,
        blob: Blob,
        kind: CheckpointKind,
        logits: Logits | None = None,
    ) -> None:
        """Keep a checkpoint at the end of `tokens`, if the segments below it are held."""
        if not self._enabled:
            return
        tokens = packed(tokens)
        # The row may be a view of llama.cpp's own buffer.
        row = None if logits is None else np.array(logits, dtype=np.float32)
        body = Body(np.ascontiguousarray(blob), row)
        with self._lock:
            kinds = kind.value
            if (old := self._checkpoint_at(scope, tokens)) is not None:
                self._index.mark(old, kinds)
                if logits is None or self._blobs.entries[old].has_logits:
                    return
                # Take the one with logits instead.
                if place := self._index.placement(old):
                    _, kinds, *_ = place
                self._writer.wait_for(old)
                self._blobs.drop(old)
            item = self._index.add_checkpoint(scope, tokens, kinds)
            if item is not None:
                self._admit(item, scope, body, is_restorable=True)

    def mark(self, scope: bytes, tokens: Tokens, kind: CheckpointKind) -> bool:
        """Whether a checkpoint is at the end of `tokens`. It then also counts as `kind`."""
        with self._lock:
            item = self._checkpoint_at(scope, packed(tokens))
            if item is not None:
                self._index.mark(item, kind.value)
            return item is not None

    def discard(self, scope: bytes, tokens: Tokens, position: int, *, is_segment: bool) -> None:
        """Drop the checkpoint at `position`, or the segment that ends there, and what needs it."""
        tokens = packed(tokens[:position])
        with self._lock:
            item = None if is_segment else self._checkpoint_at(scope, tokens)
            if item is None and (spans := self._index.spans(scope, tokens, position - 1)):
                item, *_ = spans[-1]
            if item is not None:
                self._blobs.drop(item)
                self._publish()

    def forget(self, scope: bytes, tokens: Tokens, shorten: Callable[[Blob], Blob]) -> None:
        """Drop every path that begins with `tokens`. `purge` must follow.

        `shorten` takes their last token, and all after it, off a segment that begins earlier.
        """
        with self._lock:
            self._writer.plan([])
            self._writer.wait()
            if (item := self._blobs.cut(scope, packed(tokens))) is not None:
                self._shorten(item, shorten)
            self._publish()

    def unwanted(self, scope: bytes, is_kept: Callable[[Tokens], bool]) -> list[int]:
        """The scope's items, apart from those paths. `is_kept` may be slow, and holds up nobody."""
        with self._lock:
            items = [item for item, entry in self._blobs.entries.items() if entry.scope == scope]
        found = []
        for item in items:
            with self._lock:
                tokens = self._index.tokens(item)
            if tokens is not None and not is_kept(tokens):
                found.append(item)
        return found

    def drop(self, items: list[int]) -> None:
        """With all that rests on them."""
        with self._lock:
            self._writer.plan([])
            self._writer.wait()
            for item in items:
                if item in self._blobs.entries:
                    self._blobs.drop(item)
            self._publish()

    def purge(self, scope: bytes, is_kept: Callable[[Tokens], bool]) -> None:
        """Delete any model's unwanted files that are not in use here. Raises OSError."""
        if self._cache_dir is None:
            return
        self.wait_written()
        files = list(list_files(*list_folders(self._cache_dir)))
        # A loaded model has dropped what must go, so the file that it is writing may stay.
        in_use = self._budgets.folders_in_use()
        files = [f for f in files if f.path.suffix != PARTIAL_SUFFIX or f.path.parent not in in_use]
        with self._lock:
            entries, writing = self._blobs.entries.items(), self._writer.writing
            used = {each.name.hex() for item, each in entries if each.has_file or item == writing}
        delete_scope((file for file in files if file.path.stem not in used), scope, is_kept)
        self._budgets.recount()
        with self._lock:
            self._blobs.limits(anew=True)
            self._publish()

    def give_way(self) -> None:
        """Make the room that another model needs."""
        with self._lock:
            self._writer.wait()
            self._blobs.limits(anew=True)
            self._blobs.make_disk_room()
            self._ram_limit.make_room()
            self._publish()
        machine.return_freed_memory()

    def pin(self, scope: bytes, tokens: Tokens) -> ExitStack[None]:
        """Until it is closed, the state that restores `tokens` is the last to be evicted."""
        pin: ExitStack[None] = ExitStack()
        with self._lock:
            pin.callback(self._unpin, self._index.pin(scope, packed(tokens)))
        return pin

    def idle(self) -> None:
        """Start to write what should outlive a restart."""
        with self._lock:
            self._writer.plan(self._index.unsaved(), sweep=True)

    def busy(self) -> None:
        """Stop writing after the file in hand."""
        with self._lock:
            self._writer.plan([])

    def wait_written(self) -> None:
        """Until the writes that have been started are done."""
        with self._lock:
            self._writer.wait()

    def close(self) -> None:
        self.idle()
        self._writer.close()
        self._reader.shutdown(cancel_futures=True)
        self._budgets.leave(self._model)
        if self._owns_budgets:
            self._budgets.close()

    def stats(self) -> StoreStats:
        """From any thread, without waiting for the disk."""
        if self._lock.acquire(blocking=False):
            try:
                self._publish()
            finally:
                self._lock.release()
        return self._stats

    def _unpin(self, pin: int) -> None:
        with self._lock:
            self._index.unpin(pin)

    def _checkpoint_at(self, scope: bytes, tokens: Tokens) -> int | None:
        _, position, checkpoint = self._index.find(scope, tokens)
        return checkpoint if position == len(tokens) else None

    def _admit(self, item: int, scope: bytes, body: Body, *, is_restorable: bool) -> None:
        self._blobs.hold(item, scope, body)
        self._ram_limit.admit(item, body.size_bytes)
        if self._blobs.folder is not None:
            due = [] if self._writer.failing else self._ram_limit.next_to_go()
            if is_restorable and self._index.unsaved_tokens(item) >= self._stretch_tokens:
                due += self._index.unsaved_for(item)
            if due:
                self._writer.plan(due)
        self._publish()

    def _shorten(self, item: int, shorten: Callable[[Blob], Blob]) -> None:
        """It keeps its name, by which the files that rest on it know it."""
        entry, folder = self._blobs.entries[item], self._blobs.folder
        had_file = entry.has_file
        try:
            old = folder.read(entry.name) if folder and entry.body is None else entry.body
            assert old is not None
            body = Body(shorten(old.blob))
        except (OSError, MemoryError, EngineError) as error:
            log.warning("dropped a segment that could not be shortened: %r", error)
            self._blobs.drop(item)
            return
        self._blobs.keep_in_ram(item, body)
        self._blobs.release_disk(item)
        self._ram_limit.admit(item, body.size_bytes)
        if had_file:
            self._writer.plan(self._index.unsaved_for(item))

    def _publish(self) -> None:
        if self._blobs.incoming is not None:
            # The writer has finished a file in the middle of an eviction.
            return
        checkpoints = self._index.total(Budget.CHECKPOINTS)
        self._blobs.limits()
        usage, has_disk = self._blobs.usage, self._blobs.folder is not None
        self._stats = StoreStats(
            ram_bytes=usage.ram_bytes,
            ram_budget_bytes=usage.ram_budget_bytes,
            disk_bytes=usage.disk_bytes * has_disk,
            disk_budget_bytes=usage.disk_budget_bytes * has_disk,
            written_bytes=self._writer.written_bytes,
            segments=len(self._blobs.entries) - checkpoints,
            checkpoints=checkpoints,
            evictions=self._blobs.evictions,
        )


def _open_folder(
    layout: Layout, fingerprint: bytes, settings: Settings, budgets: Budgets
) -> StateFolder | None:
    if settings.cache_disk_mib == 0 or settings.prompt_cache == 0:
        return None
    try:
        return StateFolder(layout, fingerprint, settings, budgets)
    except OSError as error:
        reason = "another process is using it" if isinstance(error, BlockingIOError) else error
        log.warning("state stays in RAM, and not in %s: %s", settings.cache_dir, reason)
        return None
