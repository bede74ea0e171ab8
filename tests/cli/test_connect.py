import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest
from click.testing import CliRunner

from strata.api.failures import failure_of
from strata.cli import discovery
from strata.cli.connect import connect
from strata.cli.recipes import CLIENTS
from strata.errors import SHUTTING_DOWN, TOO_MANY_WAITING, OverloadedError
from tests.support.assets import scripted
from tests.support.process import EXACT, STRATA, environment, launch

ODD_NAME = "a/b 'c' \"d\" $(echo e) `f` \\ {env:HOME} {file:g}\n\t\x1b[1m\x7f é’🦙"
FITTED_TOKENS = 50_000
UNLOADED = [
    {"id": "embedder", "architecture": {"output_modalities": ["embedding"]}},
    {"id": "a&b c", "aliases": ["big"], "context_length": 262144, "status": {"value": "unloaded"}},
    {"id": "small", "context_length": 8192, "status": {"value": "sleeping"}},
]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.append(self.headers["x-api-key"])
        usual = 404 if self.path.startswith("/v1/models/") else 200
        if status := self.server.statuses.pop(0) if self.server.statuses else usual:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(self._answer()).encode())

    def _answer(self):
        if not self.path.startswith("/props?model="):
            return {"data": self.server.models}
        (name,) = parse_qs(urlsplit(self.path).query)["model"]
        (entry,) = (entry for entry in self.server.models if entry["id"] == name)
        if entry.pop("status", None):
            entry["context_length"] = FITTED_TOKENS
        return {"model_path": "served.gguf"}

    def log_message(self, *_):
        """Keep the tests' output clean."""


@contextmanager
def listening(name="m", context=65536, statuses=(), others=()):
    """Lists its models, after answering with `statuses`. A status of 0 closes the connection."""
    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.models = [*deepcopy(others), {"id": name, "context_length": context}]
        mock.statuses, mock.keys = list(statuses), []
        yield mock


@contextmanager
def answering(mock):
    Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield mock
    finally:
        mock.shutdown()


def run(*arguments, **options):
    return CliRunner().invoke(connect, arguments, **options)


def printed(client, *arguments, **model):
    with listening(**model) as mock, answering(mock):
        return run(client, "--port", str(mock.server_port), *arguments)


def variables_of(text):
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    command = ["sh", "-c", 'eval "$0" && exec "$@"', text, sys.executable, "-Sc", code]
    return json.loads(subprocess.check_output(command, env={"CLAUDE_CODE_USE_BEDROCK": "1"}))


def pi_settings(result):
    return json.loads(result.stderr.splitlines()[-1])


def codex_catalog(result):
    return json.loads(Path(tomllib.loads(result.stdout)["model_catalog_json"]).read_text())[
        "models"
    ]


@pytest.fixture(autouse=True)
def isolation(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setattr(discovery, "_PAUSE_SECONDS", 0)


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


@pytest.fixture
def readme_line(tmp_path):
    """Starts the line, with a stub for Claude Code that prints where it would connect."""
    stub = tmp_path / "claude"
    stub.write_text('#!/bin/sh\necho "started for $ANTHROPIC_BASE_URL"\n')
    stub.chmod(0o755)
    variables = environment({"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"})

    def start(*arguments):
        line = f'eval "$({shlex.join([*STRATA, "connect", *map(str, arguments)])})" && claude'
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(["sh", "-c", line], env=variables, text=True, **pipes)

    return start


def assert_fails(line, reason):
    output, errors = line.communicate()
    assert (line.returncode, output) == (1, "")
    assert reason in errors


def test_the_readme_line_fails_without_a_server(readme_line, closed_port):
    assert_fails(readme_line("claude", "--port", closed_port), "no server answers")


@pytest.mark.parametrize("words", ["", "cloud", "claude --prot 1", "codex --port 99999"])
def test_the_readme_line_fails_on_a_slip(readme_line, words):
    assert_fails(readme_line(*words.split()), "Usage:")


def test_the_readme_line_waits_for_a_server_that_loads(readme_line):
    with listening() as mock:
        line = readme_line("claude", "--port", mock.server_port)
        assert "Waiting for" in line.stderr.readline()
        with answering(mock):
            assert line.communicate()[0] == f"started for http://127.0.0.1:{mock.server_port}\n"


def test_the_readme_line_fails_if_the_loading_does(readme_line):
    with listening() as mock:
        line = readme_line("claude", "--port", mock.server_port)
        assert "Waiting for" in line.stderr.readline()
    assert_fails(line, "no server answers")


def test_the_readme_line_fails_if_the_wait_is_ended(readme_line):
    with listening() as mock:
        line = readme_line("claude", "--port", mock.server_port)
        assert "Waiting for" in line.stderr.readline()
        psutil.Process(line.pid).children(recursive=True)[-1].terminate()
        assert_fails(line, "Aborted")


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"statuses": [401]}, "give its key with --api-key"),
        ({"statuses": [302]}, "HTTP 302"),
        ({"statuses": [0] * 99}, "no server answers"),
        ({"context": None}, "is not a Strata server"),
    ],
)
def test_a_failure_is_one_line_and_a_command_that_fails(answer, reason):
    result = printed("claude", **answer)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "false\n", 1)
    assert reason in result.stderr


