"""One request on the engine's thread: from its place in the queue to its last event."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from strata.decoding import ReplyDecoder, Sampled
from strata.engine import Reuse
from strata.errors import EngineError, StrataError
from strata.events import Finished, Miss, Report, Timings
from strata.monitor import Monitor
from strata.service.recorder import Prepared, Recorder
from strata.service.stream import EventStream
from strata.tokens import Logits, Step

log = logging.getLogger(__name__)


class Generation:
    """The driver of one request's job. It ends on the recorder's thread."""

    def __init__(
        self,
        prepared: Prepared,
        decoder: ReplyDecoder,
        reply: EventStream,
        monitor: Monitor,
        recorder: Recorder,
    ) -> None:
        self._prepared, self._decoder, self._reply = prepared, decoder, reply
        self._monitor, self._recorder = monitor, recorder
        self.made_calls = False
        self._reply_tokens = self._lost_tokens = 0
        self._drafted_tokens = self._accepted_tokens = 0
        self._report: Report | None = None
        self._queued_at = self._started_at = time.perf_counter() - prepared.request.waited_seconds
        self._first_token_at: float | None = None

    def started(self, reuse: Reuse) -> None:
        self._started_at = time.perf_counter()
        self._report = self._recorder.report(self._prepared, reuse)
        self._monitor.started(self._reply.id, self._report)

    def resumed(self, lost_tokens: int) -> None:
        self._lost_tokens += lost_tokens

    def progressed(self, position: int) -> None:
        self._monitor.progressed(self._reply.id, position)

    def encoding(self, is_waiting: bool) -> None:
        self._monitor.encoding(self._reply.id, is_waiting)

    def advance(self, logits: Logits) -> Step:
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()
        step = self._decoder.advance(logits)
        if step.tokens:
            self._reply_tokens += len(step.tokens)
            self._monitor.decoded(self._reply.id, self._reply_tokens)
        return step

    def forced(self) -> Sequence[int]:
        return self._decoder.forced()

    def drafted(self, tokens: int, accepted: int) -> None:
        self._drafted_tokens += tokens
        self._accepted_tokens += accepted

    def ended(self, error: StrataError | None) -> None:
        if error is not None:
            self._fail(error)
        elif self._report is None or self._first_token_at is None:
            self._monitor.cancelled(self._reply.id)
            self._reply.put(StrataError("cancelled before the first token"))
        else:
            with self._answering():
                sampled, finished = self._finish(self._report, self._first_token_at)
                self._recorder.thread.submit(self._record, sampled, finished)

    @contextmanager
    def _answering(self) -> Iterator[None]:
        """The client must not be left waiting, whatever goes wrong."""
        try:
            yield
        except Exception:
            log.exception("a request failed as it ended")
            self._fail(EngineError("the reply could not be finished"))

    def _fail(self, error: StrataError) -> None:
        self._monitor.failed(self._reply.id, str(error))
        self._reply.put(error)

    def _finish(self, report: Report, first_token_at: float) -> tuple[Sampled, Finished]:
        sampled = self._decoder.finish()
        self.made_calls = bool(sampled.calls)
        timings = Timings(
            queue_seconds=self._started_at - self._queued_at,
            read_seconds=first_token_at - self._started_at,
            reply_seconds=time.perf_counter() - first_token_at,
            first_token_seconds=first_token_at - self._queued_at,
        )
        if lost := self._lost_tokens:
            miss = Miss(
                "parked", lost, "it was set aside for other requests, and its state was lost"
            )
            misses, reread = (*report.misses, miss), report.reread_tokens + lost
            report = replace(report, misses=misses, reread_tokens=reread)
        images = self._prepared.images
        report = replace(
            report,
            repairs=sampled.repairs,
            broken_calls=sampled.broken_calls,
            unenforced=sampled.unenforced,
            omitted=(*self._prepared.request.omitted, *(images.omitted if images else ())),
        )
        return sampled, Finished(
            sampled.reason,
            sampled.stop_string,
            report,
            timings,
            self._prepared.tokens,
            sampled.ids,
            sampled.reasoning_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            fills_context=sampled.reason == "length"
            and len(sampled.ids) >= self._prepared.room_tokens,
        )

    def _record(self, sampled: Sampled, finished: Finished) -> None:
        with self._answering():
            # Before the client hears of the end, so that its next request finds the record.
            if sampled.ids:
                self._recorder.remember(self._prepared, self._reply.id, sampled)
            self._monitor.finished(self._reply.id, finished, [call.name for call in sampled.calls])
            self._reply.put(finished)
