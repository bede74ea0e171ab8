"""Whether the prompt leads a trained model to call a tool of its own accord, and to answer well."""

import json

import pytest

from tests.support.agent import Agent
from tests.support.protocols import user
from tests.trained.smollm3 import serve_without_flags

READ = {
    "name": "read",
    "description": "Read a file.",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string", "description": "The file's path."}},
        "required": ["path"],
    },
}
TASKS = {
    "What is in a.ini?": "a.ini",
    "Show me the contents of README.md.": "README.md",
    "Which port does config.yaml set?": "config.yaml",
    "Read src/main.py and tell me what it does.": "src/main.py",
}
PLAIN = {"temperature": 0, "reasoning_effort": "none"}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with serve_without_flags(tmp_path_factory.mktemp("cache")) as server:
        yield Agent(server)


def test_plain_tasks_start_with_a_call(agent):
    called = []
    for task, path in TASKS.items():
        answer = agent.ask([user(task)], [READ], max_tokens=60, extra=PLAIN)
        turn = answer.turn
        print(task, turn)
        assert not turn.reasoning
        whole = turn.calls if answer.stop == "calls" else ()
        calls = [(call.name, json.loads(call.arguments)) for call in whole]
        called.append(not turn.text and calls == [("read", {"path": path})])
    assert sum(called) >= 3, called


def test_an_answer_follows_what_its_schema_says_the_keys_mean(agent):
    """The grammar gives only the keys, which tell the model nothing here."""
    meanings = {"a": "The country's capital", "b": "The country's currency"}
    properties = {key: {"type": "string", "description": text} for key, text in meanings.items()}
    schema = {"properties": properties, "required": [*meanings], "additionalProperties": False}
    fields = PLAIN | {"json_schema": {"type": "object"} | schema}
    answer = json.loads(agent.ask([user("Japan.")], [], max_tokens=40, extra=fields).turn.text)
    assert "Tokyo" in answer["a"]
    assert "yen" in answer["b"].lower()
