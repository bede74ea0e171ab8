"""The path that every protocol's request takes: streaming, heartbeats, disconnects and errors."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

import litestar
import msgspec
from litestar.background_tasks import BackgroundTask
from litestar.response import Response, Stream
from msgspec.structs import replace

from strata.api.failures import ClientLeftError, failure_of
from strata.api.writer import Opening, Writer
from strata.errors import OverloadedError

if TYPE_CHECKING:
    # The router uses this module too, and must not load llama.cpp.
    from strata.service import EventStream, Service

Http = litestar.Request[Any, Any, Any]

T = TypeVar("T")

# The second keeps nginx from holding heartbeats back.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
ROUTED_HEADER = "x-strata-routed"
_PRODUCT = re.compile(r"[^/\s]{0,40}")


class Routed(msgspec.Struct):
    """What became of a request in the router, while its model was loading."""

    waited_seconds: float = 0.0
    # If the router has begun its stream.
    opening: Opening | None = None


def routed(http: Http) -> Routed:
    # Only the router may choose a turn's id.
    header = http.app.state.service.settings.is_routed and http.headers.get(ROUTED_HEADER)
    # Header values arrive decoded as Latin-1.
    return msgspec.json.decode(header.encode("latin-1"), type=Routed) if header else Routed()


def client_of(http: Http) -> str:
    return "".join(_PRODUCT.findall(http.headers.get("user-agent", ""))[:1])


def sees_images(http: Http) -> bool:
    service: Service = http.app.state.service
    return service.sees_images


async def answer(http: Http, writer: Writer) -> Response[Any]:
    service: Service = http.app.state.service
    before = routed(http)
    request = replace(writer.request, client=client_of(http), waited_seconds=before.waited_seconds)
    turn_id = before.opening.turn_id if before.opening else None
    reply = await admitted(http, lambda: service.start(request, turn_id))
    writer.open(before.opening or Opening(reply.id, reply.model_name, reply.may_think))
    if not writer.streaming:
        return await _unstreamed(http, reply, writer)
    if before.opening:
        # The client has these already.
        writer.take_frames()

    # After a disconnect Litestar abandons the generator without closing it, but it does run this.
    async def cancel() -> None:
        reply.cancel()

    return Stream(
        _frames(reply, writer, service.settings.heartbeat_seconds),
        media_type="text/event-stream",
        headers=STREAM_HEADERS,
        background=BackgroundTask(cancel),
    )


async def admitted(http: Http, admit: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """What fails in here is listed as refused. From then on the request has a row of its own."""
    if http.app.state.model_files.have_changed():
        raise OverloadedError("the model's file has changed, and is being loaded anew")
    result = await while_connected(http, admit())
    http.state.was_queued = True
    return result


async def _advance(reply: "EventStream", writer: Writer, timeout_seconds: float | None) -> None:
    for event in await reply.next_events(timeout_seconds):
        writer.write(event)
    if writer.result is not None:
        await writer.settle()


async def _frames(
    reply: "EventStream", writer: Writer, heartbeat_seconds: float
) -> AsyncIterator[bytes]:
    try:
        yield writer.take_frames()
        # Silence is counted in frames, not in events: hidden thinking sends nothing for minutes.
        due = monotonic() + heartbeat_seconds
        while writer.result is None:
            await _advance(reply, writer, max(due - monotonic(), 0.001))
            frames = writer.take_frames()
            if not frames and monotonic() >= due:
                writer.heartbeat()
                frames = writer.take_frames()
            if frames:
                yield frames
                due = monotonic() + heartbeat_seconds
    except Exception as error:
        writer.fail(failure_of(error))
        yield writer.take_frames()
    finally:
        reply.cancel()


async def _unstreamed(http: Http, reply: "EventStream", writer: Writer) -> Response[Any]:
    async def collect() -> None:
        while writer.result is None:
            await _advance(reply, writer, None)

    try:
        await while_connected(http, collect())
        return Response(writer.result)
    finally:
        reply.cancel()


async def while_connected(http: Http, work: Coroutine[Any, Any, T]) -> T:
    """The work is cancelled if the client leaves."""

    async def listen() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        patience.reschedule(0)

    listening = asyncio.create_task(listen())
    try:
        async with asyncio.timeout(None) as patience:
            return await work
    except TimeoutError:
        if patience.expired():
            raise ClientLeftError from None
        raise
    finally:
        listening.cancel()
