"""Real processes with room for one model. The client drops reasoning, so a prompt goes on from the
last reply's ids only if that turn's record survived."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import anthropic
import openai
import psutil
import pytest

from tests.api.wire import PATHS, body, events_in
from tests.cli.loop import FLAGS, ToolLoop
from tests.router.conftest import statuses, wait_for_status, worker_of
from tests.service.test_infill import GAP, MARKERS
from tests.support.assets import scripted
from tests.support.cold import TOLERANCE, ColdModel
from tests.support.process import launch, wait_for
from tests.support.sweeps import full_only, sweep

ROUNDS = sweep(2, 5)


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    flags, env = (models, "--models-max", 1, *FLAGS), {"STRATA_HEARTBEAT_SECONDS": "0.02"}
    with launch("--models-dir", *flags, cache_dir=tmp_path_factory.mktemp("cache"), env=env) as one:
        yield one
        workers = psutil.Process(one.pid).children()
        assert one.stop() == 0
    assert "Traceback" not in one.log
    assert not any(worker.is_running() for worker in workers)


def assert_as_if_read_cold(models, *loops):
    for loop in loops:
        with closing(ColdModel(models / f"{loop.model}.gguf")) as cold:
            assert cold.error(*loop.replies) < TOLERANCE


@contextmanager
def holding_the_room(server, models, name):
    """No other model can be loaded until the end."""
    server.http.get("/props", params={"model": name}).raise_for_status()
    worker = worker_of(server, models / f"{name}.gguf")
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def test_two_agents_take_turns_and_read_only_their_new_tokens(server, models):
    loops = ToolLoop(1, model="large"), ToolLoop(2, model="small")
    for number in range(ROUNDS):
        for loop, other in (loops, loops[::-1]):
            assert loop.play(server) == (number > 0)
            assert statuses(server) == {loop.model: "loaded", other.model: "unloaded"}
    assert_as_if_read_cold(models, *loops)

    rows = server.http.get("/strata/requests").json()["requests"][: 2 * ROUNDS]
    assert [row["model"] for row in rows] == ["small", "large"] * ROUNDS
    assert {row["client"] for row in rows} == {"python-httpx"}
    cached = sum(reply["strata"]["cached_tokens"] for reply in loops[0].replies)
    metrics = server.http.get("/metrics").text
    assert f'strata_cached_tokens_total{{model="large"}} {cached:.1f}\n' in metrics
    assert 'strata_model_loaded{model="large"} 0.0\n' in metrics
    server.wait_for_log(r'tokens_per_second=[\d.]+ model="large" client="python-httpx"')


@full_only
def test_a_conversation_moves_to_another_model_and_back(server):
    loop = ToolLoop(3, model="large")
    for loop.model in ("large", "large", "small", "large"):
        loop.play(server)
    _, left, _, back = (reply["strata"] for reply in loop.replies)
    assert (
        back["cached_tokens"]
        >= left["prompt_tokens"] + loop.replies[1]["usage"]["completion_tokens"] - 1
    )


@full_only
def test_two_agents_that_never_rest_both_make_progress(server, models):
    loops = [ToolLoop(seed, model=name) for seed, name in enumerate(["large", "small"] * 2, 10)]
    with ThreadPoolExecutor(len(loops)) as pool:
        played = pool.map(lambda loop: [loop.play(server) for _ in range(3)], loops)
        assert list(played) == [[False, True, True]] * len(loops)
    assert_as_if_read_cold(models, *loops)


def test_streams_have_heartbeats_while_their_model_loads(server, models):
    """The SDKs put each stream together, so its two parts must fit."""
    options = {"api_key": "none", "max_retries": 0}
    ours, theirs = (
        openai.OpenAI(base_url=f"{server.url}/v1", **options),
        anthropic.Anthropic(base_url=server.url, **options),
    )
    hello = {"model": "large", "messages": [{"role": "user", "content": "Hello"}]}
    too_long = body("responses", "word " * 5000, model="large", stream=True)
    with ExitStack() as opened:
        with holding_the_room(server, models, "small"):
            chat, response, message = streams = [
                opened.enter_context(stream)
                for stream in (
                    ours.chat.completions.stream(**hello),
                    ours.responses.stream(model="large", input="Hello"),
                    theirs.messages.stream(**hello, max_tokens=200, thinking={"type": "adaptive"}),
                )
            ]
            refused = opened.enter_context(
                server.http.stream("POST", PATHS["responses"], json=too_long)
            )
            early = [[next(stream) for _ in range(5)] for stream in streams]
            assert statuses(server)["large"] == "loading"
        events = [[*start, *stream] for start, stream in zip(early, streams, strict=True)]
        last = list(events_in(refused.iter_lines()))[-1]

        chunks = (event.chunk for event in events[0] if event.type == "chunk")
        assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
        assert chat.get_final_completion().choices[0].message.role == "assistant"
        assert [event.sequence_number for event in events[1]] == list(range(len(events[1])))
        assert response.get_final_response().id == events[1][0].response.id
        assert response.get_final_response().created_at == events[1][0].response.created_at
        assert [event.type for event in events[2]].count("message_start") == 1
        thinking, *rest = message.get_final_message().content
        assert thinking.thinking and "thinking" not in [block.type for block in rest]
        assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_infill_has_heartbeats_during_a_load_and_its_times_count_the_wait(models, tmp_path):
    (coder := tmp_path / "größer.gguf").symlink_to(
        scripted("hybrid", template="empty", markers=MARKERS)
    )
    flags = models / "small.gguf", coder, *FLAGS, "--models-max", 1, "--models-default", coder.stem
    env, request = {"STRATA_HEARTBEAT_SECONDS": "0.02"}, GAP | {"stream": True, "n_predict": 2}
    with launch(*flags, cache_dir=tmp_path / "cache", env=env) as server, ExitStack() as opened:
        with holding_the_room(server, models, "small"):
            stream = opened.enter_context(server.http.stream("POST", "/infill", json=request))
            events, began_at = events_in(stream.iter_lines()), time.monotonic()
            assert [next(events)["content"] for _ in range(10)] == [""] * 10
            assert statuses(server)[coder.stem] == "loading"
            waited_seconds = time.monotonic() - began_at
        last = list(events)[-1]
        assert (last["stop"], last["model"]) == (True, coder.stem)
        timings = server.http.get("/strata/requests").json()["requests"][0]["timings"]
        assert timings["first_token_seconds"] > timings["queue_seconds"] > waited_seconds


@full_only
def test_a_stream_whose_model_fails_to_load_is_listed_as_refused(models, tmp_path):
    whole = (models / "small.gguf").read_bytes()
    (tmp_path / "broken.gguf").write_bytes(whole[: len(whole) // 2])
    env, request = {"STRATA_HEARTBEAT_SECONDS": "0.01"}, body("chat", cache_salt="", stream=True)
    with launch("--models-dir", tmp_path, *FLAGS, cache_dir=tmp_path / "cache", env=env) as server:
        assert "cannot be loaded" in server.http.post(PATHS["chat"], json=request).text
        [row] = server.http.get("/strata/requests").json()["requests"]
    assert (row["model"], row["refused"]) == ("broken", "server_error")


@full_only
def test_a_running_reply_is_not_cut_off(server, models):
    long = body("chat", model="large", stream=True, max_tokens=1500, ignore_eos=True)
    with ThreadPoolExecutor() as pool:
        with server.http.stream("POST", PATHS["chat"], json=long) as stream:
            events = events_in(stream.iter_lines())
            next(event for event in events if event["choices"][0]["delta"].get("reasoning_content"))
            with holding_the_room(server, models, "large"):
                waiting = pool.submit(ToolLoop(4, model="small").play, server)
                wait_for_status(server, large="loaded", small="loading")
            assert list(events)[-1]["timings"]["predicted_n"] == 1500
        waiting.result()


@full_only
def test_a_client_that_has_stopped_reading_does_not_keep_its_model_loaded(server):
    megabytes = {"max_tokens": 3900, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    request = body("chat", model="small", stream=True, **megabytes)
    server.http.get("/props?model=small")
    with server.http.stream("POST", PATHS["chat"], json=request) as stream:
        ToolLoop(8, model="large").play(server)
        assert len(stream.read()) > 6_000_000


@full_only
def test_a_client_that_leaves_while_it_waits_costs_no_model_its_place(server, models):
    def stream_of(model, **fields):
        request = body("chat", model=model, stream=True, **fields)
        return server.http.stream("POST", PATHS["chat"], json=request)

    with stream_of("large", max_tokens=3500, ignore_eos=True) as running:
        events = events_in(running.iter_lines())
        next(event for event in events if event["choices"][0]["delta"].get("reasoning_content"))
        with holding_the_room(server, models, "large"):
            with stream_of("small"):
                wait_for_status(server, small="loading")
            wait_for_status(server, small="unloaded")
    ToolLoop(5, model="large").play(server)
    assert statuses(server) == {"large": "loaded", "small": "unloaded"}


@full_only
def test_a_deletion_loads_the_model_that_made_the_response(server):
    loop = ToolLoop(6, model="small")
    loop.play(server)
    note = body("responses", model="large")
    path = f"/v1/responses/{server.http.post(PATHS['responses'], json=note).json()['id']}"
    assert loop.play(server)
    assert server.http.get(path).status_code == 200
    assert statuses(server)["large"] == "unloaded"
    assert server.http.delete(path).json()["deleted"]
    assert [server.http.request(m, path).status_code for m in ("GET", "DELETE")] == [404, 404]
    # It had another `cache_salt`.
    assert loop.play(server)


def test_a_model_sleeps_and_wakes_with_its_state(models, tmp_path):
    loop = ToolLoop(7, model="any name")
    flags = *FLAGS, "--sleep-idle-seconds", 0.2, "--no-models-autoload"
    with launch(models / "small.gguf", *flags, cache_dir=tmp_path) as server:
        assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 4096
        for number in range(ROUNDS):
            assert loop.play(server) == (number > 0)
            wait_for_status(server, small="sleeping")
        for path in ("/health", "/metrics", "/props?model=small", "/props"):
            assert (answer := server.http.get(path)).status_code == 200
        assert json.loads(answer.text)["is_sleeping"]
        assert statuses(server) == {"small": "sleeping"}
        workers = psutil.Process(server.pid).children()
    loop.model = "small"
    assert_as_if_read_cold(models, loop)
    # The router was killed.
    wait_for(lambda: all(map(has_ended, workers)), "the workers to end")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
