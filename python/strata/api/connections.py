"""Bounds on connections, which uvicorn leaves to a proxy: their number, and a client's slowness.

Only a connection that waits for its client is ever dropped, never one that waits for the model.
"""

import os
import re
import sys
from asyncio import Transport
from http import HTTPStatus
from time import monotonic
from typing import Any

import h11
import msgspec
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from strata.api.failures import Failure
from strata.api.limits import MAX_BODY_WITH_IMAGES_BYTES, MAX_HEADER_BYTES
from strata.monitor import Monitor
from strata.system.signals import IS_POSIX

# How far a request may fall behind the slowest rate at which it is still arriving.
STALL_SECONDS = 30.0
SLOWEST_BYTES_PER_SECOND = 1000
# Of all the bodies that are still arriving.
MAX_UPLOAD_BYTES = 2 * MAX_BODY_WITH_IMAGES_BYTES
MAX_CONNECTIONS = 2048
_END_OF_HEADERS = re.compile(rb"\n\r?\n")


def connection_limit() -> int:
    """Half of the descriptors stay free for state files, the database and the model."""
    open_files = os.sysconf("SC_OPEN_MAX") if IS_POSIX else -1
    return min(open_files // 2, MAX_CONNECTIONS) if open_files > 0 else MAX_CONNECTIONS


class Connection(H11Protocol):
    """On h11, since httptools drops the body of a request that offers an upgrade to HTTP/2."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._monitor: Monitor = self.app_state["monitor"]
        # Each byte that arrives moves this towards the present, so a trickle falls behind too.
        self.heard_at = monotonic()
        self.received_bytes = 0
        self._is_refused = False

    @property
    def is_uploading(self) -> bool:
        return self._has_request and self.cycle.more_body and not self.flow.read_paused

    @property
    def is_between_requests(self) -> bool:
        """Then uvicorn's own timer ends it, or already has."""
        return self.timeout_keep_alive_task is not None or self.transport.is_closing()

    @property
    def awaits_request(self) -> bool:
        return self._is_refused or self.is_uploading or not self._has_request

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > (limit := connection_limit()):
            # This one is among them, and goes if all others are being served.
            every = _all(self.server_state)
            waiting = (c for c in every if c.awaits_request or c.flow.write_paused)
            reason = f"more than the limit of {limit} connections are open"
            min(waiting, key=lambda c: c.heard_at).drop(503, "too_many", reason)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        earned = self.heard_at + len(data) / SLOWEST_BYTES_PER_SECOND
        self.heard_at = monotonic() if self.is_between_requests else min(earned, monotonic())
        self.received_bytes += len(data)
        if self._has_too_long_headers(data):
            reason = f"the headers are larger than the limit of {MAX_HEADER_BYTES // 1024} KiB"
            self._refuse(431, "headers_too_large", reason)
        else:
            super().data_received(data)

    def on_response_complete(self) -> None:
        self.heard_at, self.received_bytes = monotonic(), 0
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this as it handles h11's error, which may quote a key: not for the log."""
        self._refuse(400, "invalid_http", "the request is not valid HTTP", f": {sys.exception()}")

    def drop(self, status: int, cause: str, reason: str) -> None:
        if not self._is_refused:
            self._monitor.dropped(cause, reason)
            if self.is_uploading or self.conn.trailing_data[0]:
                self._answer(status, reason)
        self.connections.discard(self)
        self.transport.abort()

    def _has_too_long_headers(self, data: bytes) -> bool:
        """h11's own bound misses headers that arrive in one piece."""
        if self.conn.their_state is not h11.IDLE:
            return False
        start = self.conn.trailing_data[0] + data
        is_long = len(start) > MAX_HEADER_BYTES
        return is_long and not _END_OF_HEADERS.search(start, 0, MAX_HEADER_BYTES)

    def _refuse(self, status: int, cause: str, reason: str, detail: str = "") -> None:
        self._is_refused = True
        self._monitor.refused(None, "", cause, reason, 0)
        self._monitor.dropped(cause, reason)
        self._answer(status, reason + detail)
        # A close while the client still sends would reset the connection, and lose the answer.
        self.transport.write_eof()

    def _answer(self, status: int, message: str) -> None:
        if self._has_request:
            self.cycle.disconnected, self.cycle.waiting_for_100_continue = True, False
            self.cycle.message_event.set()
        if self.conn.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return
        # The route may be unknown, and both OpenAI's and Anthropic's clients read this shape.
        body = msgspec.json.encode({"type": "error", **Failure(status, message).for_openai()})
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)


def drop_stalled(state: ServerState) -> None:
    waiting = [c for c in _all(state) if c.awaits_request and not c.is_between_requests]
    upload_bytes = sum(c.received_bytes for c in waiting if c.is_uploading)
    for connection in sorted(waiting, key=lambda c: c.heard_at):
        if monotonic() - connection.heard_at > STALL_SECONDS:
            reason = f"no whole request arrived, and it stalled for {STALL_SECONDS:.0f} s"
            status, cause = 408, "stalled"
        elif connection.is_uploading and upload_bytes > MAX_UPLOAD_BYTES:
            reason = "too many large requests are arriving at once"
            status, cause = 503, "too_much"
        else:
            continue
        upload_bytes -= connection.received_bytes * connection.is_uploading
        connection.drop(status, cause, reason)


def _all(state: ServerState) -> list[Connection]:
    return [c for c in state.connections if isinstance(c, Connection)]
