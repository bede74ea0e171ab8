"""The thread that writes state files."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence

from strata.store.state.blobs import Blobs

log = logging.getLogger(__name__)


class Writer:
    """Every method but `close` is called with `lock` held, which is let go only to wait or write.

    The queue holds ids, not blobs: an item that is dropped before its turn costs nothing.
    Without a folder the thread ends at once, and nothing waits for it.
    """

    def __init__(
        self, blobs: Blobs, lock: threading.Condition, changed: Callable[[], None]
    ) -> None:
        self.written_bytes = 0
        self.failing = False
        self._blobs = blobs
        self._lock = lock
        self._changed = changed
        self._queue: deque[int] = deque()
        self.writing: int | None = None
        self._sweep_after = False
        self._stopping = blobs.folder is None
        self._thread = threading.Thread(target=self._run, name="strata-store", daemon=True)
        self._thread.start()

    def plan(self, items: Sequence[int], *, sweep: bool = False) -> None:
        """Replace the queue. `sweep` then deletes the files that these supersede."""
        self._queue = deque(items)
        self._sweep_after = sweep
        self._lock.notify_all()

    def wait(self) -> None:
        """Until the queue is done."""
        self._lock.wait_for(lambda: not self._has_work() and self.writing is None)

    def wait_for(self, item: int) -> None:
        """Until the thread does not hold the item's blob."""
        self._lock.wait_for(lambda: self.writing != item)

    def close(self) -> None:
        with self._lock:
            self.wait()
            self._stop()
        self._thread.join()

    def _stop(self) -> None:
        self._stopping = True
        self._lock.notify_all()

    def _has_work(self) -> bool:
        return not self._stopping and (bool(self._queue) or self._sweep_after)

    def _run(self) -> None:
        with self._lock:
            try:
                while not self._stopping:
                    if self._has_work():
                        self._step()
                    else:
                        self._lock.wait()
            finally:
                # Even after a fault here, nobody may wait for this thread.
                self.writing = None
                self._stop()

    def _step(self) -> None:
        if self._queue:
            self._write(self._queue.popleft())
        else:
            # Only now, so that a kill never finds the old tip deleted and the new one unwritten.
            self._sweep_after = False
            for item in self._blobs.index.superseded():
                self._blobs.release_disk(item)
        self._changed()
        self._lock.notify_all()

    def _write(self, item: int) -> None:
        header = self._blobs.reserve_file(item)
        entry, folder = self._blobs.entries.get(item), self._blobs.folder
        if folder is None or header is None or entry is None or entry.body is None:
            return
        failure = None
        self.writing = item
        self._lock.release()
        try:
            folder.write(header, entry.body, entry.used_at)
        except (OSError, MemoryError) as error:
            failure = str(error) or "out of memory"
        finally:
            self._lock.acquire()
            self.writing = None
        if failure is not None:
            if not self.failing:
                log.warning("cannot write cached state to %s: %s", folder.path, failure)
            self.failing = True
            self._blobs.index.set_disk_bytes(item, None)
            self.plan([])
            return
        self.failing = False
        self.written_bytes += header.file_bytes
        entry.has_file = True
        if item not in self._blobs.entries:
            folder.delete(header.name)
