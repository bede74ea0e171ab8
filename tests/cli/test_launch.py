"""`strata launch`, with a stand-in for the agent. tests/clients has the real ones."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from strata.cli import launch as module
from strata.cli import main
from strata.cli.agents import AGENTS
from tests.cli.test_connect import ODD_NAME, UNLOADED, answering, isolation, listening
from tests.support.assets import scripted
from tests.support.process import EXACT, STRATA, environment, wait_for

__all__ = ["isolation"]

# It asks for a reply at each line of its input, and ends with status 7 at the end of that.
STAND_IN = """
import json, os, signal, sys
from http.client import HTTPConnection
signal.signal(signal.SIGINT, signal.SIG_DFL)
print("started", flush=True)
for line in sys.stdin:
    http = HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    body = json.dumps({"model": os.environ["ANTHROPIC_MODEL"], "prompt": line * 100})
    http.request("POST", "/v1/completions", body, {"content-type": "application/json"})
    print(http.getresponse().status, flush=True)
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def _stand_ins(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in AGENTS:
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable} -S{STAND_IN}")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}")


class Launches:
    """On one port, each in a process group of its own, as in a terminal."""

    def __init__(self, home):
        self.cache, self._home = home / "cache", home
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]

    def start(self, *words):
        flags = "--port", self._port, "--cache-dir", self.cache, "-c", 2048, "-n", 1, *EXACT
        command = [*STRATA, "launch", "claude", *map(str, (*words, *flags))]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=environment(), process_group=0, text=True, **pipes)

    def processes(self):
        """All that were started with this test's home folder."""
        everyone = psutil.process_iter(["environ"])
        ours = (p for p in everyone if (p.info["environ"] or {}).get("HOME") == str(self._home))
        return [process for process in ours if process.pid != os.getpid()]

    def log_at_the_end(self):
        wait_for(lambda: not self.processes(), "every process to end")
        return next(self._home.rglob("server.log")).read_text()


@pytest.fixture
def launches(tmp_path):
    yield (launches := Launches(tmp_path))
    for process in launches.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def has_started(agent):
    return agent.stdout.readline() == "started\n"


def gets_a_reply(agent):
    print("Hello", file=agent.stdin, flush=True)
    return agent.stdout.readline() == "200\n"


def test_launches_share_a_server_that_ends_with_the_last_however_they_end(launches):
    agents = [launches.start(scripted()) for _ in range(3)]
    assert all(map(has_started, agents))
    assert not any(psutil.Process(agent.pid).children() for agent in agents)
    os.killpg(agents[0].pid, signal.SIGINT)
    assert agents[0].wait() == -signal.SIGINT
    assert gets_a_reply(agents[1])
    agents[1].kill()
    # Its parent has not collected it yet, and need not.
    assert gets_a_reply(agents[2])
    agents[2].stdin.close()
    assert agents[2].wait() == 7

    log = launches.log_at_the_end()
    assert (log.count(" serving "), log.endswith(" stopped\n")) == (1, True)
    assert any(path.stat().st_size > 10_000 for path in (launches.cache / "state").rglob("*"))
    assert sum(" loading " in agent.stderr.read() for agent in agents) == 1


@pytest.mark.full_only
def test_a_launch_right_after_the_last_gets_a_server(launches):
    for _ in range(3):
        agent = launches.start(scripted())
        assert has_started(agent)
        assert gets_a_reply(agent)
        assert " serving " in agent.communicate()[1]
    assert launches.log_at_the_end().endswith(" stopped\n")


@pytest.mark.full_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("line", ["Starting a server", " loading "])
def test_a_launch_that_is_ended_during_the_start_leaves_nothing(launches, line, number):
    agent = launches.start(scripted())
    assert any(line in shown for shown in agent.stderr)
    os.killpg(agent.pid, number)
    assert agent.wait() != 0
    assert "Traceback" not in launches.log_at_the_end()


@pytest.mark.full_only
def test_a_model_that_cannot_be_loaded_starts_no_agent(launches, tmp_path):
    (tmp_path / "broken.gguf").write_bytes(b"GGUF" + bytes(99))
    output, errors = (agent := launches.start(tmp_path / "broken.gguf")).communicate()
    assert (agent.returncode, output) == (1, "")
    assert launches.log_at_the_end() in errors
    assert errors.endswith("Error: the server did not start\n")


@pytest.mark.full_only
def test_a_server_is_started_for_several_models(launches, tmp_path):
    (folder := tmp_path / "models").mkdir()
    large, small = (shutil.copy(scripted(), folder / f"{name}.gguf") for name in ("large", "small"))
    (folder / "broken.gguf").write_bytes(b"GGUF")
    in_folder = "--models-dir", folder, "--no-models-autoload"
    for words in [(large, "--small-model", small), ("large", "--small-model", "small", *in_folder)]:
        agent = launches.start(*words)
        assert has_started(agent), agent.stderr.read()
        variables = psutil.Process(agent.pid).environ()
        assert variables["ANTHROPIC_MODEL"] == "large"
        assert variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "small"
        assert gets_a_reply(agent)
        agent.kill()
        assert "Traceback" not in launches.log_at_the_end()
    assert "broken.gguf" in launches.start("broken", *in_folder).communicate()[1].splitlines()[-1]


