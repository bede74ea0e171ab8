"""One request's way to its model's worker, and the answer's way back."""

import asyncio
from contextlib import aclosing, suppress
from urllib.parse import quote

import h11
import msgspec
from litestar.types import Message, Send

from strata.api.failures import Failure, failure_of
from strata.api.respond import OPENED_HEADER, STREAM_HEADERS, Http, Opened, Translate
from strata.api.writer import Writer
from strata.errors import OverloadedError, StrataError
from strata.request import new_turn_id
from strata.router.pool import Model, Pool, Run
from strata.router.worker import NotListeningError, WorkerGoneError

_OF_ONE_HOP = {
    *(b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"expect", b"te", b"date"),
    # The router has checked the first two, and unpacked the body.
    *(b"host", b"origin", b"content-encoding", b"content-length", OPENED_HEADER.encode()),
}
_EVENT_STREAM = "text/event-stream"


class Exchange:
    """A stream that waits for a load is opened here, since clients give up on a silent one.

    Its heartbeats come from the protocol's own writer. The worker is told how far that got, and its
    writer goes on from there. `translate` is None for a request that has no such stream.
    """

    def __init__(self, http: Http, translate: Translate | None) -> None:
        self._http, self._translate = http, translate
        # Unbounded, so that a client which has stopped reading does not keep its model loaded.
        self._outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self._opened: Opened | None = None
        self._writer: Writer | None = None
        self._has_started = False

    async def run(self, pool: Pool, model: Model, may_load: bool, send: Send) -> None:
        async def deliver() -> None:
            while message := await self._outbox.get():
                await send(message)

        delivering = asyncio.create_task(deliver())
        try:
            await self._answer(pool, model, may_load)
            self._outbox.put_nowait(None)
            await delivering
            await send({"type": "http.response.body", "body": b"", "more_body": False})
        finally:
            delivering.cancel()

    async def _answer(self, pool: Pool, model: Model, may_load: bool) -> None:
        try:
            try:
                await self._through(pool, model, may_load)
            except NotListeningError:
                await self._through(pool, model, may_load)
        except (StrataError, WorkerGoneError) as error:
            if isinstance(error, WorkerGoneError):
                error = OverloadedError(f"the process of the model {model.id!r} has ended")
            if not self._has_started:
                raise error from None
            await self._fail(model, failure_of(error))

    async def _through(self, pool: Pool, model: Model, may_load: bool) -> None:
        beating = asyncio.create_task(self._beat(model))
        try:
            async with pool.use(model, may_load=may_load) as run:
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
        if self._opened:
            headers.append((OPENED_HEADER.encode(), msgspec.json.encode(self._opened)))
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
                async for frames in parts:
                    self._write(frames)
                return
            content = b"".join([part async for part in parts])
        if self._has_started:
            error = msgspec.json.decode(content)["error"]
            status = 503 if response.status_code == 529 else response.status_code
            failure = Failure(status, error["message"], error.get("param"), error.get("code"))
            await self._fail(run.model, failure)
        else:
            self._start(response.status_code, [*kept, (b"content-length", b"%d" % len(content))])
            self._write(content)

    async def _beat(self, model: Model) -> None:
        # What is wrong with a request is for its worker to say.
        with suppress(StrataError):
            while self._translate:
                await asyncio.sleep(self._http.app.state.service.settings.heartbeat_seconds)
                if self._writer and self._opened:
                    self._writer.heartbeat()
                    self._opened.heartbeats += 1
                else:
                    self._opened, self._writer = await self._open(model)
                    self._writer.begin()
                    headers = {"Content-Type": _EVENT_STREAM, **STREAM_HEADERS}.items()
                    self._start(200, [(k.lower().encode(), v.encode()) for k, v in headers])
                self._write(self._writer.take_frames())

    async def _open(self, model: Model) -> tuple[Opened, Writer]:
        assert self._translate
        request, writer_for = await self._translate(self._http)
        opened = Opened(new_turn_id(), model.id, bool(getattr(request.prompt, "thinking", False)))
        return opened, writer_for(opened)

    async def _fail(self, model: Model, failure: Failure) -> None:
        if not self._translate:
            self._write(b"data: %b\n\n" % msgspec.json.encode(failure.for_openai()))
            return
        writer = self._writer or (await self._open(model))[1]
        writer.fail(failure)
        self._write(writer.take_frames())

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._has_started:
            self._has_started = True
            self._outbox.put_nowait(
                {"type": "http.response.start", "status": status, "headers": headers}
            )

    def _write(self, data: bytes) -> None:
        self._outbox.put_nowait({"type": "http.response.body", "body": data, "more_body": True})
