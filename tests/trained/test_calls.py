"""Whether the prompt leads a trained model to call a tool of its own accord."""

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
