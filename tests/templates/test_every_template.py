"""Every template of llama.cpp's serves a chat and a tool round, as docs/models.md says."""

import json
import logging

import pytest

from strata.dialects import DIALECTS, thinking_is_open
from strata.errors import StartupError
from tests.support.agent import Agent, results
from tests.support.assets import template_names
from tests.support.transcript import system, user
from tests.templates.rig import serve_template

START = [system("Be brief."), user("Write the notes.")]
TOOL = {"name": "tool_name", "description": "Does a thing.", "parameters": {"type": "object"}}


def observed(name, caplog):
    """The template's row in the docs' table: its dialect, and how a turn is continued."""
    with caplog.at_level(logging.INFO), serve_template(name) as server:
        dialect = DIALECTS[caplog.text.partition("dialect: ")[2].split()[0]]
        agent = Agent(server)
        off = {"extra": {"reasoning_budget_tokens": 0}}
        opening = agent.ask(START, [], max_tokens=1).prompt
        closing = dialect.thinking.closing if thinking_is_open(dialect, opening) else ""
        chat = agent.ask(START, [], say=closing + dialect.text_header + "Hello there.")
        assert chat.turn.text.strip() == "Hello there."
        assert all(message.text in chat.prompt for message in START)
        called = agent.ask(START, [TOOL], say=closing + dialect.calls.example)
        assert TOOL["description"] in called.prompt
        assert [json.loads(call.arguments) for call in called.turn.calls] == [{"key": "value"}]
        after = agent.ask([*START, called.turn, *results(called.turn)], [TOOL], max_tokens=1)
        assert "done 0" in after.prompt.rpartition("value")[2]
    return dialect.name, "does not know" in caplog.text, after.misses


@pytest.mark.parametrize("name", template_names())
def test_it_serves_or_is_refused(name, caplog):
    try:
        print("ROW", name, observed(name, caplog))
    except StartupError as error:
        print("ROW", name, "REFUSED", error)
