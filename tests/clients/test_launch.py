"""`strata launch` and `strata connect`, with the real agents."""

import re

import pytest

from tests.clients import install, launches
from tests.clients.agents import isolated
from tests.clients.test_agents import SHELLS, model

COMMAND = 'echo "own $OWN marker{}"'


@pytest.mark.parametrize("client", SHELLS)
def test_one_command_runs_a_tool_loop_and_leaves_only_saved_state(client, tmp_path):
    seen = isolated(launches.from_nothing, client, tmp_path, model(client, argument=COMMAND))
    print(seen["output"])
    assert " loading " in seen["output"]
    assert "metadata" not in seen["output"]
    assert seen["log"].partition("answers after")[2].count("own  marker") == 2
    assert seen["log"].endswith(" stopped\n")
    assert len(seen["saved"]) > 1


@pytest.mark.parametrize("client", SHELLS)
def test_two_launches_share_a_server_and_leave_no_process(client, tmp_path):
    # Under an older Node.js, Codex is its own launcher's child, and outlives a SIGKILL of that.
    node = install.node_folder("pi")
    log = isolated(launches.two_at_once, client, tmp_path, model(client, argument=COMMAND), node)
    assert (log.count(" serving "), log.endswith(" stopped\n")) == (1, True)


@pytest.mark.parametrize("client", SHELLS)
def test_the_users_own_settings_stay_and_apply(client, tmp_path):
    seen = isolated(launches.with_own_settings, client, tmp_path, model(client, argument=COMMAND))
    assert seen["changed"] == []
    assert "own setting marker" in seen["results"][0]
    assert launches.RULE in seen["prompt"]
    if client in launches.LISTINGS:
        assert "theirs" in seen["listing"]


@pytest.mark.parametrize("client", SHELLS)
def test_what_connect_prints_is_enough(client, tmp_path):
    seen = isolated(launches.by_hand, client, tmp_path, model(client, argument=COMMAND))
    assert "own  marker" in seen["results"][0]
    assert "metadata" not in seen["output"]


def test_opencode_gets_its_title_from_the_small_model(tmp_path):
    log = isolated(launches.small_tasks, "opencode", tmp_path, model("opencode", argument=COMMAND))
    assert "scripted-hybrid answers after" in log
    assert sorted(re.findall(r'model="(.*?)"', log)) == [*["scripted-hybrid"] * 3, "small"]


@pytest.mark.parametrize("names", [["large", "small"], ["large"]], ids=["router", "alone"])
def test_pis_own_llama_cpp_provider_finds_and_uses_the_models(names, tmp_path):
    scripted = model("pi", argument=COMMAND)
    listing, log = isolated(launches.built_in_provider, "pi", tmp_path, scripted, len(names) > 1)
    print(listing, log)
    assert re.findall(r"^llama\.cpp +(\S+) .*32\.8K", listing, re.MULTILINE) == names
    assert re.findall(r"(\S+) answers after .*marker", log) == names
