"""Whether the prompt leads a trained model to call a tool of its own accord, and to answer well."""

import json

import pytest

from tests.support.agent import Agent
from tests.support.protocols import RESPONSES, Call, Result, Turn, user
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


def test_a_result_is_not_taken_for_the_missing_one_before_it(agent):
    task = user(
        "Read a.ini and b.ini with the read tool. Then say for each file which port it sets."
    )
    calls = tuple(Call(name, "read", json.dumps({"path": f"{name}.ini"})) for name in "ab")
    history = [task, Turn(calls=calls), Result("b", "port = 7351")]
    text = agent.ask(history, [READ], max_tokens=45, extra=PLAIN).turn.text
    (line,) = (line for line in text.splitlines() if "7351" in line)
    assert "b.ini" in line and "a.ini" not in line


def test_a_compaction_keeps_what_was_found_and_leaves_out_the_request_for_it(agent):
    calls = tuple(Call(name, "read", json.dumps({"path": f"{name}.ini"})) for name in "ab")
    history = [user("Which ports do a.ini and b.ini set?"), Turn(calls=calls)]
    history += [Result("a", "port = 9090"), Result("b", "port = 7351")]
    history.append(Turn("a.ini sets 9090, and b.ini sets 7351."))
    body = Agent(agent.server, RESPONSES).body(history, [READ], max_tokens=200, extra=PLAIN)
    item = agent.server.http.post("/v1/responses/compact", json=body).json()["output"][-1]
    summary = item["encrypted_content"]
    assert all(word in summary for word in ("a.ini", "9090", "b.ini", "7351")), summary
    assert "write a summary" not in summary
