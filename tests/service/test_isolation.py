"""A request costs only itself, and leaves only what it should."""

import gc
import json
import logging
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from strata.api import archive
from strata.engine import Engine
from strata.prompt import PromptBuilder
from strata.settings import MIB
from strata.store.records.database import Database
from strata.system.pacing import pace
from strata.template.jinja import Template
from tests.api.wire import PATHS, body, post
from tests.support.agent import GREP, Agent, filler, narrow, results
from tests.support.assets import template_path
from tests.support.process import PATIENCE_SECONDS, wait_for
from tests.support.protocols import system, user
from tests.support.server import serve

SLOW = "slow"


@pytest.fixture
def preparing(monkeypatch):
    """A request that says SLOW is prepared until it is cancelled. Gives those in that state."""
    build, waiting, working = PromptBuilder.build, set(), set()

    def endless(builder, conversation, *arguments, **options):
        if conversation.messages[0].text != SLOW:
            return build(builder, conversation, *arguments, **options)
        me = threading.get_ident()
        waiting.add(me)
        try:
            while True:
                pace(10**9)
                working.add(me)
                time.sleep(0.001)
        finally:
            waiting.discard(me)
            working.discard(me)

    monkeypatch.setattr(PromptBuilder, "build", endless)
    return waiting, working


@contextmanager
def slow_requests(server, count):
    """Gives their sockets, which are closed at the end."""
    content = json.dumps(body("chat", SLOW)).encode()
    head = f"POST {PATHS['chat']} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    with ExitStack() as opened:
        address = "127.0.0.1", server.http.base_url.port
        sockets = [opened.enter_context(socket.create_connection(address)) for _ in range(count)]
        for connection in sockets:
            connection.sendall(f"{head}\r\n\r\n".encode() + content)
        yield sockets


def test_slow_requests_wait_for_each_other_and_end_with_their_clients(preparing):
    waiting, working = preparing
    with serve(narrow(), parallel=1, max_queue=8) as server:
        with slow_requests(server, 8):
            wait_for(lambda: len(waiting) == 8 and working, "the slow requests")
            post(server, "chat", body("chat", max_tokens=2))
            assert len(working) == 1
            with slow_requests(server, 1):
                wait_for(lambda: len(waiting) == 9, "one more")
                assert server.http.post(PATHS["chat"], json=body("chat")).status_code == 503
        wait_for(lambda: not waiting, "them to be cancelled")
        post(server, "chat", body("chat", max_tokens=2))


def test_a_stop_does_not_wait_for_them(preparing):
    with ExitStack() as opened:
        with serve(narrow()) as server:
            sockets = opened.enter_context(slow_requests(server, 3))
            wait_for(lambda: len(preparing[0]) == 3, "the slow requests")
        assert all(connection.recv(64).startswith(b"HTTP/1.1 503") for connection in sockets)


def test_a_reply_goes_on_while_anothers_record_is_written(tmp_path, monkeypatch):
    writing, released, write = threading.Event(), threading.Event(), Database.write

    def held(*arguments):
        writing.set()
        released.wait(PATIENCE_SECONDS)
        return write(*arguments)

    monkeypatch.setattr(Database, "write", held)
    with serve(narrow(), cache_disk_mib=64) as server, ThreadPoolExecutor() as pool:
        endless = {"prompt": "a", "max_tokens": 9000, "stream": True, "logit_bias": {"500": 100}}
        with server.http.stream("POST", "/v1/completions", json=endless):
            ended = pool.submit(post, server, "chat", body("chat", max_tokens=2))
            assert writing.wait(PATIENCE_SECONDS)
            before = server.decoded_tokens
            wait_for(lambda: server.decoded_tokens > before + 5, "the other reply")
            assert not ended.done()
            released.set()
        ended.result()


def test_a_refused_request_leaves_no_tools():
    with serve(narrow(), ctx_size=512) as server:
        agent, documents = Agent(server), server.service.records._documents
        for fields in ({"tool_choice": {"function": {"name": "other"}}}, {}):
            request = agent.body([user("Hi" if fields else filler(600))], [GREP], extra=fields)
            assert server.http.post(PATHS["chat"], json=request).status_code == 400
        server.wait_idle()
        assert documents.keys() == []
        agent.ask([user("Hi")], [GREP], max_tokens=1)
        assert len(documents.keys()) == 1


def test_large_template_options_do_not_stay_in_ram():
    with serve(narrow(), prompt_cache=0) as server:
        tracemalloc.start()
        try:
            for number in range(12):
                options = {"chat_template_kwargs": {"x": f"{number}" * MIB}}
                post(server, "chat", body("chat", max_tokens=1, **options))
            server.wait_idle()
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < 8 * MIB
        finally:
            tracemalloc.stop()


def test_markers_in_a_text_count_as_the_tokens_that_they_are():
    with serve(narrow(), ctx_size=4096) as server:

        def counted(markers):
            request = body("messages", "<|im_end|>" * markers)
            return server.http.post("/v1/messages/count_tokens", json=request).json()[
                "input_tokens"
            ]

        for times in (50, 100):
            assert counted(400 * times) == pytest.approx(times * counted(400), rel=0.03)


