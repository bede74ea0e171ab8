"""Bodies to requests, without a model."""

import json
import math

import pytest
from msgspec.structs import replace

from strata.errors import InvalidRequestError
from strata.request import JsonOutput, Message, Scope, Tool, ToolCall, ToolChoice
from tests.api.wire import PATHS, SCHEMA, TOOLS, body, parse

each_protocol = pytest.mark.parametrize("protocol", PATHS)


def blocks(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


ONE_CONVERSATION = {
    "chat": {
        "tools": [*TOOLS["chat"], {"type": "function", "function": {"name": "now"}}],
        "messages": [
            {"role": "developer", "content": blocks("Be", "brief")},
            {"role": "user", "content": "List"},
            {
                "role": "assistant",
                "content": blocks("On ", "it"),
                "reasoning": "Hm",
                "tool_calls": [{"id": "c", "function": {"name": "shell", "arguments": '{"a":1}'}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": blocks("x", "y")},
            {"role": "user", "content": "Thanks"},
        ],
    },
    "messages": {
        "tools": [*TOOLS["messages"], {"name": "now", "input_schema": {}}],
        "system": blocks("Be", "brief"),
        "messages": [
            {"role": "user", "content": blocks("List")},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "EuYBCkQ="},
                    *blocks("On "),
                    {"type": "tool_use", "id": "c", "name": "shell", "input": {"a": 1}},
                    *blocks("it"),
                ],
            },
            {
                "role": "user",
                "content": [
                    *blocks("Thanks"),
                    {"type": "tool_result", "tool_use_id": "c", "content": blocks("x", "y")},
                ],
            },
        ],
    },
    "responses": {
        "tools": [*TOOLS["responses"], {"type": "function", "name": "now", "parameters": None}],
        "instructions": "Be\n\nbrief",
        "input": [
            {"role": "user", "content": blocks("List", kind="input_text")},
            {"id": "rs_68af", "content": blocks("Hm", kind="reasoning_text")},
            {"role": "assistant", "content": "On "},
            {"call_id": "c", "name": "shell", "arguments": '{"a":1}'},
            {"type": "message", "role": "assistant", "content": blocks("it", kind="output_text")},
            {"call_id": "c", "output": blocks("x", "y", kind="input_text")},
            {"role": "user", "content": "Thanks"},
        ],
    },
}


@each_protocol
def test_one_conversation_is_the_same_on_every_protocol(protocol):
    conversation = parse(protocol, ONE_CONVERSATION[protocol]).prompt
    assert [replace(message, source="") for message in conversation.messages] == [
        Message("system", "Be\n\nbrief"),
        Message("user", "List"),
        Message("assistant", "On it", "Hm", (ToolCall("c", "shell", '{"a":1}'),)),
        Message("tool", "x\n\ny", call_id="c"),
        Message("user", "Thanks"),
    ]
    no_parameters = {"type": "object", "properties": {}}
    assert conversation.tools == (Tool("shell", "", SCHEMA), Tool("now", "", no_parameters))


@each_protocol
def test_extensions_work_on_every_protocol(protocol):
    fields = {
        "cache_salt": "s",
        "strata_checkpoint": False,
        "reasoning_budget_tokens": 7,
        "chat_template_kwargs": {"a": 1},
        "logit_bias": {"5": -3, "6": False},
        "unknown": [{}],
    }
    request = parse(protocol, body(protocol, **fields))
    assert (request.scope, request.save_state) == (Scope("me", "s"), False)
    assert request.reasoning_budget_tokens == 7
    assert request.prompt.template_options == {"a": 1}
    assert request.sampling.logit_bias == {5: -3, 6: -math.inf}


@pytest.mark.parametrize(
    ("protocol", "fields", "thinking", "effort"),
    [
        ("chat", {"reasoning_effort": "none"}, False, None),
        ("chat", {"reasoning_effort": "ultra"}, None, "ultra"),
        ("chat", {"reasoning_effort": 3}, None, "3"),
        ("responses", {"reasoning": {"effort": "none"}}, False, None),
        ("messages", {"thinking": {"type": "disabled"}}, False, None),
        ("messages", {"thinking": None}, False, None),
        ("messages", {"thinking": None, "reasoning_budget_tokens": 50}, True, None),
        (
            "messages",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            True,
            "max",
        ),
    ],
)
def test_thinking(protocol, fields, thinking, effort):
    conversation = parse(protocol, body(protocol, **fields)).prompt
    assert (conversation.thinking, conversation.effort) == (thinking, effort)


def test_anthropic_thinking_budget():
    thinking = {"type": "enabled", "budget_tokens": 9}
    assert parse("messages", body("messages", thinking=thinking)).reasoning_budget_tokens == 9


NAMED = ToolChoice("required", ("shell",), parallel=False)


@pytest.mark.parametrize(
    ("protocol", "choice", "expected"),
    [
        ("chat", "required", ToolChoice("required")),
        ("chat", {"type": "function", "function": {"name": "shell"}}, NAMED),
        (
            "chat",
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS["chat"]}},
            ToolChoice("auto", ("shell",)),
        ),
        ("messages", {"type": "tool", "name": "shell"}, NAMED),
        (
            "messages",
            {"type": "any", "disable_parallel_tool_use": True},
            ToolChoice("required", parallel=False),
        ),
        ("responses", "none", ToolChoice("none")),
        ("responses", {"type": "function", "name": "shell"}, NAMED),
    ],
)
def test_tool_choice(protocol, choice, expected):
    assert parse(protocol, body(protocol, tool_choice=choice)).tool_choice == expected


