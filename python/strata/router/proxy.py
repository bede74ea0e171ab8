"""One request's way to its model's worker, and the answer's way back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from time import monotonic
from urllib.parse import quote

import h11
import msgspec
from litestar.types import Message, Receive, Scope, Send

from strata.api.failures import ClientLeftError, Failure, failure_of
from strata.api.refusals import noted_failure
from strata.api.respond import ROUTED_HEADER, STREAM_HEADERS, Http, Routed, while_connected
from strata.api.writer import Opening, Writer
from strata.errors import OverloadedError, StrataError
from strata.request import new_turn_id
from strata.router.models import Models
from strata.router.pool import Model, Run
from strata.router.worker import NotListeningError, WorkerGoneError

WriterFor = Callable[[Http], Awaitable[Writer]]

_OF_ONE_HOP = {
    *(b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"expect", b"te", b"date"),
    # The router has checked the first two, and unpacked the body.
    *(b"host", b"origin", b"content-encoding", b"content-length", ROUTED_HEADER.encode()),
}
_EVENT_STREAM = "text/event-stream"


class Exchange:
    """A stream that waits for a load is opened here, since clients give up on a silent one.

    Its heartbeats come from the protocol's own writer. The worker is told how far that got, and its
    writer goes on from there. `writer_for` is None for a request that has no such stream.
    """

    def __init__(
        self, http: Http, model: Model, writer_for: WriterFor | None = None, may_load: bool = True
    ) -> None:
        self._http, self._model = http, model
        self._writer_for, self._may_load = writer_for, may_load
        self._models: Models = http.app.state.models
        http.state.monitor = self._models.monitors.of(model.id)
        # Unbounded, so that a client which has stopped reading does not keep its model loaded.
        self._outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._writer: Writer | None = None
        self._has_started, self._came_at = False, monotonic()
        self._first_sent = self._last_sent = b""

    async def respond(self, _scope: Scope, _receive: Receive, send: Send) -> None:
        with suppress(ClientLeftError):
            await while_connected(self._http, self._run(send))

    async def _run(self, send: Send) -> None:
        async def deliver() -> None:
            while message := await self._outbox.get():
                await send(message)

        delivering = asyncio.create_task(deliver())
        try:
            await self._answer()
            self._outbox.put_nowait(None)
            await delivering
            await send({"type": "http.response.body", "body": b"", "more_body": False})
        finally:
            delivering.cancel()

    async def _answer(self) -> None:
        try:
            try:
                await self._through()
            except NotListeningError:
                await self._through()
        except (StrataError, WorkerGoneError) as error:
            if isinstance(error, WorkerGoneError):
                error = OverloadedError(f"the process of the model {self._model.id!r} has ended")
            if not self._has_started:
                raise error from None
            noted_failure(self._http, error)
            await self._fail(failure_of(error))

    async def _through(self) -> None:
        pool, beating = self._models.pool, asyncio.create_task(self._beat())
        try:
            async with pool.use(self._model, may_load=self._may_load) as run:
                beating.cancel()
                try:
                    await self._relay(run)
                except WorkerGoneError:
                    # So that the client's next try finds a new worker.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(pool.until(lambda: run.is_draining), 1)
                    raise
        finally:
            beating.cancel()

    async def _relay(self, run: Run) -> None:
        assert run.worker
        scope = self._http.scope
        headers = [(name, value) for name, value in scope["headers"] if name not in _OF_ONE_HOP]
        routed = Routed(monotonic() - self._came_at, self._writer.opening if self._writer else None)
        headers.append((ROUTED_HEADER.encode(), msgspec.json.encode(routed)))
        body = self._http.state.get("body", b"")
        headers += [(b"host", b"localhost"), (b"content-length", b"%d" % len(body))]
        request = h11.Request(
            method=self._http.method, target=quote(scope["path"]), headers=headers
        )
        async with aclosing(run.worker.send(request, body)) as events:
            response = await anext(events)
            assert isinstance(response, h11.Response)
            # From here on, the worker has listed it.
            self._http.state.was_queued = True
            kept = [pair for pair in response.headers if pair[0] not in _OF_ONE_HOP]
            parts = (bytes(event.data) async for event in events if isinstance(event, h11.Data))
            if dict(kept).get(b"content-type", b"").startswith(_EVENT_STREAM.encode()):
                self._start(response.status_code, kept)
                rest = b""
                async for part in parts:
                    # Only whole frames, so that an error can follow if the worker dies.
                    frames, end, rest = (rest + part).rpartition(b"\n\n")
                    self._write(frames + end)
                return
            content = b"".join([part async for part in parts])
        if self._has_started:
            error = msgspec.json.decode(content)["error"]
            status = 503 if response.status_code == 529 else response.status_code
            failure = Failure(status, error["message"], error.get("param"), error.get("code"))
            await self._fail(failure)
        else:
            self._start(response.status_code, [*kept, (b"content-length", b"%d" % len(content))])
            self._write(content)

    async def _beat(self) -> None:
        # What is wrong with a request is for its worker to say.
        with suppress(StrataError):
            while self._writer_for:
                await asyncio.sleep(self._models.settings.heartbeat_seconds)
                if self._writer:
                    self._writer.heartbeat()
                    self._writer.opening.heartbeats += 1
                else:
                    self._writer = await self._opened_writer()
                    headers = {"Content-Type": _EVENT_STREAM, **STREAM_HEADERS}.items()
                    self._start(200, [(k.lower().encode(), v.encode()) for k, v in headers])
                self._write(self._writer.take_frames())

    async def _opened_writer(self) -> Writer:
        assert self._writer_for
        writer = await self._writer_for(self._http)
        may_think = bool(getattr(writer.request.prompt, "thinking", False))
        writer.open(Opening(new_turn_id(), self._model.id, may_think))
        return writer

    async def _fail(self, failure: Failure) -> None:
        writer = self._writer or await self._opened_writer()
        if self._first_sent:
            writer.resume(self._first_sent, self._last_sent)
        writer.fail(failure)
        self._write(writer.take_frames())

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._has_started:
            self._has_started = True
            self._outbox.put_nowait(
                {"type": "http.response.start", "status": status, "headers": headers}
            )

    def _write(self, data: bytes) -> None:
        self._first_sent, self._last_sent = self._first_sent or data, data or self._last_sent
        self._outbox.put_nowait({"type": "http.response.body", "body": data, "more_body": True})
