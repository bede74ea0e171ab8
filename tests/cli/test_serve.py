"""The command line, as a process where that matters."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner

from strata import __version__
from strata.cli import COMMANDS, main
from strata.cli.command import VARIABLES, settings_from
from strata.cli.serve import serve
from strata.errors import StartupError
from strata.settings import Settings
from strata.system.listener import bind
from tests.cli.loop import FLAGS, ToolLoop
from tests.support.assets import scripted
from tests.support.process import STRATA, ServerProcess, environment, launch, wait_for
from tests.support.programs import program
from tests.support.sweeps import full_only


def settings(*words):
    return settings_from(**serve.make_context("serve", [str(scripted()), *words]).params)


def refusal(tmp_path, *words):
    """The last line of a server that does not start, before which it only logged."""
    command = [*STRATA, "serve", "--port", "0", "--cache-dir", tmp_path, *map(str, words)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)
    *logged, line = result.stderr.splitlines()
    assert result.returncode == 1
    assert all(
        re.match(r"[\d-]+ [\d:]+ (loading|ERROR: llama.cpp:) ", other) for other in logged
    ), result.stderr
    return line


def test_defaults_are_those_of_the_settings():
    assert settings() == Settings(model=scripted(), alias="scripted-hybrid")


def test_every_setting_can_be_set():
    given = serve.make_context("serve", []).params
    by_the_router = "is_routed", "twin_name", "most_context_tokens", "unseen_bytes"
    assert {*given, *VARIABLES, *by_the_router} == {f.name for f in fields(Settings)}


def test_llama_servers_short_forms():
    given = settings(
        *shlex.split("-c 4096 -t 3 -ngl 12 -fa on -ctk q8_0 -b 64 -np 2 -cram 100 -a m")
    )
    assert (given.ctx_size, given.threads, given.n_gpu_layers) == (4096, 3, 12)
    assert (given.flash_attn, given.cache_type_k, given.batch_size) == ("on", "q8_0", 64)
    assert (given.parallel, given.cache_ram_mib, given.alias) == (2, 100, "m")
    assert settings("-c", "0").ctx_size is None


def test_variables_count_unless_a_flag_is_given(monkeypatch):
    variables = {
        "CACHE_DISK": "0",
        "PORT": "1",
        "READ_AHEAD": "0",
        "API_KEY": "a,b",
        "LIVE_CKPT_MIN": "256",
        "CKPT_REREAD": "1",
        "FRONTIERS": "0",
        "HEARTBEAT_SECONDS": "0.5",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"STRATA_{name}", value)
    given = settings("--port", "2")
    assert (given.cache_disk_mib, given.port, given.read_ahead) == (0, 2, False)
    assert (given.live_ckpt_min, given.ckpt_reread, given.frontiers) == (256, True, False)
    assert (given.api_keys, given.heartbeat_seconds) == (("a", "b"), 0.5)
    assert settings("--api-key", "c", "--api-key", "d").api_keys == ("c", "d")

    monkeypatch.setenv("STRATA_LIVE_CKPT_MIN", "-1")
    with pytest.raises(StartupError, match="STRATA_LIVE_CKPT_MIN: -1 is not in the range"):
        settings()


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--port", "65536"),
        ("--ctx-size", "99999999999"),
        ("--parallel", "0"),
        ("--cache-ram", "-2"),
        ("--checkpoint-every", "0"),
        ("--n-gpu-layers", "most"),
        ("--dialect", "klingon"),
        ("--api-key", ""),
        ("--temp", "nan"),
        ("--override-tensor", "(=CPU"),
        ("--chat-template-kwargs", "[]"),
        ("--spec-type", "fast"),
        ("--chat-template-file", "missing.jinja"),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(flag, value):
    result = CliRunner().invoke(main, ["serve", "missing.gguf", "--port", "0", flag, value])
    assert result.exit_code == 2
    assert re.search(f"Invalid value for .*'{flag}'", result.output)


def test_version_and_commands():
    assert CliRunner().invoke(main, ["--version"]).output == f"strata {__version__}\n"
    for name in COMMANDS:
        assert CliRunner().invoke(main, [name, "--help"]).exit_code == 0


@pytest.mark.parametrize("words", [[], ["serve"], ["connect"]])
def test_help_does_not_load_llama_cpp(words):
    command = [sys.executable, "-X", "importtime", "-m", "strata", *words, "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "click" in imports and "llama_cpp" not in imports


@full_only
def test_a_missing_or_foreign_model_gets_one_line(tmp_path):
    model = tmp_path / "model.gguf"
    assert "no model at" in refusal(tmp_path, model)
    model.write_text("<html>Not found</html>")
    assert refusal(tmp_path, model).endswith("is not a GGUF file")


def test_a_truncated_model_gets_one_line(tmp_path):
    model = tmp_path / "model.gguf"
    model.write_bytes(scripted().read_bytes()[: scripted().stat().st_size // 2])
    assert str(model) in refusal(tmp_path, model)


@full_only
def test_a_port_in_use_is_found_before_the_model_is_looked_for(tmp_path):
    with bind("127.0.0.1", 0) as taken:
        line = refusal(tmp_path, "missing.gguf", "--port", taken.getsockname()[1])
    assert "already in use" in line


def test_beyond_loopback_needs_a_key(tmp_path):
    assert "--allow-no-key" in refusal(tmp_path, "missing.gguf", "--host", "0.0.0.0")


def test_connections_send_small_frames_at_once():
    with bind("localhost", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_ctrl_c_lets_a_short_request_finish(tmp_path):
    loop = ToolLoop(0)
    with launch(scripted(), *FLAGS, cache_dir=tmp_path) as server:
        loop.play(server)
        body = loop.body() | {"stream": True, "max_tokens": 8}
        with server.http.stream("POST", loop.protocol.path, json=body) as stream:
            assert server.stop(signal.SIGINT) == 0
            assert '"finish_reason":"length"' in stream.read().decode()
    assert list(tmp_path.glob("state/*/*"))
    assert len(re.findall(r"match=\S+ cached=\d+ read=\d+", server.log)) == 2
    assert "POST" not in server.log


def test_sigterm_cancels_a_long_request_and_outlasts_a_stalled_client(tmp_path):
    endless = {"prompt": "a", "max_tokens": 60000, "stream": True, "logit_bias": {"500": 100}}
    with (
        launch(scripted(), "--threads", 1, "-c", 65536, cache_dir=tmp_path) as server,
        socket.create_connection(("127.0.0.1", server.http.base_url.port)) as stalled,
    ):
        stalled.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\n")
        stalled.sendall(b"Content-Length: 100\r\n\r\n{")
        with server.http.stream("POST", "/v1/completions", json=endless) as stream:
            wait_for(lambda: server.http.get("/strata/requests").json()["requests"], "the request")
            server.process.send_signal(signal.SIGTERM)
            last = [line for line in stream.iter_lines() if line.startswith("data: {")][-1]
        assert "shutting down" in json.loads(last.removeprefix("data: "))["error"]["message"]
        server.wait_for_log("stopped\n")
        assert server.process.wait() == 0
    assert "Traceback" not in server.log


def test_a_signal_during_loading_is_not_lost(tmp_path):
    server = ServerProcess(
        [*STRATA, "serve", scripted(), *FLAGS, "--port", 0, "--cache-dir", tmp_path]
    )
    try:
        server.wait_for_log("loading ")
        assert server.stop() == 0
    finally:
        server.kill()
    assert "Traceback" not in server.log


@full_only
def test_closing_the_terminal_saves_the_state(tmp_path):
    loop, (terminal, its_other_end) = ToolLoop(0), os.openpty()
    words = [*STRATA, "serve", scripted(), *FLAGS, "--port", 0, "--cache-dir", tmp_path]
    # As the leader of a session on that terminal, it gets the kernel's SIGHUP. It would
    # ignore that if the tests ran under `nohup`.
    command = [program("setsid"), "--ctty", "env", "--default-signal=HUP", *map(str, words)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_other_end)
    with subprocess.Popen(command, env=environment(), **streams) as process:
        os.close(its_other_end)
        with os.fdopen(terminal) as screen:
            url = next(line for line in screen if " at http" in line).split()[-1]
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
                loop.play(SimpleNamespace(http=http))
        # And the shell's.
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0
    with launch(scripted(), *FLAGS, cache_dir=tmp_path) as server:
        assert loop.play(server)


@full_only
def test_under_nohup_it_outlives_the_terminal(tmp_path):
    with launch(scripted(), *FLAGS, cache_dir=tmp_path, command=["nohup", *STRATA]) as server:
        server.process.send_signal(signal.SIGHUP)
        loop = ToolLoop(0)
        assert [loop.play(server) for _ in range(3)] == [False, True, True]
        assert "stop" not in server.log.replace("stop=", "")
