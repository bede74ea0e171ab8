"""The real agents, configured by `strata connect`, with an empty home and no network."""

import json
import subprocess
import sys

import pytest

from strata.cli.recipes import CLIENTS
from tests.clients import install
from tests.clients.session import IDLE_TIMEOUT_MS, TOOL_ROUNDS, isolated
from tests.support.agent import SLACK_TOKENS, call_text
from tests.support.assets import ROOT, scripted
from tests.support.images import noise, seeing

# Each one's shell tool, and its parameter.
SHELLS = {
    "claude": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "opencode": ("bash", "command"),
    "pi": ("bash", "command"),
}
VIEWERS = {
    "claude": ("Read", "file_path"),
    "codex": ("view_image", "path"),
    "opencode": ("read", "filePath"),
    "pi": ("read", "path"),
}


def session(client, folder, *options, tools=SHELLS, argument="echo marker{}"):
    tool, parameter = tools[client]
    call = call_text(tool, **{parameter: argument})
    call = call.removeprefix("<tool_call>").removesuffix("</tool_call>")
    model = scripted("hybrid", call=call, think_tokens=4, call_tokens=2, width=128)
    arguments = [client, model, install.executable(client), install.node_folder(client), folder]
    module = [sys.executable, "-m", "tests.clients.session"]
    subprocess.run(isolated(*module, *arguments, *options), cwd=ROOT, check=True)
    outcome = json.loads((folder / "outcome.json").read_text())
    assert outcome["status"] == 0, outcome["output"]
    return outcome["rounds"]


@pytest.mark.parametrize("client", SHELLS)
def test_tool_rounds_read_the_floor(client, tmp_path):
    rounds = session(client, tmp_path)
    assert [len(entry["results"]) for entry in rounds] == list(range(TOOL_ROUNDS + 1))
    assert all("marker" in result for result in rounds[-1]["results"])
    assert 0.7 < rounds[0]["prompt"] / CLIENTS[client].prompt_tokens < 1.2
    for entry in rounds[1:]:
        assert entry["read"] <= entry["floor"] + SLACK_TOKENS < rounds[0]["read"]


@pytest.mark.parametrize("client", VIEWERS)
def test_an_image_from_a_tool_reaches_the_model_and_is_read_once(client, tmp_path):
    (tmp_path / "home/project").mkdir(parents=True)
    noise(0).save(tmp_path / "home/project/shot.png")
    projector = seeing("hybrid", width=128)[1]["mmproj"]
    rounds = session(client, tmp_path, projector, tools=VIEWERS, argument="shot.png")
    assert rounds[0]["cells"] == 0 < rounds[1]["cells"] <= rounds[-1]["cells"]
    assert len(rounds) == TOOL_ROUNDS + 1
    assert all(entry["read"] <= entry["floor"] + SLACK_TOKENS for entry in rounds[1:])


@pytest.mark.parametrize("client", ["claude", "codex"])
def test_heartbeats_hold_an_impatient_client_through_a_slow_read(client, tmp_path):
    (only,) = session(client, tmp_path, "slow")
    assert only["first_token_seconds"] > 2 * IDLE_TIMEOUT_MS / 1000
