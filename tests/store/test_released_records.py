"""`released/` holds the records that commit f4a422e wrote, on llama-cpp-python 0.3.36.

Each request goes on from two tool rounds there, with the reasoning dropped, and comes with the
token ids that the same commit made of it. Never write these files anew.
"""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.assets import SMOLLM3, scripted, template_path
from tests.support.server import serve

RELEASED = Path(__file__).with_name("released")
REQUESTS = json.loads((RELEASED / "requests.json").read_text())


@contextmanager
def serve_released(folder, **settings):
    shutil.copy(RELEASED / "records.sqlite3", folder)
    with serve(scripted(), cache_dir=folder, cache_disk_mib=64, ctx_size=4096, **settings) as s:
        yield s


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_released(tmp_path_factory.mktemp("cache")) as server:
        yield server


def prompt_ids(server, request):
    response = server.http.post(request["path"], json=request["body"])
    assert response.status_code == 200, response.text
    return server.last.prompt_ids.tolist()


@pytest.mark.parametrize("name", ["chat", "messages", "responses", "stored response"])
def test_turns_are_continued_with_the_same_ids(server, name):
    ids = prompt_ids(server, REQUESTS[name])
    assert ids == REQUESTS[name]["prompt_ids"]
    assert "Plan number 1." in server.text_of(ids)


def test_under_a_corrected_prompt_turns_give_back_their_reasoning(tmp_path):
    with serve_released(tmp_path, chat_template_file=template_path(SMOLLM3)) as server:
        prompt = server.text_of(prompt_ids(server, REQUESTS["smollm3"]))
    assert "For each function call, return a json object" in prompt
    assert "To call a tool, write" not in prompt
    assert "Plan number 0." in prompt and "Plan number 1." in prompt
