import json
import socket
import tomllib

import pytest
from click.testing import CliRunner

from strata.cli.connect import RECIPES, connect


def run(*arguments):
    return CliRunner().invoke(connect, arguments)


@pytest.mark.parametrize("client", RECIPES)
def test_every_client_gets_the_address_key_and_real_context_size(server, client):
    result = run(client, "--url", f"{server.url}/v1/", "--api-key", "sesame")
    assert server.url in result.stdout
    assert "sesame" in result.stdout
    assert str(server.service.context_tokens) in result.output


def test_standard_output_is_the_file_alone(server):
    port = server.url.rpartition(":")[2]
    assert tomllib.loads(run("codex", "--port", port).stdout)["model"] == server.service.model_name
    assert json.loads(run("opencode", "--port", port).stdout)["enabled_providers"] == ["strata"]


def test_pi_can_turn_thinking_off(server):
    (model,) = json.loads(run("pi", "--url", server.url).stdout)["providers"]["strata"]["models"]
    assert model["thinkingLevelMap"] == {"off": "none"}


@pytest.mark.parametrize(("client", "warns"), [("claude", True), ("codex", True), ("pi", False)])
def test_a_context_too_small_for_the_clients_own_prompt_gets_a_warning(server, client, warns):
    result = run(client, "--url", server.url)
    assert result.exit_code == 0
    assert ("the context holds 4096. Start the server with --ctx-size" in result.stderr) == warns
    assert "Warning" not in result.stdout


def test_no_server_is_one_clear_line():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        result = run("claude", "--port", str(silent.getsockname()[1]))
    assert result.exit_code == 1
    assert result.stderr.count("\n") == 1
    assert "no server answers" in result.stderr
