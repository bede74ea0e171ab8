"""The outer process of `strata serve` outlives the model's."""

import os
import resource
import shutil
import signal
import socket
from contextlib import ExitStack, closing, suppress

import httpx
import psutil
import pytest

from strata.cli.supervisor import MAX_CRASHES
from tests.cli.loop import FLAGS, ToolLoop
from tests.cli.test_serve import refusal
from tests.support.assets import scripted
from tests.support.cold import TOLERANCE, WITH_IDS, ColdModel
from tests.support.process import STRATA, launch, wait_for
from tests.support.protocols import CHAT
from tests.support.sweeps import full_only

ENDLESS = {"prompt": "a", "max_tokens": 4000, "stream": True, "logit_bias": {"500": 100}}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_after_an_abort_in_mid_reply_or_a_sigterm_the_conversation_goes_on(tmp_path):
    loop = ToolLoop(0)
    with launch(scripted(), *FLAGS, cache_dir=tmp_path) as server:
        loop.play(server)
        with (
            pytest.raises(httpx.TransportError),
            server.http.stream("POST", "/v1/completions", json=ENDLESS) as stream,
        ):
            lines = stream.iter_lines()
            next(line for line in lines if '"text":""' not in line and line)
            server.working.send_signal(signal.SIGABRT)
            list(lines)
        loop.play(server)
        assert loop.play(server)
        assert "was ended by SIGABRT; starting it again" in server.log

        server.working.terminate()
        server.wait_for_log("was ended by SIGTERM.*; starting it again")
        assert loop.play(server)
        assert str(tmp_path) in refusal(tmp_path, scripted())
        assert server.stop() == 0
    with closing(ColdModel(scripted())) as cold:
        assert cold.error(*loop.replies) < TOLERANCE


def test_a_model_that_is_overwritten_is_loaded_anew(tmp_path):
    model, loop = shutil.copy(scripted(), tmp_path / "model.gguf"), ToolLoop(0)
    new = scripted("attention").read_bytes()

    def answer():
        with suppress(httpx.TransportError):
            response = server.http.post(CHAT.path, json=loop.body() | WITH_IDS)
            return response.status_code != 503 and response.json()

    with launch(model, *FLAGS, cache_dir=tmp_path / "cache") as server:
        loop.play(server)
        with model.open("wb", buffering=0) as file:
            file.write(new[: len(new) // 2])
            server.wait_for_log("model.gguf has changed; loading the model anew")
            file.write(new[len(new) // 2 :])
        reply = wait_for(answer, "an answer")
    assert reply["strata"]["cached_tokens"] == 0
    with closing(ColdModel(scripted("attention"))) as cold:
        assert cold.error(reply) < TOLERANCE


def test_more_silent_connections_than_descriptors_cost_a_line_in_the_log(tmp_path):
    limited, loop = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *STRATA], ToolLoop(0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        server = stack.enter_context(
            launch(scripted(), *FLAGS, cache_dir=tmp_path, command=limited)
        )
        # So that it finds them all at once, as it does after loading.
        server.working.suspend()
        for _ in range(1100):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
        server.working.resume()
        assert [loop.play(server) for _ in range(2)] == [False, True]
        assert server.stop() == 0
    assert list(tmp_path.glob("state/*/*"))
    assert server.log.count("more than the limit of 512 connections") == 1
    assert "ERROR" not in server.log


@full_only
def test_after_repeated_crashes_it_gives_up(tmp_path):
    with launch(scripted(), *FLAGS, cache_dir=tmp_path) as server:
        for crashes in range(1, MAX_CRASHES + 1):
            wait_for(lambda n=crashes: server.log.count(" serving ") == n, "it to serve")
            server.working.kill()
        server.wait_for_log("SIGKILL.*giving up")
        assert server.process.wait() == 1


@full_only
def test_killing_the_outer_process_leaves_nothing(tmp_path):
    with launch(scripted(), *FLAGS, cache_dir=tmp_path) as first:
        child, port = first.working, first.http.base_url.port
        first.process.kill()
        with launch(scripted(), *FLAGS, "--port", port, cache_dir=tmp_path) as second:
            ToolLoop(0).play(second)
        assert is_gone(child)


def test_a_signal_to_both_processes_counts_once(tmp_path):
    with launch(scripted(), *FLAGS, cache_dir=tmp_path, command=["setsid", *STRATA]) as server:
        ToolLoop(0).play(server)
        os.killpg(server.pid, signal.SIGINT)
        assert server.process.wait() == 0
    assert list(tmp_path.glob("state/*/*"))


def test_a_second_signal_ends_both_at_once(tmp_path):
    with launch(scripted(), *FLAGS, cache_dir=tmp_path) as server:
        child = server.working
        child.suspend()
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: not psutil.Process(server.pid).net_connections("tcp"), "the first")
        assert server.stop(signal.SIGTERM) == -signal.SIGTERM
        wait_for(lambda: is_gone(child), "the child to end")
