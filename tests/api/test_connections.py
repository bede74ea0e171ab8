"""Clients that are silent, slow, too many or not speaking HTTP."""

import json
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from strata.api import connections
from strata.api.limits import MAX_HEADER_BYTES
from tests.api.test_respond import held_decode
from tests.api.wire import body
from tests.support.process import wait_for

HEAD = b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\n"
UPLOAD = HEAD + b"Content-Length: 1000000\r\n\r\n{"


@pytest.fixture
def connect(server):
    with ExitStack() as opened:

        def connect(sent=b""):
            address = server.http.base_url.host, server.http.base_url.port
            connection = opened.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(sent)
            return connection

        yield connect


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.load(response)


def refusal(connection):
    status, payload = answer(connection)
    return status, payload["error"]["message"]


def whole_request(**fields):
    payload = json.dumps(body("messages", max_tokens=1, **fields)).encode()
    return HEAD + b"Content-Length: %d\r\n\r\n" % len(payload) + payload


@pytest.mark.parametrize("size", [70_000, 3_000_000])
def test_long_headers_are_refused_as_such(server, connect, size):
    status, message = refusal(connect(HEAD + b"Cookie: " + b"x" * size + b"\r\n\r\n"))
    assert (status, message) == (431, "the headers are larger than the limit of 64 KiB")
    assert 'refused_requests_total{cause="headers_too_large"}' in server.http.get("/metrics").text


def test_headers_of_just_the_limit_are_taken_with_their_body(connect):
    request = whole_request()
    room = MAX_HEADER_BYTES - request.index(b"\r\n\r\n") - len(b"\r\n\r\nx: \r\n")
    assert answer(connect(request.replace(HEAD, HEAD + b"x: " + b"y" * room + b"\r\n")))[0] == 200


def test_what_is_not_http_gets_its_cause_and_stays_out_of_the_log(connect, caplog):
    for _ in range(3):
        status, message = refusal(connect(HEAD + b"x-api-key swordfish\r\n\r\n"))
        assert status == 400 and "illegal header line" in message
    assert len(caplog.records) <= 1 and "swordfish" not in caplog.text
    assert refusal(connect(HEAD + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n"))[0] == 400


def test_a_stalled_client_is_dropped_but_not_one_that_waits_for_the_model(
    server, connect, monkeypatch, caplog
):
    with held_decode(monkeypatch) as waiting:
        served = connect(whole_request())
        waiting.wait()
        silent, in_headers, in_body = connect(), connect(HEAD), connect(UPLOAD)
        server.http.get("/health")
        with monkeypatch.context() as patch:
            patch.setattr(connections, "STALL_SECONDS", 0.2)
            assert silent.recv(1) == b""
            assert refusal(in_headers)[0] == refusal(in_body)[0] == 408
    assert answer(served)[0] == 200
    assert len(caplog.records) <= 1


def test_a_trickle_counts_as_a_stall(connect, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    connection = connect(UPLOAD)

    def is_dropped():
        try:
            connection.sendall(b" ")
        except OSError:
            return True

    # It sends a byte every 5 ms, which is a fifth of the slowest rate.
    assert wait_for(is_dropped, "the trickle to be dropped", 60)


def test_unfinished_uploads_are_bounded_in_bytes(server, connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UPLOAD_BYTES", 15_000)
    payload = json.dumps(body("messages", max_tokens=1)).encode().ljust(10_001)
    start = HEAD + b"Content-Length: 10001\r\n\r\n" + payload[:-1]
    older = connect(start)
    server.http.get("/health")
    newer = connect(start)
    assert refusal(older)[0] == 503
    newer.sendall(payload[-1:])
    assert answer(newer)[0] == 200


def test_past_the_limit_the_longest_silent_connection_makes_room(server, connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 8)
    with held_decode(monkeypatch) as waiting:
        served = connect(whole_request())
        waiting.wait()
        silent = [connect() for _ in range(20)]
        assert [connection.recv(1) for connection in silent[:13]] == [b""] * 13
    assert answer(served)[0] == 200
    assert answer(connect(whole_request()))[0] == 200
