"""Every template of llama.cpp's serves a chat and a tool round, as docs/models.md says."""

import json
import re
from itertools import product

import pytest

from strata.dialects.dialect import thinking_is_open
from strata.dialects.spelling import example_call
from strata.errors import StartupError
from strata.template.format import UNREADABLE
from tests.support.agent import results
from tests.support.assets import ROOT, SMOLLM3, template_names
from tests.support.programs import needs_hub
from tests.support.protocols import Call, Result, Turn, system, user
from tests.support.sweeps import sweep
from tests.template.dry import DryAgent, DryServer
from tests.template.rig import Reference

START = [system("Be brief."), user("Write the notes.")]
TOOL = {"name": "tool_name", "description": "Does a thing.", "parameters": {"type": "object"}}
KEY = {"type": "string", "description": "A key."}
ODD_PROPERTIES = [
    {},
    True,
    {"type": ["string", "null"]},
    {"type": "array"},
    {"type": "array", "items": {}},
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "object"},
    {"type": "object", "additionalProperties": True},
    {"$ref": "#/$defs/a"},
    {"anyOf": [{"type": "integer"}, {"enum": [1, None]}], "default": 1},
    {"oneOf": [{"const": 1}, {"type": "string"}], "default": 1},
    {"type": "integer", "enum": [1, 2], "default": 1},
]


def rows_naming(name, heading):
    """Of the table under a heading of docs/models.md."""
    section = (ROOT / "docs/models.md").read_text().partition(f"## {heading}\n")[2]
    lines = section.partition("\n#")[0].splitlines()
    return [line for line in lines if re.search(rf"[|,] `{re.escape(name)}`(,| \|$)", line)]


def documented(name):
    """The words that start the template's row in the docs' table."""
    [row] = rows_naming(name, "Templates")
    return row.split("|")[1].strip(" `")


def assert_own_words(server, name):
    """Where a template lists tools, a first request is its own rendering, or the docs say why."""
    tools = [TOOL | {"parameters": {"type": "object", "properties": {"key": KEY}}}]
    is_listed = bool(rows_naming(name, "A first request")) or documented(name) == "Unknown syntax"
    for messages in (START[1:], START):
        own = Reference(server, name).render(messages, tools=tools)
        if TOOL["description"] not in own:
            return
        assert (DryAgent(server).ask(messages, tools).prompt != own) == is_listed


def assert_chat_and_tool_round(agent, dialect):
    opening = agent.ask(START, []).prompt
    closing = dialect.thinking.closing if thinking_is_open(dialect, opening) else ""
    chat = agent.ask(START, [], say=closing + dialect.text_header + "Hello there.")
    assert chat.turn.text.strip() == "Hello there."
    assert all(message.text in chat.prompt for message in START)
    called = agent.ask(START, [TOOL], say=closing + example_call(dialect.calls))
    assert TOOL["description"] in called.prompt
    assert [json.loads(call.arguments) for call in called.turn.calls] == [{"key": "value"}]
    after = agent.ask([*START, called.turn, *results(called.turn)], [TOOL])
    assert "done 0" in after.prompt.rpartition("value")[2]
    assert after.misses == []


def odd_requests():
    """Any order of roles, and schemas that templates do not expect."""
    calls = tuple(Call(f"call_{n}", TOOL["name"], "{}") for n in range(2))
    round = [Turn("Aside.", calls), *(Result(call.id, "Result.") for call in calls)]
    pieces = [[system("System.")], [user("User.")], [Turn("Answer.")], round]
    for order in product(*[pieces] * sweep(2, 3), [pieces[1], round]):
        yield [message for piece in order for message in piece], [TOOL]
    for odd in ODD_PROPERTIES:
        yield START, [TOOL | {"parameters": {"type": "object", "properties": {"a": odd}}}]


# llama.cpp's copy of SmolLM3's template knows no tools.
@pytest.mark.parametrize("name", [*template_names(), SMOLLM3])
def test_it_serves_or_is_refused(name):
    if name == SMOLLM3:
        needs_hub(name)
    try:
        server = DryServer(name)
    except StartupError as error:
        assert "the chat template" in str(error)
        assert documented(name) == "Refused"
        return
    dialect, is_unknown = server.format.dialect, server.format.warning == UNREADABLE
    assert documented(name) == ("Unknown syntax" if is_unknown else dialect.name)
    assert_own_words(server, name)
    assert_chat_and_tool_round(DryAgent(server), dialect)
    for messages, tools in odd_requests():
        assert DryAgent(server).ask(messages, tools).prompt_ids
