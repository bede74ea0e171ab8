"""Making workers. One always waits with its imports done, which takes a second off a swap."""

import asyncio
from contextlib import suppress
from itertools import count
from pathlib import Path

from strata.errors import StartupError
from strata.router.messages import Greeting
from strata.router.shared import Sharing
from strata.router.worker import Worker
from strata.store.folders import FolderLock


class Workers:
    def __init__(
        self, folder: Path, sharing: Sharing, lock: FolderLock | None, verbose: bool
    ) -> None:
        """`folder` is a private one, for sockets."""
        self._paths = (str(folder / str(number)) for number in count())
        self._sharing, self._lock, self._verbose = sharing, lock, verbose
        self._spare: Worker | None = None
        self._living: list[Worker] = []

    def take(self) -> Worker:
        spare, self._spare = self._spare, None
        return spare if spare and not spare.ended.done() else self._new()

    def prepare(self) -> None:
        # The next load says what is wrong.
        with suppress(StartupError):
            self._spare = self._spare or self._new()

    def give_back(self, worker: Worker) -> None:
        """One that has loaded no model."""
        if self._spare:
            self._spare.process.kill()
        self._spare = worker

    def kill(self) -> None:
        for worker in self._living:
            worker.process.kill()

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self._living))

    def _new(self) -> Worker:
        sharing = self._sharing
        greeting = Greeting(self._verbose, sharing.address, sharing.key, next(self._paths))
        try:
            # So that no other server takes the cache folder while a worker may still write to it.
            worker = Worker(greeting, self._lock.descriptors() if self._lock else [])
        except OSError as error:
            raise StartupError(f"cannot start a process: {error.strerror}") from error
        self._living = [one for one in self._living if not one.ended.done()] + [worker]
        return worker
