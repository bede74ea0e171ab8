"""Has a job's images encoded while other jobs go on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from strata.engine.vision.cache import Parts
from strata.errors import EngineError
from strata.images.ids import slice_named_by
from strata.llama.batch import Embedded
from strata.tokens import Tokens

if TYPE_CHECKING:
    from strata.engine.job import Job


class ImageEncoding:
    """The encoded slices of the image that one job has come to."""

    def __init__(self, job: "Job") -> None:
        self._job = job
        self._parts: Parts = {}
        self._encoding: Future[Parts] | None = None
        self.is_wanted = True

    @property
    def is_waiting(self) -> bool:
        return self._encoding is not None and not self._encoding.done()

    def part(self, ids: Tokens, arrived: Callable[[], None]) -> Embedded | None:
        """None while it is being encoded. `arrived` is then called, on another thread."""
        if self.is_waiting:
            return None
        name, job, images = slice_named_by(ids), self._job, self._job.images
        if images is None:
            raise EngineError("the prompt has an image that the request lacks")
        if encoding := self._encoding:
            self._encoding = None
            self._job.driver.encoding(False)
            self._parts = encoding.result()
        if name not in self._parts and (part := images.encoded(ids)):
            self._parts = {name: part}
        if name in self._parts:
            return self._parts[name]
        self._job.driver.encoding(True)
        self._encoding = result = Future[Parts]()
        result.add_done_callback(lambda _: arrived())

        def encode() -> None:
            try:
                result.set_result(images.encode(ids, lambda: self.is_wanted and not job.cancelled))
            except Exception as error:
                result.set_exception(error)

        # A thread that ends, since OpenMP slows every batch while a second one keeps its team.
        threading.Thread(target=encode, name="strata-encode", daemon=True).start()
        return None