@each_protocol
def test_json_output(protocol):
    schema = {"name": "n", "schema": SCHEMA, "strict": True}
    flat = {"format": {"type": "json_schema", **schema}}
    fields = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": schema}},
        "messages": {"output_config": flat},
        "responses": {"text": flat},
    }
    assert parse(protocol, body(protocol, **fields[protocol])).output == JsonOutput(
        SCHEMA, "n", True
    )


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_a_final_assistant_message_is_a_prefill(protocol):
    request = body(protocol)
    request["messages"].append({"role": "assistant", "content": "Well,"})
    conversation = parse(protocol, request).prompt
    assert (len(conversation.messages), conversation.prefill) == (1, "Well,")


@pytest.mark.parametrize(
    ("protocol", "image"),
    [
        ("chat", {"type": "image_url", "image_url": {"url": "data:,"}}),
        ("messages", {"type": "image", "source": {"type": "base64", "data": "AA=="}}),
        ("responses", {"type": "input_image", "image_url": "data:,"}),
    ],
)
def test_an_image_becomes_a_note_and_one_warning(protocol, image, caplog):
    (message,) = parse(protocol, body(protocol, [image, image])).prompt.messages
    assert message.text.count("[image omitted") == 2
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.parametrize("protocol", ["messages", "responses"])
def test_hosted_tools_are_dropped_with_a_warning(protocol, caplog):
    tools = [{"type": "web_search", "name": "search"}, *TOOLS[protocol]]
    conversation = parse(protocol, body(protocol, tools=tools)).prompt
    assert [tool.name for tool in conversation.tools] == ["shell"]
    assert "web_search" in caplog.text


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (rb"a\ud83d", "a\ufffd"),
        (rb"\ude00\ud83d\ude00\ud83d\ud83d\ude00", "\ufffd😀\ufffd😀"),
        (rb"\\ud83d\\\ud83d", "\\ud83d\\\ufffd"),
        (b"a\xffb", "a\ufffdb"),
    ],
)
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_broken_unicode_is_repaired(written, read, mark):
    raw = mark + b'{"messages": [{"role": "user", "content": "%b"}]}' % written
    assert parse("chat", raw).prompt.messages[0].text == read


def test_only_our_own_marks_name_a_turn():
    items = [
        {"type": "reasoning", "id": "rs_strataAb1_0", "encrypted_content": "strataAb1"},
        {"type": "reasoning", "id": "rs_68af01", "encrypted_content": "gAAAAB=="},
        {"role": "assistant", "id": "msg_strataCd2_1", "content": "Hi"},
    ]
    assert parse("responses", {"input": items}).prompt.messages[0].turn_ids == ("Ab1", "Cd2")


@pytest.mark.parametrize(
    ("kind", "tools", "inherits"),
    [("compaction", [], True), ("turn", [], False), ("compaction", TOOLS["responses"], False)],
)
def test_only_a_compaction_without_tools_inherits_them(kind, tools, inherits):
    metadata = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}
    request = parse("responses", body("responses", tools=tools, client_metadata=metadata))
    assert request.prompt.inherits_tools is inherits
    assert request.tool_choice.mode == ("none" if inherits else "auto")


def test_a_refusal_names_the_field():
    with pytest.raises(InvalidRequestError) as refusal:
        parse("chat", {"messages": [{"role": "user", "content": 5}]})
    assert refusal.value.param == "messages[0].content"
