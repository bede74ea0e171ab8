"""`/strata/requests` and `/metrics`."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.loop import ToolLoop
from tests.support.assets import ROOT, scripted
from tests.support.protocols import CHAT, user
from tests.support.server import serve


@pytest.fixture
def server():
    with serve(scripted(), api_keys=("ann", "bob")) as server:
        server.http.headers["x-api-key"] = "ann"
        yield server


def listed(server, key, **query):
    return server.http.get("/strata/requests", params=query, headers={"x-api-key": key})


def test_a_list_has_only_the_callers_key_and_salt(server):
    plain = server.http.post(CHAT.path, json=ToolLoop(0).body()).json()
    server.http.post(CHAT.path, json=ToolLoop(0).body() | {"cache_salt": "é&x", "max_tokens": 2})

    (mine,) = listed(server, "ann").json()["requests"]
    assert mine["report"]["new_tokens"] == plain["usage"]["prompt_tokens"]
    assert (mine["state"], mine["calls"]) == ("finished", ["write_file"])
    (salted,) = listed(server, "ann", cache_salt="é&x").json()["requests"]
    assert salted["stop_reason"] == "length"
    assert listed(server, "bob").json()["requests"] == []
    assert listed(server, "bob", cache_salt="é&x").json()["requests"] == []
    assert listed(server, "eve").status_code == 401


def test_only_the_pages_own_files_are_open(server):
    del server.http.headers["x-api-key"]
    statuses = {"/": 200, "/static/page.js": 200, "/static/..%2Fstatus.py": 404, "/metrics": 401}
    assert {path: server.http.get(path).status_code for path in statuses} == statuses


def test_metrics_add_up_to_what_llama_cpp_evaluated(server):
    loop = ToolLoop(0)
    loop.play(server)
    loop.play(server)
    loop.messages[1] = user("Something else.")
    loop.play(server)
    server.wait_idle()

    text = server.http.get("/metrics").text
    families = list(text_string_to_metric_families(text))
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    read, replied = values["strata_read_tokens_total",], values["strata_reply_tokens_total",]
    # A reply's last token is never evaluated.
    assert read + replied - 3 == server.decoded_tokens
    prompts = sum(reply["usage"]["prompt_tokens"] for reply in loop.replies)
    assert values["strata_cached_tokens_total",] == prompts - read
    reread = loop.replies[-1]["strata"]["reread_tokens"]
    assert values["strata_reread_tokens_total",] == reread
    assert values["strata_miss_tokens_total", "changed"] > 0
    assert values["strata_requests_total", "tool_calls", "chat"] == 3
    assert values["strata_time_to_first_token_seconds_count",] == 3
    assert values["strata_cache_bytes", "ram"] > 0
    assert values["strata_queued_requests",] == 0

    page = (ROOT / "docs/operations.md").read_text()
    assert all(f.name in page for f in families if not f.name.endswith("_created"))