def test_a_failure_leaves_a_clients_file_alone(closed_port):
    result = run("codex", "--port", str(closed_port))
    assert (result.exit_code, result.stdout) == (1, "")


def test_a_restart_and_a_proxys_503_are_waited_for():
    result = printed("claude", statuses=[0, 503, 503])
    assert (result.exit_code, result.stderr.count("Waiting for")) == (0, 1)


@pytest.mark.parametrize("client", CLIENTS)
def test_every_client_gets_the_address_key_and_real_context_size(server, client):
    result = run(client, "--url", f"{server.url}/v1/", "--api-key", "sesame")
    assert server.url in result.stdout
    assert "sesame" in result.stdout
    told = str(codex_catalog(result)) if client == "codex" else result.output
    assert str(server.service.context_tokens) in told


def test_nothing_of_the_users_is_turned_off():
    assert set(json.loads(printed("opencode").stdout)) == {
        *("model", "small_model", "plugin", "provider")
    }
    assert set(tomllib.loads(printed("codex").stdout)) == {
        *("model", "model_provider", "model_providers", "model_catalog_json", "web_search")
    }
    assert "OLLAMA" not in printed("open-webui").stdout


def test_every_model_that_writes_text_is_listed_and_a_loaded_one_is_first():
    contexts = {"m": 65536, "a&b c": 262144, "small": 8192}
    results = {client: printed(client, others=UNLOADED) for client in CLIENTS}
    assert all("models: a&b c, small, m. Starting with m." in r.stderr for r in results.values())
    assert {m["slug"]: m["context_window"] for m in codex_catalog(results["codex"])} == contexts
    models = json.loads(results["opencode"].stdout)["provider"]["strata"]["models"]
    assert {name: model["limit"]["context"] for name, model in models.items()} == contexts
    models = json.loads(results["pi"].stdout)["providers"]["strata"]["models"]
    assert {model["id"]: model["contextWindow"] for model in models} == contexts
    assert len(pi_settings(results["pi"])["compaction"]["modelOverrides"]) == 3


def test_the_named_model_is_loaded_for_its_context_and_another_gets_the_small_tasks():
    words = "Big:latest", "--small-model", "small"
    variables = variables_of(printed("claude", *words, others=UNLOADED).stdout)
    assert variables["ANTHROPIC_MODEL"] == variables["CLAUDE_CODE_SUBAGENT_MODEL"] == "a&b c"
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(FITTED_TOKENS)
    assert variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "small"
    settings = json.loads(printed("opencode", *words, others=UNLOADED).stdout)
    assert (settings["model"], settings["small_model"]) == ("strata/a&b c", "strata/small")
    assert "pi has no setting for a small model" in printed("pi", *words, others=UNLOADED).stderr


@pytest.mark.full_only
@pytest.mark.parametrize(("flags", "first"), [((), "b"), (("--models-default", "c"), "c")])
def test_a_real_routers_default_is_first_and_a_broken_model_left_out(tmp_path, flags, first):
    (folder := tmp_path / "models").mkdir()
    (folder / "a.gguf").write_bytes(b"GGUF")
    for name in "bc":
        shutil.copy(scripted(), folder / f"{name}.gguf")
    with launch(f"--models-dir={folder}", *flags, *EXACT, cache_dir=tmp_path / "cache") as router:
        catalog = codex_catalog(run("codex", "--url", router.url))
        props = router.http.get("/props", params={"model": first, "autoload": "false"}).json()
    assert (catalog[0]["slug"], {model["slug"] for model in catalog}) == (first, {"b", "c"})
    assert catalog[0]["context_window"] == props["default_generation_settings"]["n_ctx"]


@pytest.mark.parametrize("words", [["embedder"], ["--small-model", "other"]])
def test_a_model_that_is_not_served_is_refused_with_those_that_are(words):
    result = printed("claude", *words, others=UNLOADED)
    assert (result.exit_code, result.stdout) == (1, "false\n")
    assert f"does not serve {words[-1]}, only: a&b c, small, m" in result.stderr