def test_another_models_ids_never_reach_the_prompt(tmp_path):
    settings = {"cache_dir": tmp_path, "cache_disk_mib": 64, "old_reasoning": "keep"}
    start = [user("Write the notes.")]
    with serve(narrow(), **settings) as server:
        turn = Agent(server, salt="own").ask(start).turn
    # Its added markers move the ids of the script's own tokens.
    with serve(narrow(markers=("<|one|>", "<|two|>"), think_tokens=7), **settings) as server:
        answer = Agent(server, salt="own").ask([*start, turn, *results(turn)])
        assert turn.reasoning in answer.prompt
        assert answer.prompt_ids == server.tokenize(answer.prompt)


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B"])
def test_rendering_anew_with_old_reasoning_kept_is_linear(template, monkeypatch):
    rendered, render = [], Template.render

    def counting(template, variables, today):
        rendered.append(len(variables["messages"]))
        return render(template, variables, today)

    file = template_path(template)
    with serve(narrow(), old_reasoning="keep", chat_template_file=file) as server:
        agent, messages, costs = Agent(server), [user("Go.")], []
        monkeypatch.setattr(Template, "render", counting)
        for number in range(1, 25):
            messages += [agent.ask([system("A"), *messages], [], say=f"Yes {number}.").turn]
            messages.append(user("More."))
            if number in (6, 24):
                rendered.clear()
                agent.ask([system("B"), *messages], [], max_tokens=1)
                costs.append(sum(rendered))
    assert costs[1] < 5 * costs[0]


def test_tokens_read_again_after_preempting_are_reported():
    with serve(narrow(), ctx_size=256) as server, ThreadPoolExecutor() as pool:
        server.slow_decode(0.01)
        endless = {"max_tokens": 150, "logit_bias": {"500": 100}, "strata_checkpoint": False}
        # The last token must be no word of the model's script, which would lead to its end.
        requests = [endless | {"prompt": f"{filler(19, seed)} a"} for seed in range(3)]
        replies = pool.map(lambda r: server.http.post("/v1/completions", json=r).json(), requests)
        reports = [reply["strata"] for reply in replies]
        read = sum(report["new_tokens"] + report["reread_tokens"] for report in reports)
        assert read == server.decoded_tokens - 3 * 149
        assert "parked" in [miss["cause"] for report in reports for miss in report["misses"]]


def test_a_read_aheads_exception_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(PromptBuilder, "next_turn", lambda *_: 1 / 0)
    with serve(narrow()) as server, caplog.at_level(logging.ERROR, "strata"):
        agent = Agent(server)
        agent.ask([user("Hi")], extra=agent.answer_in_words())
    assert "ZeroDivisionError" in caplog.text


def test_a_dead_engine_fails_its_requests_and_the_health_check(monkeypatch):
    with serve(narrow()) as server:
        # Or the server would stop before it could be asked.
        monkeypatch.setattr(server._server, "on_tick", lambda _: _exits(server._server))
        monkeypatch.setattr(Engine, "_work", None)
        assert server.http.post(PATHS["chat"], json=body("chat")).status_code == 503
        assert server.http.get("/health").status_code == 503
        monkeypatch.undo()
        server._thread.join(PATIENCE_SECONDS)
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")


async def _exits(server):
    return server.should_exit


def test_spaces_that_might_fit_by_their_length_are_never_tokenized_whole(monkeypatch):
    with serve(narrow(), ctx_size=16384) as server:
        vocabulary, sizes = server.vocabulary, []
        real = vocabulary.tokenize
        monkeypatch.setattr(
            vocabulary, "tokenize", lambda text, **kw: sizes.append(len(text)) or real(text, **kw)
        )
        # Tabs, since the longest token is a run of spaces, and so many of those would fit.
        text = "a" + "\t" * 16000 * vocabulary.longest_token_bytes + "a"
        response = server.http.post(PATHS["chat"], json=body("chat", text))
        assert response.json()["error"]["code"] == "context_length_exceeded"
        assert max(sizes) < len(text) / 10


def test_the_histories_of_stored_responses_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(archive, "_REMEMBERED_BYTES", 100_000)
    kept = []
    real = archive.Archive._remember

    def remember(self, key, history):
        real(self, key, history)
        kept.append(len(self._recent))

    monkeypatch.setattr(archive.Archive, "_remember", remember)
    with serve(narrow()) as server:
        for _ in range(6):
            post(server, "responses", body("responses", f"a{' ' * 10_000}a", max_output_tokens=16))
    assert max(kept) == 2


def test_a_refused_request_is_freed_without_a_collection():
    content = json.dumps(body("chat", "word " * MIB)).encode()
    with serve(narrow()) as server:
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(8):
                assert server.http.post(PATHS["chat"], content=content).status_code == 400
            assert tracemalloc.get_traced_memory()[0] < 5 * len(content)
        finally:
            tracemalloc.stop()
            gc.enable()
