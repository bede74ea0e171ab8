"""Layers and checkpoints under budgets of RAM, disk and number.

Invariants:
- When a method returns, the state in RAM is within its budget. A blob that waits to be written
  counts until its file is complete, so it can be restored at every moment.
- No byte of a file is returned before its checksum and fingerprint are verified.
- Files are written only when idle, when RAM is short, and on closing.
"""

import logging
import threading
from collections.abc import Callable
from typing import Self

import numpy as np

from strata._core import Budget
from strata.settings import MIB, Settings
from strata.store.holdings import Holdings
from strata.store.state_folder import StateFolder
from strata.store.values import (
    Blob,
    Body,
    CheckpointKind,
    Layer,
    Layout,
    Match,
    Restore,
    StoreStats,
    packed,
)
from strata.store.writer import Writer
from strata.vocabulary import Logits, Tokens

log = logging.getLogger(__name__)

# Once less than this part of RAM is free, as much of what would go next is written ahead, so
# that an eviction seldom has to wait for the disk.
_RESERVE = 1 / 8


class Pin:
    """While it is held, the state that restores its tokens is the last to be evicted."""

    def __init__(self, release: Callable[[], None]) -> None:
        self.release = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class StateStore:
    """Used by one thread, except for `stats`. It keeps the blobs that it is given, uncopied."""

    def __init__(self, layout: Layout, fingerprint: bytes, settings: Settings) -> None:
        self._layout = layout
        self._ram_budget_bytes = settings.cache_ram_mib * MIB
        self._most_checkpoints = settings.prompt_cache
        self._lock = threading.Condition(threading.Lock())
        folder = _open_folder(layout, fingerprint, settings)
        self._held = Holdings(layout, folder, settings.cache_disk_mib * MIB if folder else 0)
        self._index = self._held.index
        self._writer = Writer(self._held, folder, self._lock, self._publish) if folder else None
        self._admitting = False
        with self._lock:
            self._cap_checkpoints(None)
            self._publish()

    def match(self, scope: bytes, tokens: Tokens) -> Match:
        with self._lock:
            found = self._index.find(scope, packed(tokens))
            item = found.checkpoint
            has_logits = item is not None and self._held.entries[item].has_logits
            return Match(found.held_tokens, found.position, has_logits)

    def load(self, scope: bytes, tokens: Tokens, position: int, start: int = 0) -> Restore | None:
        """The state of `tokens[:position]`, with layers from `start` on.

        None if some of it is lost or damaged. That part is dropped, so match again.
        """
        tokens = packed(tokens[:position])
        with self._lock:
            found = self._index.find(scope, tokens)
            if found.position != position:
                return None
            restore = self._read(scope, tokens, start, found.checkpoint)
            if restore is None:
                self._publish()
            elif (last := self._last_item(scope, tokens)) is not None:
                self._index.touch(last)
            return restore

    def add_layer(self, scope: bytes, tokens: Tokens, start: int, blob: Blob) -> None:
        """Keep the KV of `tokens[start:]`, unless it leaves a gap or is held already."""
        if self._most_checkpoints == 0:
            return
        with self._lock:
            item = self._index.add_layer(scope, packed(tokens), start)
            if item is not None:
                self._held.hold(item, scope, Body(blob), is_checkpoint=False)
                self._admit(item, blob.nbytes)

    def add_checkpoint(
        self,
        scope: bytes,
        tokens: Tokens,
        blob: Blob,
        kind: CheckpointKind,
        logits: Logits | None = None,
    ) -> None:
        """Keep a checkpoint at the end of `tokens`, if the layers below it are held."""
        if self._most_checkpoints == 0:
            return
        tokens = packed(tokens)
        # The row may be a view of llama.cpp's own buffer.
        body = Body(blob, None if logits is None else np.array(logits, dtype=np.float32))
        with self._lock:
            kinds = kind.value
            if (old := self._checkpoint_at(scope, tokens)) is not None:
                self._index.mark(old, kinds)
                if logits is None or self._held.entries[old].has_logits:
                    return
                # Take the one with logits instead.
                place = self._index.placement(old)
                kinds = place.kinds if place else kinds
                self._wait_for(old)
                self._held.drop(old)
            item = self._index.add_checkpoint(scope, tokens, kinds)
            if item is not None:
                self._held.hold(item, scope, body, is_checkpoint=True)
                self._admit(item, body.size_bytes)

    def mark(self, scope: bytes, tokens: Tokens, kind: CheckpointKind) -> bool:
        """Whether a checkpoint is at the end of `tokens`. It then also counts as `kind`."""
        with self._lock:
            item = self._checkpoint_at(scope, packed(tokens))
            if item is not None:
                self._index.mark(item, kind.value)
            return item is not None

    def discard(self, scope: bytes, tokens: Tokens, position: int) -> None:
        """Drop what `load` gave. Any part may be at fault, so the whole path goes."""
        tokens = packed(tokens[:position])
        with self._lock:
            spans = self._index.spans(scope, tokens, 0)
            item = spans[0].layer if spans else self._checkpoint_at(scope, tokens)
            if item is not None:
                self._held.drop(item)
                self._publish()

    def pin(self, scope: bytes, tokens: Tokens) -> Pin:
        with self._lock:
            pin = self._index.pin(scope, packed(tokens))

        def release() -> None:
            with self._lock:
                self._index.unpin(pin)

        return Pin(release)

    def idle(self) -> None:
        """Start to write what should outlive a restart."""
        if self._writer is not None:
            with self._lock:
                self._writer.plan(self._index.unsaved(), sweep=True)

    def busy(self) -> None:
        """Stop writing after the file in hand."""
        if self._writer is not None:
            with self._lock:
                self._writer.plan([])

    def wait_written(self) -> None:
        """Until the writes that have been started are done."""
        if self._writer is not None:
            with self._lock:
                self._writer.wait()

    def close(self) -> None:
        if self._writer is None or self._held.folder is None:
            return
        self.idle()
        with self._lock:
            self._writer.wait()
            self._writer.stop()
        self._writer.join()
        self._held.folder.close()

    def stats(self) -> StoreStats:
        """From any thread, without waiting for the disk."""
        return self._stats

    def _checkpoint_at(self, scope: bytes, tokens: Tokens) -> int | None:
        found = self._index.find(scope, tokens)
        return found.checkpoint if found.position == len(tokens) else None

    def _last_item(self, scope: bytes, tokens: Tokens) -> int | None:
        if self._layout is not Layout.LAYERS:
            return self._checkpoint_at(scope, tokens)
        spans = self._index.spans(scope, tokens, max(len(tokens) - 1, 0))
        return spans[0].layer if spans else None

    def _read(
        self, scope: bytes, tokens: Tokens, start: int, checkpoint: int | None
    ) -> Restore | None:
        layers = []
        for span in self._index.spans(scope, tokens, start):
            if (body := self._held.read(span.layer)) is None:
                return None
            layers.append(Layer(span.start, span.end, body.blob))
        if checkpoint is None:
            return Restore(layers, None, None)
        body = self._held.read(checkpoint)
        return None if body is None else Restore(layers, body.blob, body.logits)

    def _admit(self, incoming: int, size_bytes: int) -> None:
        """Get back within the budgets after an addition."""
        self._admitting = True
        if size_bytes > self._ram_budget_bytes:
            # It can never stay, so it must not push out everything else first.
            self._demote(incoming, wanted=True)
        self._cap_checkpoints(incoming)
        while self._index.total(Budget.RAM_BYTES) > self._ram_budget_bytes:
            victim = self._index.victim(Budget.RAM_BYTES, incoming)
            if victim is None:
                break
            # A new layer has nothing on it yet, but its checkpoint is about to follow.
            self._demote(victim, wanted=victim == incoming or self._index.is_durable(victim))
        self._write_ahead()
        self._admitting = False
        self._publish()

    def _cap_checkpoints(self, incoming: int | None) -> None:
        most = self._most_checkpoints
        while most is not None and self._index.total(Budget.CHECKPOINTS) > most:
            victim = self._index.victim(Budget.CHECKPOINTS, incoming)
            if victim is None:
                break
            self._wait_for(victim)
            self._held.evict(victim)

    def _demote(self, item: int, *, wanted: bool) -> None:
        """Take an item out of RAM, giving it a file first if it is `wanted`."""
        if self._writer is not None and wanted and not self._held.entries[item].has_file:
            self._writer.plan(self._index.unsaved_for(item))
            self._writer.wait()
        self._wait_for(item)
        if item in self._held.entries:
            self._held.release_ram(item)

    def _write_ahead(self) -> None:
        reserve_bytes = int(self._ram_budget_bytes * _RESERVE)
        is_short = self._index.total(Budget.RAM_BYTES) > self._ram_budget_bytes - reserve_bytes
        if is_short and self._writer is not None and not self._writer.failing:
            self._writer.plan(self._index.unsaved_and_next_to_go(reserve_bytes))

    def _wait_for(self, item: int) -> None:
        if self._writer is not None:
            self._writer.wait_for(item)

    def _publish(self) -> None:
        if self._admitting:
            return
        checkpoints = self._index.total(Budget.CHECKPOINTS)
        self._stats = StoreStats(
            ram_bytes=self._index.total(Budget.RAM_BYTES),
            ram_budget_bytes=self._ram_budget_bytes,
            disk_bytes=self._held.disk_bytes,
            disk_budget_bytes=self._held.disk_budget_bytes,
            written_bytes=0 if self._writer is None else self._writer.written_bytes,
            layers=len(self._held.entries) - checkpoints,
            checkpoints=checkpoints,
            evictions=self._held.evictions,
        )


def _open_folder(layout: Layout, fingerprint: bytes, settings: Settings) -> StateFolder | None:
    if settings.cache_disk_mib == 0 or settings.prompt_cache == 0:
        return None
    try:
        return StateFolder(settings.cache_dir, layout, fingerprint)
    except OSError as error:
        reason = "another process is using it" if isinstance(error, BlockingIOError) else error
        log.warning("state stays in RAM, and not in %s: %s", settings.cache_dir, reason)
        return None
