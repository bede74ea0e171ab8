"""`strata launch` and `strata connect`, with the real agents."""

import pytest

from tests.clients import launches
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
