"""Reads state files on a thread of its own, so that the engine goes on with other replies."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor

from strata.store.state.folder import StateFolder
from strata.store.state.types import Body

Fetched = dict[bytes, Body | OSError]


class Fetcher:
    """It holds the files of one restore at a time. Used by one thread."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self._reader = ThreadPoolExecutor(1, "strata-fetch")
        self._fetch: Future[Fetched] | None = None

    def has(self, names: Collection[bytes], arrived: Callable[[], None] | None) -> bool:
        """If not, and there is an `arrived` to tell, they are fetched unless other files are."""
        if self._fetch and not self._fetch.done():
            return False
        if self._fetch and self._fetch.result().keys() >= set(names):
            return True
        if arrived:
            self._fetch = self._reader.submit(self._read, names)
            self._fetch.add_done_callback(lambda _: arrived())
        return False

    def take(self) -> Fetched:
        if self._fetch is None or not self._fetch.done():
            return {}
        fetch, self._fetch = self._fetch, None
        return fetch.result()

    def close(self) -> None:
        self._reader.shutdown()

    def _read(self, names: Collection[bytes]) -> Fetched:
        fetched: Fetched = {}
        for name in names:
            try:
                fetched[name] = self._folder.read(name)
            except (OSError, MemoryError) as error:
                fetched[name] = OSError(str(error) or "out of memory")
        return fetched