def test_a_key_with_spaces_is_one_key():
    with listening() as mock, answering(mock):
        run("pi", "--port", str(mock.server_port), env={"STRATA_API_KEY": "correct horse,other"})
    assert mock.keys == ["correct horse"]


def test_a_name_is_text_in_every_format():
    assert variables_of(printed("claude", name=ODD_NAME).stdout)["ANTHROPIC_MODEL"] == ODD_NAME
    result = printed("codex", name=ODD_NAME)
    assert tomllib.loads(result.stdout)["model"] == codex_catalog(result)[0]["slug"] == ODD_NAME
    text = printed("opencode", name=ODD_NAME).stdout
    assert json.loads(text)["model"] == f"strata/{ODD_NAME}"
    assert "{env:" not in text
    assert "{file:" not in text
    result = printed("pi", "--api-key", "!a$b", name=ODD_NAME)
    provider = json.loads(result.stdout)["providers"]["strata"]
    assert provider["models"][0]["id"] == pi_settings(result)["defaultModel"] == ODD_NAME
    assert provider["apiKey"] == "$!a$$b"


@pytest.mark.parametrize(("name", "told"), [("m", "m"), ("m-claude-opus-4-6", "strata")])
def test_every_model_of_claude_codes_is_this_one(name, told):
    variables = variables_of(printed("claude", name=name).stdout)
    for family in ("HAIKU", "SONNET", "OPUS", "FABLE"):
        assert variables[f"ANTHROPIC_DEFAULT_{family}_MODEL"] == told
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
    assert variables["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] == "100000"
    assert variables["CLAUDE_CODE_DISABLE_1M_CONTEXT"] == "1"
    assert variables["CLAUDE_CODE_USE_BEDROCK"] == "0"


def test_windows_gets_powershell_unless_it_runs_git_bash(monkeypatch):
    monkeypatch.setattr("strata.cli.shells.sys", type("sys", (), {"platform": "win32"}))
    result = printed("claude", name='a"$é')
    spelt = "".join(f"$([char]::ConvertFromUtf32({code}))" for code in (34, 36, 233))
    assert f'$env:ANTHROPIC_MODEL = "a{spelt}"' in result.stdout.splitlines()
    assert "Invoke-Expression" in result.stderr
    assert printed("claude", statuses=[401]).stdout.startswith("throw ")
    monkeypatch.setenv("MSYSTEM", "MINGW64")
    assert printed("claude").stdout.startswith("export ")


def test_pi_can_turn_thinking_off():
    (model,) = json.loads(printed("pi").stdout)["providers"]["strata"]["models"]
    assert model["thinkingLevelMap"] == {"off": "none"}


def compacts_at(client, result, context):
    """By each client's own rule."""
    if client == "claude":
        return context - int(variables_of(result.stdout)["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) - 13000
    if client == "codex":
        return codex_catalog(result)[0]["auto_compact_token_limit"]
    if client == "opencode":
        model = json.loads(result.stdout)["provider"]["strata"]["models"]["m"]
        return context - model["limit"]["output"]
    compaction = pi_settings(result)["compaction"]["modelOverrides"]["strata/m"]
    assert 4 * compaction["keepRecentTokens"] < context - compaction["reserveTokens"]
    return context - compaction["reserveTokens"]


@pytest.mark.parametrize(
    ("client", "too_small", "advised", "least"),
    [
        ("claude", 32768, 49152, 40960),
        ("codex", 16384, 32768, 24576),
        ("opencode", 16384, 32768, 24576),
        ("pi", 16384, 32768, 20480),
    ],
)
def test_reserves_leave_room_to_work_or_there_is_a_warning(client, too_small, advised, least):
    result = printed(client, context=too_small)
    assert result.exit_code == 0
    assert f"holds {too_small}. Start the server with --ctx-size {advised} " in result.stderr
    assert "Warning" not in result.stdout
    for context in (least, advised, 65536, 262144):
        result = printed(client, context=context)
        assert "Warning" not in result.stderr
        threshold = compacts_at(client, result, context)
        assert CLIENTS[client].prompt_tokens + 8192 <= threshold <= context - 4096


@pytest.mark.parametrize("reason", [SHUTTING_DOWN, TOO_MANY_WAITING, "any other"])
def test_an_overload_has_the_words_that_agents_retry_on(reason):
    error = failure_of(OverloadedError(reason)).for_openai()["error"]
    assert error["message"] == f"service unavailable: {reason}"