@pytest.fixture
def run(monkeypatch):
    """Up to the agent's start, on a server that is running."""

    def run(agent, *words, env=None, **answer):
        seen = {}
        monkeypatch.setattr(module, "_become", lambda *call: seen.update(call=call))
        with listening(**answer) as mock, answering(mock):
            line = ["launch", agent, "--port", str(mock.server_port), *map(str, words)]
            result = CliRunner().invoke(main, line, env=env)
        result.command, result.variables = seen.get("call", (None, None))
        return result

    return run


@pytest.mark.parametrize("agent", AGENTS)
def test_the_users_arguments_come_last_and_the_key_is_in_none(run, agent, tmp_path):
    arguments = ["-h", "--port", "1", "--", "a b"]
    result = run(agent, "--api-key", "sesame", "--", *arguments, name=ODD_NAME)
    assert result.command[-len(arguments) :] == arguments
    assert "sesame" not in str(result.command)
    assert "sesame" in str(result.variables)
    for path in tmp_path.rglob("*.json"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert path.parents[1].name == "strata"


@pytest.mark.parametrize(("theirs", "ours"), [("", "127.0.0.1"), ("a", "a,127.0.0.1"), ("*", "*")])
def test_no_proxy_comes_between(run, theirs, ours):
    variables = run("pi", env={"no_proxy": None, "NO_PROXY": theirs}).variables
    assert variables["no_proxy"] == variables["NO_PROXY"] == ours


def test_a_name_is_text_for_codex(run):
    lines = [word.removeprefix("--config=") for word in run("codex", name=ODD_NAME).command[2:]]
    assert tomllib.loads("\n".join(lines))["model"] == ODD_NAME


def test_the_users_variable_for_opencode_is_added_to(run):
    theirs = {"plugin": ["own"], "provider": {"own": {"key": "{env:OWN}"}}, "share": "auto"}
    variable = "OPENCODE_CONFIG_CONTENT"
    text = run("opencode", env={variable: json.dumps(theirs)}, name=ODD_NAME).variables[variable]
    assert (text.count("{env:"), text.count("{env:OWN}"), text.count("{file:")) == (1, 1, 0)
    merged = json.loads(text)
    assert (merged["plugin"][0], merged["share"]) == ("own", "auto")
    assert list(merged["provider"]) == ["own", "strata"]
    assert f"{variable} must be" in run("opencode", env={variable: "[]"}).stderr


def test_a_running_server_must_have_the_model_that_is_named(run, tmp_path):
    for name in ("served.gguf", "small.gguf"):
        (tmp_path / name).write_bytes(b"GGUF")
    assert run("claude", tmp_path / "served.gguf").variables["ANTHROPIC_MODEL"] == "m"
    chosen = run("claude", tmp_path / "served.gguf", "-c", 4096, name="served", others=UNLOADED)
    assert chosen.variables["ANTHROPIC_MODEL"] == "served"
    assert "keeps the flags that it started with" in chosen.stderr
    for other in (tmp_path / "small.gguf", "owner/repo"):
        result = run("claude", other)
        assert (result.exit_code, result.command) == (1, None)
        assert f"does not serve {other}, only: m" in result.stderr


@pytest.mark.parametrize("agent", AGENTS)
def test_a_missing_agent_gets_the_command_that_installs_it(run, agent, tmp_path):
    Path(tmp_path, "bin", agent).unlink()
    result = run(agent, env={"PATH": str(tmp_path / "bin")})
    assert result.exit_code == 1
    assert f"npm install -g {AGENTS[agent].npm_package}\n" in result.stderr


@pytest.mark.parametrize(
    ("words", "answer", "reason"),
    [
        (["--continue"], {}, "Arguments for pi go after --."),
        (["--port", 0], {}, "needs a fixed port"),
        ([], {"statuses": [404]}, "HTTP 404"),
        ([], {"statuses": [401]}, "give its key with --api-key"),
    ],
)
def test_a_slip_starts_no_agent(run, words, answer, reason):
    result = run("pi", *words, **answer)
    assert (result.exit_code > 0, result.command) == (True, None)
    assert reason in result.stderr


@pytest.mark.parametrize(
    ("line", "rest"),
    [
        ("m --models-dir d", "--models-dir d"),
        ("--models-dir d m -c 64", "--models-dir d -c 64"),
        ("--models-dir m -c 64 m", "--models-dir m -c 64"),
        ("--models-default m --models-dir d m", "--models-default m --models-dir d"),
    ],
)
def test_a_name_from_the_folder_may_stand_anywhere(line, rest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir(), Path("m").mkdir()
    options = module.serve.make_context("strata serve", line.split()).params
    assert module._for_serve(tuple(line.split()), options, None) == tuple(rest.split())
