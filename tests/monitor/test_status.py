"""`/strata/requests` and `/metrics`."""

import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from strata.errors import OverloadedError
from tests.cli.loop import ToolLoop
from tests.support.agent import GREP, WRITE_FILE
from tests.support.assets import ROOT, scripted
from tests.support.protocols import CHAT, PROTOCOLS, RESPONSES, user
from tests.support.server import serve

SECRET_TOOL = GREP | {"name": "swordfish"}


@pytest.fixture
def server():
    with serve(scripted(), api_keys=("ann", "bob"), ctx_size=2048, explain_text=True) as server:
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


def test_no_list_or_log_gives_an_id_that_opens_a_response(server, caplog):
    caplog.set_level(logging.INFO, "strata")
    id = server.http.post(RESPONSES.path, json={"input": "Hi", "max_output_tokens": 2}).json()["id"]
    wrong_salt = {"input": "And?", "previous_response_id": id, "cache_salt": "other"}
    assert server.http.post(RESPONSES.path, json=wrong_salt).status_code == 400
    assert server.http.post(f"{RESPONSES.path}/{id}/nothing").status_code == 404

    unknown_route, answered = listed(server, "ann").json()["requests"]
    assert id.startswith(f"resp_{answered['id']}") and unknown_route["refused"] == "not_found"
    assert server.http.get(f"{RESPONSES.path}/resp_{answered['id']}").status_code == 404
    salted = listed(server, "ann", cache_salt="other")
    assert "not found" in salted.json()["requests"][0]["error"]
    shown = listed(server, "ann"), salted, server.http.get("/metrics"), caplog
    assert all(id.removeprefix("resp_") not in each.text for each in shown)


def edit_with_secrets(server, **fields):
    """A variant of a known conversation, whose row would name a tool and quote the prompt."""
    messages = ToolLoop(0).messages
    server.http.post(RESPONSES.path, json=RESPONSES.body(messages, [WRITE_FILE], max_tokens=1))
    body = RESPONSES.body(messages, [SECRET_TOOL, WRITE_FILE]) | {"swordfish_level": 1} | fields
    return server.http.post(RESPONSES.path, json=body).json()


def test_a_deleted_response_leaves_no_text_in_the_list(server):
    id = edit_with_secrets(server, store=True)["id"]
    assert all(
        text in listed(server, "ann").text for text in ("swordfish", "write_file", "excerpt")
    )
    assert server.http.delete(f"{RESPONSES.path}/{id}").is_success
    assert not re.search("swordfish|write_file|excerpt", listed(server, "ann").text)
    assert listed(server, "ann").json()["requests"][0]["report"]["misses"][0]["cause"] == "changed"


def test_a_one_off_leaves_no_text_in_the_list_or_the_log(server, caplog):
    caplog.set_level(logging.INFO, "strata")
    edit_with_secrets(server, strata_checkpoint=False)
    bad = {"messages": [{"role": "swordfish"}], "strata_checkpoint": False}
    assert server.http.post(CHAT.path, json=bad).status_code == 400
    assert not re.search("swordfish|write_file|excerpt", listed(server, "ann").text)
    assert len(listed(server, "ann").json()["requests"]) == 3
    assert "miss=changed" in caplog.text and not re.search("swordfish|write_file", caplog.text)


def test_each_refusal_is_one_row_and_is_counted_by_cause(server, monkeypatch):
    def full(job):
        raise OverloadedError("the queue is full")

    monkeypatch.setattr(server.service.engine, "submit", full)
    for protocol in PROTOCOLS:
        for text in ("word " * 3000, "Hi"):
            body = protocol.body([user(text)], []) | {"cache_salt": protocol.path}
            server.http.post(protocol.path, json=body)
        overloaded, overflow = listed(server, "ann", cache_salt=protocol.path).json()["requests"]
        assert (overloaded["refused"], overflow["refused"]) == ("overloaded", "context_overflow")
        assert f"{overflow['prompt_tokens']} tokens" in overflow["error"]
        assert overflow["state"] == "failed" and overflow["route"] in protocol.path
    server.http.post(CHAT.path, content=b"{")
    server.http.post(CHAT.path, headers={"x-api-key": "eve"})
    listed(server, "eve")
    (invalid,) = listed(server, "ann").json()["requests"]
    assert "not valid JSON" in invalid["error"] and listed(server, "bob").json()["requests"] == []

    counts = re.findall(
        r'refused_requests_total{cause="(.*)"} (\d+)', server.http.get("/metrics").text
    )
    expected = {
        "context_overflow": "3",
        "overloaded": "3",
        "invalid_request": "1",
        "unauthorized": "1",
    }
    assert dict(counts) == expected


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
