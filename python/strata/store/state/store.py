"""Segments and checkpoints under budgets of RAM, disk and number.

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
from strata.monitor.stats import StoreStats
from strata.settings import MIB, Settings
from strata.store.state.blobs import Blobs
from strata.store.state.fetcher import Fetcher
from strata.store.state.folder import StateFolder
from strata.store.state.ram_limit import RamLimit
from strata.store.state.types import (
    Blob,
    Body,
    CheckpointKind,
    Layout,
    Match,
    Restore,
    Segment,
)
from strata.store.state.writer import Writer
from strata.tokens import Logits, Tokens, packed

log = logging.getLogger(__name__)


class Pin:
    """While it is held, the state that restores its tokens is the last to be evicted."""

    def __init__(self, release: Callable[[], None]) -> None:
        self.release = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class StateStore:
    """Used by one thread, except for `stats`. Blobs are kept as they are, not copied."""

    def __init__(self, layout: Layout, fingerprint: bytes, settings: Settings) -> None:
        self._layout = layout
        self._enabled = settings.prompt_cache != 0
        self._lock = threading.Condition(threading.Lock())
        folder = _open_folder(layout, fingerprint, settings)
        self._blobs = Blobs(layout, folder, settings.cache_disk_mib * MIB if folder else 0)
        self._index = self._blobs.index
        self._writer = Writer(self._blobs, folder, self._lock, self._publish) if folder else None
        self._fetcher = Fetcher(folder) if folder else None
        self._ram_limit = RamLimit(self._blobs, self._writer, settings)
        with self._lock:
            self._ram_limit.cap_checkpoints()
            self._publish()

    def match(self, scope: bytes, tokens: Tokens) -> Match:
        with self._lock:
            found = self._index.find(scope, packed(tokens))
            item = found.checkpoint
            has_logits = item is not None and self._blobs.entries[item].has_logits
            return Match(found.held_tokens, found.position, has_logits)

    def fetch(
        self,
        scope: bytes,
        tokens: Tokens,
        position: int,
        start: int,
        arrived: Callable[[], None] | None,
    ) -> bool:
        """Whether `load` would read no file. If not, `arrived` says when to ask again."""
        tokens = packed(tokens[:position])
        with self._lock:
            items = [span.segment for span in self._index.spans(scope, tokens, start)]
            checkpoint = self._checkpoint_at(scope, tokens)
            entries = (self._blobs.entries[i] for i in (*items, checkpoint) if i is not None)
            names = [entry.name for entry in entries if entry.body is None]
        return not names or self._fetcher is None or self._fetcher.has(names, arrived)

    def load(self, scope: bytes, tokens: Tokens, position: int, start: int = 0) -> Restore | None:
        """The state of `tokens[:position]`, with segments from `start` on.

        None if some of it is lost or damaged. That part is dropped, so match again.
        """
        tokens = packed(tokens[:position])
        with self._lock:
            found = self._index.find(scope, tokens)
            if found.position != position:
                return None
            restore = self._read(scope, tokens, start, found.checkpoint)
            self._publish()
            return restore

    def add_segment(self, scope: bytes, tokens: Tokens, start: int, blob: Blob) -> None:
        """Keep the KV of `tokens[start:]`, unless it leaves a gap or is held already."""
        if not self._enabled:
            return
        with self._lock:
            item = self._index.add_segment(scope, packed(tokens), start)
            if item is not None:
                self._admit(item, scope, Body(np.ascontiguousarray(blob)))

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
                place = self._index.placement(old)
                kinds = place.kinds if place else kinds
                self._ram_limit.wait_for(old)
                self._blobs.drop(old)
            item = self._index.add_checkpoint(scope, tokens, kinds)
            if item is not None:
                self._admit(item, scope, body)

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
                item = spans[-1].segment
            if item is not None:
                self._blobs.drop(item)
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
        if self._fetcher is not None:
            # For a request that was cancelled meanwhile.
            self._fetcher.take()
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
        if self._writer is None or self._blobs.folder is None:
            return
        self.idle()
        with self._lock:
            self._writer.wait()
            self._writer.stop()
        self._writer.join()
        if self._fetcher is not None:
            self._fetcher.close()
        self._blobs.folder.close()

    def stats(self) -> StoreStats:
        """From any thread, without waiting for the disk."""
        return self._stats

    def _checkpoint_at(self, scope: bytes, tokens: Tokens) -> int | None:
        found = self._index.find(scope, tokens)
        return found.checkpoint if found.position == len(tokens) else None

    def _read(
        self, scope: bytes, tokens: Tokens, start: int, checkpoint: int | None
    ) -> Restore | None:
        spans = self._index.spans(scope, tokens, start)
        items = [span.segment for span in spans] + ([] if checkpoint is None else [checkpoint])
        is_on_disk = any(self._blobs.entries[item].body is None for item in items)
        fetched = self._fetcher.take() if self._fetcher and is_on_disk else {}
        bodies = {}
        for item in items:
            if (body := self._blobs.read(item, fetched)) is None:
                return None
            bodies[item] = body
        if items:
            self._index.touch(items[-1])
        self._ram_limit.promote(bodies)
        segments = [Segment(span.start, span.end, bodies[span.segment].blob) for span in spans]
        if checkpoint is None:
            return Restore(segments, None, None)
        return Restore(segments, bodies[checkpoint].blob, bodies[checkpoint].logits)

    def _admit(self, item: int, scope: bytes, body: Body) -> None:
        self._blobs.hold(item, scope, body)
        self._ram_limit.admit(item, body.size_bytes)
        self._publish()

    def _publish(self) -> None:
        if self._blobs.incoming is not None:
            # The writer has finished a file in the middle of an eviction.
            return
        checkpoints = self._index.total(Budget.CHECKPOINTS)
        self._stats = StoreStats(
            ram_bytes=self._index.total(Budget.RAM_BYTES),
            ram_budget_bytes=self._ram_limit.ram_bytes,
            disk_bytes=self._blobs.disk_bytes,
            disk_budget_bytes=self._blobs.disk_budget_bytes,
            written_bytes=0 if self._writer is None else self._writer.written_bytes,
            segments=len(self._blobs.entries) - checkpoints,
            checkpoints=checkpoints,
            evictions=self._blobs.evictions,
        )


def _open_folder(layout: Layout, fingerprint: bytes, settings: Settings) -> StateFolder | None:
    if settings.cache_disk_mib == 0 or settings.prompt_cache == 0:
        return None
    try:
        return StateFolder(settings.cache_dir, layout, fingerprint, settings.model.name)
    except OSError as error:
        reason = "another process is using it" if isinstance(error, BlockingIOError) else error
        log.warning("state stays in RAM, and not in %s: %s", settings.cache_dir, reason)
        return None
