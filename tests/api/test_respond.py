"""Heartbeats, disconnects and errors: the path that all protocols share."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import llama_cpp
import pytest

from strata.errors import OverloadedError
from tests.api.wire import PATHS, body, events_in, post, stream, thought

each_protocol = pytest.mark.parametrize("protocol", PATHS)
LONG_TEXT = "word " * 2000
HEARTBEATS = {
    "chat": lambda event: event["choices"][0]["delta"] == {},
    "messages": lambda event: event.get("delta") == {"type": "thinking_delta", "thinking": ""},
    "responses": lambda event: event["type"] == "response.in_progress",
}


@contextmanager
def held_decode(monkeypatch):
    """llama.cpp waits at its next batch until the block ends. Yields an event: it is waiting."""
    waiting, released, decode = threading.Event(), threading.Event(), llama_cpp.llama_process

    def held(*arguments):
        waiting.set()
        released.wait()
        return decode(*arguments)

    monkeypatch.setattr(llama_cpp, "llama_process", held)
    try:
        yield waiting
    finally:
        released.set()


def take(events, count, wanted):
    found = filter(wanted, events)
    return [next(found) for _ in range(count)]


@each_protocol
def test_heartbeats_flow_while_reading_and_while_queued(server, protocol, monkeypatch):
    def opened():
        return server.http.stream("POST", PATHS[protocol], json=body(protocol, stream=True))

    with held_decode(monkeypatch) as waiting, opened() as reading:
        waiting.wait()
        with opened() as queued:
            for response in (reading, queued):
                assert response.headers["content-type"].startswith("text/event-stream")
                assert take(events_in(response.iter_lines()), 3, HEARTBEATS[protocol])


@pytest.mark.parametrize(
    "off", [{"thinking": {"type": "disabled"}}, {"output_config": {"effort": "none"}}]
)
def test_the_answer_goes_on_in_the_heartbeats_block_when_thinking_is_off(server, off, monkeypatch):
    server.say("Hi")
    request = body("messages", stream=True, **off)
    with ExitStack() as opened:
        with held_decode(monkeypatch):
            response = opened.enter_context(
                server.http.stream("POST", PATHS["messages"], json=request)
            )
            arriving, events = events_in(response.iter_lines()), []
            while not any(event["type"] == "content_block_delta" for event in events):
                events.append(next(arriving))
        events += arriving
    starts = [event["content_block"] for event in events if "content_block" in event]
    texts = [event["delta"]["text"] for event in events if event["type"] == "content_block_delta"]
    assert starts == [{"type": "text", "text": ""}]
    assert (texts[0], "".join(texts)) == ("", "Hi")


def test_hidden_thinking_is_not_silence(server):
    server.say(thought("Hi", reasoning="very " * 2000))
    request = body("messages", stream=True, thinking={"type": "adaptive", "display": "omitted"})
    post(server, "messages", request | {"stream": False, "max_tokens": 1})
    server.say(thought("Hi", reasoning="very " * 2000))
    with server.http.stream("POST", PATHS["messages"], json=request) as response:
        assert take(events_in(response.iter_lines()), 3, HEARTBEATS["messages"])


@each_protocol
@pytest.mark.parametrize("streamed", [True, False])
def test_a_disconnect_stops_the_read_and_keeps_it(server, protocol, streamed, monkeypatch):
    request = body(protocol, LONG_TEXT, stream=streamed, max_tokens=1, max_output_tokens=1)
    payload, address = json.dumps(request).encode(), urlsplit(server.url)
    cancelled, cancel = threading.Event(), server.service.engine.cancel
    monkeypatch.setattr(server.service.engine, "cancel", lambda job: (cancel(job), cancelled.set()))
    before = server.decoded_tokens
    with held_decode(monkeypatch) as waiting:
        with socket.create_connection((address.hostname, address.port)) as connection:
            head = f"POST {PATHS[protocol]} HTTP/1.1\r\nHost: localhost\r\n"
            connection.sendall(f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
            waiting.wait()
        assert cancelled.wait(60)
    server.wait_idle()
    read = server.decoded_tokens - before
    assert 0 < read <= server.service.settings.batch_size
    listed = server.http.get("/strata/requests", params={"cache_salt": request["cache_salt"]})
    assert [entry["stop_reason"] for entry in listed.json()["requests"]] == ["cancelled"]
    assert post(server, protocol, request | {"stream": False})["strata"]["cached_tokens"] == read


def error_in(protocol, payload):
    assert (payload.get("type") == "error") == (protocol == "messages")
    assert payload["error"]["message"]
    return payload["error"]


@each_protocol
@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"messages": 1, "input": 1}', b"{}"])
def test_a_bad_body_is_a_400(server, protocol, content):
    response = server.http.post(PATHS[protocol], content=content)
    assert response.status_code == 400
    assert error_in(protocol, response.json())["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("protocol", "path", "headers", "status"),
    [
        ("chat", "/v1/nothing", {}, 404),
        ("chat", "/v1/chat/completions", {}, 405),
        ("messages", "/v1/messages/batches", {}, 404),
        ("messages", "/v1/files", {"anthropic-version": "2023-06-01"}, 404),
    ],
)
def test_unknown_routes_answer_in_the_callers_shape(server, protocol, path, headers, status):
    response = server.http.get(path, headers=headers)
    assert response.status_code == status
    error_in(protocol, response.json())


@each_protocol
def test_a_refusal_is_logged(server, protocol, caplog):
    server.http.post(PATHS[protocol], content=b"{")
    assert f'"{PATHS[protocol]}" refused with 400: "the body is not valid JSON' in caplog.text


@each_protocol
def test_overflow_has_the_words_that_clients_compact_on(server, protocol):
    response = server.http.post(PATHS[protocol], json=body(protocol, LONG_TEXT * 3, stream=True))
    error = error_in(protocol, response.json())
    assert response.status_code == 400
    if protocol == "messages":
        assert error["message"].startswith("prompt is too long: ")
    else:
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length" in error["message"]


@each_protocol
def test_overload_asks_for_a_retry(server, protocol, monkeypatch):
    def full(job):
        raise OverloadedError("the queue is full")

    monkeypatch.setattr(server.service.engine, "submit", full)
    response = server.http.post(PATHS[protocol], json=body(protocol, stream=True))
    expected = (529, "overloaded_error") if protocol == "messages" else (503, "server_error")
    assert (response.status_code, error_in(protocol, response.json())["type"]) == expected
    assert 0 < int(response.headers["retry-after"]) < 60


def test_no_request_starts_once_the_models_file_has_changed(server, monkeypatch):
    # Only as the routes see it: the server itself would end this process.
    changed = SimpleNamespace(have_changed=lambda: True)
    monkeypatch.setitem(server.app.state, "model_files", changed)
    response = server.http.post(PATHS["chat"], json=body("chat"))
    assert response.status_code == 503 and "has changed" in response.json()["error"]["message"]


@each_protocol
def test_a_llama_cpp_failure_ends_only_that_request(server, protocol, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(llama_cpp, "llama_process", lambda *_: -3)
        last = stream(server, protocol, body(protocol))[-1]
        unstreamed = server.http.post(PATHS[protocol], json=body(protocol))
    if protocol == "responses":
        assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
        last = last["response"]
    assert unstreamed.status_code == 500
    assert error_in(protocol, last)["message"] == error_in(protocol, unstreamed.json())["message"]
    post(server, protocol, body(protocol))
