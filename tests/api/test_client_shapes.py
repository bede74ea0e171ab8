"""What recorded agents send, in small: each second round must read only its floor."""

import json

import pytest

from tests.api.wire import SCHEMA, TOOLS, body, counting_reads, floor_of, post, thought
from tests.support.agent import SLACK_TOKENS, call_text

CALL = thought(f"On it.\n\n{call_text('shell', command='ls')}")


@pytest.fixture
def at_floor(server):
    """Send a round, check what llama.cpp read for it, and return its prompt's text."""

    def send(protocol, request, **options):
        server.wait_idle()
        with counting_reads(server) as reads:
            reply = post(server, protocol, request | {"return_token_ids": True}, **options)
        ids = reply["prompt_token_ids"]
        assert reads[0] <= floor_of(server, ids) + SLACK_TOKENS < len(ids)
        return server.text_of(ids)

    return send


def first_round(server, protocol, request, reply=CALL):
    server.say(reply)
    return post(server, protocol, request)


def claude_system(version):
    lines = (f"x-anthropic-billing-header: cc_version={version};", "You are an agent.")
    return [
        {"type": "text", "text": line, "cache_control": {"type": "ephemeral"}} for line in lines
    ]


def test_claude_code_with_hidden_thinking_a_reminder_and_a_found_tool(server, at_floor):
    thinking = {"type": "adaptive", "display": "omitted"}
    request = body("messages", tools=TOOLS["messages"], system=claude_system(1), thinking=thinking)
    request["messages"].append({"role": "system", "content": "# Environment"})
    content = first_round(server, "messages", request)["content"]

    found = {"name": "CronList", "description": "Lists jobs.", "input_schema": SCHEMA}
    reference = {"type": "tool_reference", "tool_name": "CronList"}
    result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": [reference]}
    request["messages"] += [
        {"role": "assistant", "content": content},
        {"role": "user", "content": [result]},
        {"role": "system", "content": "A reminder."},
    ]
    request |= {
        "system": claude_system(2),
        "tools": [found | {"defer_loading": True}, *TOOLS["messages"]],
    }
    counted = server.http.post("/v1/messages/count_tokens?beta=true", json=request).json()
    prompt = at_floor("messages", request)
    assert prompt.index("Let me see.") < prompt.index("Lists jobs.") < prompt.index("A reminder.")
    assert "billing" not in prompt

    usage = post(server, "messages", request)["usage"]
    assert counted["input_tokens"] == usage["input_tokens"] + usage["cache_read_input_tokens"]


def test_a_prefill_is_continued_and_not_repeated(server):
    request = body("messages", return_token_ids=True)
    request["messages"].append({"role": "assistant", "content": "The answer is"})
    reply = first_round(server, "messages", request, " four.")
    assert server.text_of(reply["prompt_token_ids"]).endswith("The answer is")
    assert reply["content"] == [{"type": "text", "text": " four."}]


def test_codex_tools_come_back_as_declared_and_compaction_keeps_them(server, at_floor):
    tools = [
        {
            "type": "namespace",
            "name": "goals",
            "description": "Goals.",
            "tools": TOOLS["responses"],
        },
        {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
        {"type": "web_search"},
    ]
    request = body("responses", tools=tools, store=False)
    request["input"][:0] = [{"type": "message", "role": "developer", "content": t} for t in "AB"]
    patch = '*** Begin\n+"é"\n*** End'
    calls = f"{call_text('goals__shell', command='ls')}\n{call_text('apply_patch', input=patch)}"
    output = first_round(server, "responses", request, thought(calls))["output"]
    _, function, custom = output
    assert (function["type"], function["namespace"], function["name"]) == (
        "function_call",
        "goals",
        "shell",
    )
    assert (custom["type"], custom["name"], custom["input"]) == (
        "custom_tool_call",
        "apply_patch",
        patch,
    )

    request["input"] += [
        *output,
        {"type": "function_call_output", "call_id": function["call_id"], "output": "ok"},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "ok"},
    ]
    at_floor("responses", request)

    request["input"].append({"role": "user", "content": "Summarise."})
    header = {"x-codex-turn-metadata": json.dumps({"request_kind": "compaction"})}
    assert "<tools>" in at_floor("responses", request | {"tools": []}, headers=header)


def test_opencode_on_responses_returns_summaries_and_no_ids(server, at_floor):
    request = body("responses", tools=TOOLS["responses"], reasoning={"summary": "auto"})
    reasoning, message, call = first_round(server, "responses", request)["output"]
    request["input"] += [
        {key: reasoning[key] for key in ("type", "summary", "encrypted_content")},
        {"role": "assistant", "content": message["content"][0]["text"]},
        {key: call[key] for key in ("type", "call_id", "name", "arguments")},
        {"type": "function_call_output", "call_id": call["call_id"], "output": "ok"},
    ]
    assert "Let me see." in at_floor("responses", request)


def test_frameworks_on_chat_drop_reasoning_and_respace_arguments(server, at_floor):
    request = body("chat", tools=TOOLS["chat"])
    message = first_round(server, "chat", request)["choices"][0]["message"]
    del message["reasoning_content"]
    (call,) = message["tool_calls"]
    call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=1)
    request["messages"] += [message, {"role": "tool", "tool_call_id": call["id"], "content": "ok"}]
    assert "Let me see." in at_floor("chat", request)
