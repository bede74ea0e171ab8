"""Anthropic's threads, through its SDK."""

import anthropic
import pytest

from strata.api.archive import Archive
from strata.request import Scope
from tests.api.wire import PATHS, TOOLS, body, counting_reads, floor_of, post, thought
from tests.support.agent import SLACK_TOKENS, call_text

HELLO = [{"role": "user", "content": "Hello"}]


@anthropic.beta_tool
def shell(command: str) -> str:
    """Run a command."""
    return f"ran {command}"


def prompt_of(server):
    return server.text_of(server.last.prompt_ids)


def going_on(server, reply, request, **fields):
    thread = {"type": "continue", "previous_message_id": reply["id"]}
    more = body("messages", "More", cache_salt=request["cache_salt"], thread=thread, max_tokens=1)
    return server.http.post(PATHS["messages"], json=more | fields)


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_reads_only_each_rounds_tail(server, claude, own, stream):
    for text in (call_text("shell", command="ls"), call_text("shell", command="pwd"), "Done."):
        server.say(thought(text))
    own |= {"system": "Be brief.", "thinking": {"type": "adaptive", "display": "omitted"}}
    runner = claude.beta.messages.tool_runner(
        max_tokens=200, messages=HELLO, tools=[shell], stream=stream, **own
    )
    with counting_reads(server) as reads:
        for step in runner:
            reply = step.get_final_message() if stream else step
            server.wait_idle()
            assert reads[-1] <= floor_of(server, server.last.prompt_ids.tolist()) + SLACK_TOKENS
    assert (len(reads), reply.content[-1].text) == (3, "Done.")
    for words in ("Run a command.", "Be brief.", "Hello", "Let me see.", "ran ls", "ran pwd"):
        assert words in prompt_of(server)
    scope = Scope("", own["extra_body"]["cache_salt"])
    assert len(Archive(server.service.records).history(scope, reply.id).messages) == 6


def test_the_sdk_replays_a_thread_that_is_lost(server, claude, own):
    thread = claude.beta.messages.thread(max_tokens=9, **own)
    server.say("First answer.")
    first = thread.send(*HELLO)
    assert server.service.records.delete_document(Scope("").key, first.id)
    thread.send({"role": "user", "content": "More"})
    assert all(words in prompt_of(server) for words in ("Hello", "First answer.", "More"))


def test_a_thread_keeps_a_prefill_and_changes_of_tools_but_no_cleared_message(server):
    request = body("messages", thread={"type": "create"}, tools=TOOLS["messages"], thinking=None)
    late = {"type": "tool_definition", "definition": {"name": "late", "input_schema": {}}}
    request["messages"] += [
        {"role": "system", "content": [{"type": "tool_addition", "tool": late}]},
        {"role": "system", "content": "A hint.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": "It is"},
    ]
    server.say(" four.")
    reply = post(server, "messages", request)
    assert "A hint." in prompt_of(server)
    choice = {"type": "tool", "name": "late"}
    assert going_on(server, reply, request, tool_choice=choice).status_code == 200
    assert "It is four." in prompt_of(server) and "A hint." not in prompt_of(server)


@pytest.mark.parametrize(
    ("first", "second"),
    [({"thread": None}, {}), ({"strata_checkpoint": False}, {}), ({}, {"cache_salt": "other"})],
)
def test_only_a_thread_that_was_kept_for_this_salt_is_found(server, first, second):
    request = body("messages", thread={"type": "create"}, max_tokens=1) | first
    refusal = going_on(server, post(server, "messages", request), request, **second)
    assert refusal.status_code == 404
    assert refusal.json()["error"]["details"] == {"error_code": "thread_not_found"}


def test_threads_and_responses_cannot_name_each_other(server):
    request = body("messages", thread={"type": "create"}, max_tokens=1)
    id, salt = post(server, "messages", request)["id"], request["cache_salt"]
    assert server.http.get(f"/v1/responses/{id}").status_code == 404
    chained = body("responses", previous_response_id=id, cache_salt=salt)
    assert server.http.post(PATHS["responses"], json=chained).status_code == 400
    response = post(server, "responses", body("responses", cache_salt=salt, max_output_tokens=1))
    assert going_on(server, response, request).status_code == 404
