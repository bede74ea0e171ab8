"""The real agents, run by `strata launch`, with an empty home and no network."""

import pytest

from strata.cli.recipes import CLIENTS
from tests.clients import session
from tests.clients.agents import isolated
from tests.support.agent import SLACK_TOKENS, call_text
from tests.support.assets import scripted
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


def model(client, tools=SHELLS, argument="seq 1000 1170; echo marker{}", call_tokens=2):
    """Its command prints about 870 tokens, the median of a round in published traces of agents."""
    tool, parameter = tools[client]
    call = call_text(tool, **{parameter: argument})
    call = call.removeprefix("<tool_call>").removesuffix("</tool_call>")
    sizes = {"think_tokens": 4, "call_tokens": call_tokens, "width": 128}
    # With the small vocabulary, the agents' prompts would be far longer than they really are.
    return scripted("hybrid", call=call, vocabulary="starcoder", **sizes)


def rounds_of(requests, count):
    """Those of the tool loop, each with one more result than the last."""
    rounds = [entry for entry in requests if entry["has_tools"]]
    assert [len(entry["results"]) for entry in rounds] == list(range(count + 1))
    return rounds


@pytest.mark.parametrize("client", SHELLS)
def test_ten_tool_rounds_read_the_floor_and_need_no_compaction(client, tmp_path):
    requests = isolated(session.tool_loop, client, tmp_path, model(client), 10)
    rounds = rounds_of(requests, 10)
    print([(entry["prompt"], entry["read"]) for entry in requests])
    assert all("1170\nmarker" in result for result in rounds[-1]["results"])
    # At most a title comes besides, and before any result.
    assert all(entry["has_tools"] for entry in requests[2:])
    assert 0.7 < rounds[0]["prompt"] / CLIENTS[client].prompt_tokens < 1.2
    for entry in rounds[1:]:
        assert entry["read"] <= entry["floor"] + SLACK_TOKENS < rounds[0]["read"]


@pytest.mark.parametrize("client", VIEWERS)
def test_an_image_from_a_tool_reaches_the_model_and_is_read_once(client, tmp_path):
    (tmp_path / "home/project").mkdir(parents=True)
    noise(0).save(tmp_path / "home/project/shot.png")
    projector = seeing("hybrid", width=128)[1]["mmproj"]
    viewing = model(client, VIEWERS, "shot.png")
    rounds = rounds_of(isolated(session.tool_loop, client, tmp_path, viewing, 3, projector), 3)
    assert rounds[0]["cells"] == 0 < rounds[1]["cells"] <= rounds[-1]["cells"]
    assert all(entry["read"] <= entry["floor"] + SLACK_TOKENS for entry in rounds[1:])


@pytest.mark.parametrize("client", ["claude", "codex"])
def test_heartbeats_hold_an_impatient_client_through_a_slow_prefill(client, tmp_path):
    (only,) = rounds_of(isolated(session.slow_prefill, client, tmp_path, model(client)), 0)
    assert only["first_token_seconds"] > 2 * session.IDLE_TIMEOUT_MS / 1000


@pytest.mark.parametrize("client", SHELLS)
def test_a_sigterm_in_mid_call_is_retried_after_the_restart(client, tmp_path):
    models = model(client), model(client, call_tokens=60)
    requests = isolated(session.restart, client, tmp_path, *models)
    retry, (*cut_off, result) = (entry["results"] for entry in requests if entry["has_tools"])
    assert retry == []
    # opencode keeps the call that was cut off in its history, without running it.
    assert cut_off == (["Tool execution aborted"] if client == "opencode" else [])
    assert "1170\nmarker" in result


@pytest.mark.parametrize("client", SHELLS)
def test_a_full_queue_is_retried(client, tmp_path):
    refusals, requests = isolated(session.full_queue, client, tmp_path, model(client))
    assert refusals > 1
    assert "1170\nmarker" in rounds_of(requests, 1)[1]["results"][0]


@pytest.mark.parametrize("alias", ["m", "m-claude-opus-4-6"])
def test_every_model_of_claude_codes_has_the_real_context(alias, tmp_path):
    names = ["default", "best", "haiku", "sonnet", "sonnet[1m]", "opus", "opusplan", "fable"]
    names += ["claude-opus-4-6"]
    names = names if alias == "m" else ["sonnet"]
    reports = isolated(session.contexts, "claude", tmp_path, model("claude"), alias, names)
    assert reports == dict.fromkeys(names, "49.2k")
