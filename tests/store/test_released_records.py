"""`released/` holds records that released commits wrote: e3f1fdf in its folder, else f4a422e.

Each request goes on from two tool rounds there, with the reasoning dropped, and comes with the
token ids that the same commit made of it. Records belong to a vocabulary, so f4a422e has a folder
for each of the scripted model's. Never write these files anew.
"""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.agent import Agent, call_text, forgetful, narrow, results, thought
from tests.support.assets import SMOLLM2, SMOLLM3, template_path
from tests.support.programs import needs_hub
from tests.support.protocols import CHAT
from tests.support.server import serve

RELEASED = Path(__file__).with_name("released")
VOCABULARIES = {"starcoder": "starcoder", "smollm2": SMOLLM2, "e3f1fdf": "starcoder"}


@contextmanager
def serve_released(name, folder, **settings):
    """Gives the server, and the requests by name."""
    if VOCABULARIES[name] == SMOLLM2:
        needs_hub(SMOLLM2)
    shutil.copy(RELEASED / name / "records.sqlite3", folder)
    model = narrow(vocabulary=VOCABULARIES[name])
    with serve(model, cache_dir=folder, cache_disk_mib=64, ctx_size=4096, **settings) as server:
        yield server, json.loads((RELEASED / name / "requests.json").read_text())


@pytest.fixture(scope="module", params=VOCABULARIES)
def released(request, tmp_path_factory):
    with serve_released(request.param, tmp_path_factory.mktemp("cache")) as served:
        yield served


def prompt_ids(server, request):
    response = server.http.post(request["path"], json=request["body"])
    assert response.status_code == 200, response.text
    return server.last.prompt_ids.tolist()


@pytest.mark.parametrize("name", ["chat", "messages", "responses", "stored response"])
def test_turns_are_continued_with_the_same_ids(released, name):
    server, requests = released
    ids = prompt_ids(server, requests[name])
    assert ids == requests[name]["prompt_ids"]
    assert "Plan number 1." in server.text_of(ids)


def test_a_tool_loop_on_them_reads_only_its_new_tokens(released):
    server, requests = released
    agent, body = Agent(server), requests["chat"]["body"] | {"max_tokens": None}
    first = agent.send(body, say=thought("Once more.", call_text("grep", pattern="x")))
    new = [forgetful(first.turn), *results(first.turn)]
    body |= {"messages": body["messages"] + CHAT.body(new, ())["messages"], "max_tokens": 1}
    second = agent.send(body, messages=new)
    second.assert_floor()
    assert second.prompt_ids[: len(first.prompt_ids)] == requests["chat"]["prompt_ids"]


@pytest.mark.parametrize(
    ("folder", "name", "template", "own_words"),
    [
        ("starcoder", "corrected", "lists-tools-only", "A call looks like this"),
        ("smollm2", "smollm3", SMOLLM3, "For each function call, return a json object"),
    ],
    ids=["starcoder", "smollm2"],
)
def test_under_a_corrected_prompt_turns_are_known_but_withhold_their_reasoning(
    tmp_path, folder, name, template, own_words
):
    if template == SMOLLM3:
        needs_hub(template)
    file = template_path(template)
    with serve_released(folder, tmp_path, chat_template_file=file) as (server, requests):
        prompt = server.text_of(prompt_ids(server, requests[name]))
        assert server.last.report.match == "edited-history"
    assert own_words in prompt
    assert "To call a tool, write" not in prompt
    # The history's hash covers the prompt's form, so it cannot show that nothing was redacted.
    assert "Plan number" not in prompt
