"""What a client sent is in the `Request`, or is refused by name. No model is needed for that."""

import base64

import pytest

from strata.api.limits import MAX_OMISSIONS
from strata.errors import InvalidRequestError
from strata.request import Sampling, ToolChoice
from tests.api.wire import PATHS, SCHEMA, TOOLS, body, parse

each_protocol = pytest.mark.parametrize("protocol", PATHS)
HELLO = {"role": "user", "content": "Hello"}
DONE = {"role": "assistant", "content": "Done."}


def said(protocol, *history, **fields):
    key = "input" if protocol == "responses" else "messages"
    messages = parse(protocol, {key: history} | fields).prompt.messages
    return [(message.role, message.text) for message in messages]


def text_of(protocol, *parts):
    return said(protocol, {"role": "user", "content": parts})[0][1]


@each_protocol
@pytest.mark.parametrize(
    ("fields", "thinking", "effort"),
    [
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"thinking": {"type": "between_tools"}}, False, None),
        ({"thinking": False}, False, None),
        ({"think": False}, False, None),
        ({"enable_thinking": False, "thinking": {"type": "adaptive"}}, False, None),
        ({"reasoning": {"effort": "none"}}, False, None),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"reasoning_effort": "None"}, False, None),
        ({"think": "high"}, True, "high"),
        ({"reasoning": {"enabled": True, "effort": "low"}}, True, "low"),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "max"}, True, "max"),
    ],
)
def test_every_spelling_of_thinking_and_effort(protocol, fields, thinking, effort):
    conversation = parse(protocol, body(protocol, thinking=None) | fields).prompt
    assert (conversation.thinking, conversation.effort) == (thinking, effort)
    assert not conversation.thinking_is_implied


@each_protocol
def test_every_spelling_of_a_budget_and_a_limit(protocol):
    names = "reasoning_budget thinking_budget thinking_budget_tokens thinking_token_budget"
    nested = [{"thinking": {"budget_tokens": 7}}, {"reasoning": {"max_tokens": 7}}]
    for fields in [*({name: 7} for name in names.split()), *nested]:
        request = parse(protocol, body(protocol, thinking=None) | fields)
        assert request.reasoning_budget_tokens == 7 and request.prompt.thinking is not False
    for name in ("n_predict", "max_tokens", "max_completion_tokens"):
        assert parse(protocol, body(protocol, **{name: 5})).max_tokens == 5
    assert parse(protocol, body(protocol, n_predict=5, max_tokens=9)).max_tokens == 5


@each_protocol
def test_every_field_of_the_sampler(protocol):
    fields = dict.fromkeys(Sampling.__struct_fields__, 1)
    # Only `/infill` has this one, by its `samplers`.
    del fields["infill"]
    fields |= {"dry_sequence_breakers": ("\n",), "logit_bias": {5: 2}, "ignore_eos": True}
    assert parse(protocol, body(protocol, **fields)).sampling == Sampling(**fields)
    assert parse(protocol, body(protocol, repetition_penalty=1.5)).sampling.repeat_penalty == 1.5


def file_part(protocol, data, media_type="text/plain"):
    encoded = base64.b64encode(data).decode()
    if protocol == "messages":
        source = {"type": "base64", "media_type": media_type, "data": encoded}
        return {"type": "document", "title": "a.txt", "source": source}
    file = {"filename": "a.txt", "file_data": f"data:{media_type};base64,{encoded}"}
    return {"type": "file", "file": file} if protocol == "chat" else {"type": "input_file", **file}


@each_protocol
@pytest.mark.parametrize(
    ("data", "media_type", "text"),
    [
        ("café\n".encode(), "text/plain", "café\n"),
        ("café".encode("utf-8-sig"), "application/json", "café"),
        ("café".encode("utf-16"), "application/octet-stream", "café"),
        ("café".encode("cp1252"), "text/csv; charset=windows-1252", "café"),
        ("café".encode("cp1252"), "text/csv", "[file omitted: it is not text in utf-8]"),
        (b"%PDF-1.4 all ASCII", "", "[file omitted: it is not a text file]"),
        (b"PK\3\4\0\0", "application/zip", "[file omitted: it is not a text file]"),
    ],
)
def test_a_file_is_shown_under_its_name(protocol, data, media_type, text):
    assert text_of(protocol, file_part(protocol, data, media_type)) == f"[file: a.txt]\n{text}"


def omitted(protocol, request):
    return [(omission.kind, omission.name) for omission in parse(protocol, request).omitted]


@each_protocol
def test_what_a_note_stands_in_for_is_named(protocol, caplog):
    parts = [
        file_part(protocol, b"%PDF-1.4"),
        {"type": "input_file", "file_url": "https://example.invalid/b.txt"},
        {"type": "input_audio"},
        {"type": "image_url", "image_url": "https://example.invalid/c.png", "text": ""},
        {"type": "memo", "blob": "QUJD" * 500},
    ]
    assert sorted(omitted(protocol, body(protocol, parts * 2))) == [
        ("audio", "input_audio"),
        ("file", "a.txt"),
        ("file", "input_file"),
        ("file", "memo"),
        ("image", "image_url"),
    ]
    assert "not a text file" in caplog.text and "a.txt" not in caplog.text


def test_only_the_newest_omissions_are_named():
    parts = [{"type": "input_file", "filename": f"{n}.pdf"} for n in range(MAX_OMISSIONS + 1)]
    names = [name for _, name in omitted("responses", body("responses", parts))]
    assert names == [part["filename"] for part in parts[1:]]


def test_reasoning_that_the_model_does_not_get_is_named():
    foreign = {"type": "reasoning", "encrypted_content": "gAAAAABo"}
    assert omitted("responses", {"input": [foreign]}) == [("reasoning", "encrypted_content")]
    redacted = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}
    assert omitted("messages", {"messages": [redacted]}) == [("reasoning", "redacted_thinking")]


def test_a_custom_tools_grammar_is_named():
    tool = {"type": "custom", "name": "f", "format": {"type": "grammar", "definition": "a+"}}
    assert omitted("responses", body("responses", tools=[tool])) == [("field", "tools.format")]


def test_a_text_beside_an_image_does_not_hide_it():
    part = {"type": "image_url", "image_url": "data:image/png;base64,AA", "text": "A cat"}
    prompt = parse("chat", body("chat", [part]), sees_images=True).prompt
    assert len(prompt.images) == 1 and prompt.messages[0].text.startswith("A cat")


@each_protocol
def test_an_image_that_is_sent_as_a_file_is_seen(protocol):
    part = file_part(protocol, b"\x89PNG\r\n\x1a\n\0", "image/png")
    assert len(parse(protocol, body(protocol, [part]), sees_images=True).prompt.images) == 1


@pytest.mark.parametrize("start", [b"BM6\0", b"II*\0", b"MM\0*", b"GIF89a"])
def test_bare_base64_is_an_image(start):
    part = {"type": "image_url", "image_url": base64.b64encode(start).decode()}
    assert len(parse("chat", body("chat", [part]), sees_images=True).prompt.images) == 1


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "input_file", "file_data": "aGk"}, "hi"),
        ({"type": "input_file", "file_url": "data:,a%20b"}, "a b"),
        ({"type": "document", "source": {"type": "text", "data": "hi"}, "context": "c"}, "c\nhi"),
        ({"type": "document", "source": {"type": "content", "content": [{"text": "hi"}]}}, "hi"),
        (
            {"type": "search_result", "title": "t", "source": "s", "content": [{"text": "hi"}]},
            "[search result: t]\ns\nhi",
        ),
    ],
)
def test_other_spellings_of_a_text(part, text):
    assert text_of("messages", part) == text


def test_an_agents_message_is_shown():
    parts = [
        {"type": "input_text", "text": "Payload:"},
        {"type": "encrypted_content", "encrypted_content": "plain text"},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/w", "content": parts}
    text = "[message from /root to /root/w]\nPayload:\n\nplain text"
    assert said("responses", item) == [("user", text)]
    parts[1]["encrypted_content"] = "gAAAAABo"
    assert said("responses", item)[0][1].endswith("[text omitted: another server encrypted it]")


@each_protocol
def test_an_unknown_part_is_shown(protocol):
    part = {"type": "memo", "text": {"b": 1, "a": "needle"}, "blob": "QUJD" * 500}
    shown = '[memo] {"blob":"[binary data omitted]","text":{"a":"needle","b":1}}\n'
    assert text_of(protocol, part) == shown
    assert text_of(protocol, {"type": "memo", "text": "needle"}, {"type": "marker"}) == "needle"
    with pytest.raises(InvalidRequestError, match="'text' has no text"):
        text_of(protocol, {"type": "text", "value": "needle"})


def test_an_unknown_or_hosted_item_is_shown_and_an_empty_one_is_not():
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "q"}}
    items = [HELLO, search, {"type": "marker", "id": "m"}, {"type": "memo", "content": 5}]
    assert [text for _, text in said("responses", *items)] == [
        "Hello",
        '[web_search_call] {"action":{"query":"q"}}\n',
        '[memo] {"content":5}\n',
    ]


def test_an_item_with_only_a_text_is_the_users():
    assert said("responses", {"content": "Hello"}) == [("user", "Hello")]


def test_hosted_blocks_are_shown_at_any_depth():
    state = {"type": "browser_state", "tabs": ["tab"]}
    blocks = [
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "mcp_tool_result", "content": "found"},
        {"type": "tool_use", "id": "c", "name": "f", "input": {"content": [state]}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [state], "status": "failed"}
    history = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    turn, answer = parse("messages", {"messages": history}).prompt.messages
    assert turn.text == '[mcp_tool_result] {"content":"found"}\n'
    assert turn.calls[0].arguments == '{"content":[{"type":"browser_state","tabs":["tab"]}]}'
    assert (answer.text, answer.is_error) == ('[browser_state] {"tabs":["tab"]}\n', True)


def test_a_block_in_the_wrong_message_is_refused():
    with pytest.raises(InvalidRequestError, match="'tool_use' cannot stand"):
        text_of("messages", {"type": "tool_use", "id": "c", "name": "f", "input": {}})


@each_protocol
def test_an_unknown_tool_is_refused(protocol):
    with pytest.raises(InvalidRequestError, match="'teleport' is not supported"):
        parse(protocol, body(protocol, tools=[{"type": "teleport"}]))


def test_a_speakers_name_and_a_refusal_are_shown():
    history = [HELLO | {"name": "Ann"}, {"role": "assistant", "refusal": "No."}, HELLO]
    assert said("chat", *history)[:2] == [("user", "Ann: Hello"), ("assistant", "No.")]
    assert omitted("chat", {"messages": [DONE | {"name": "Bo"}]}) == [("field", "messages.name")]


def test_no_generation_prompt_needs_a_message_to_continue():
    assert parse("chat", {"messages": [HELLO, DONE], "add_generation_prompt": False}).prompt.prefill
    with pytest.raises(InvalidRequestError, match="add_generation_prompt"):
        parse("chat", body("chat", add_generation_prompt=False))


def test_examples_and_skills_are_in_a_tools_description():
    tool = TOOLS["messages"][0] | {"input_examples": [{"command": "needle"}]}
    assert "needle" in parse("messages", body("messages", tools=[tool])).prompt.tools[0].description
    skills = [{"name": "s", "description": "needle", "path": "/s"}]
    tool = {"type": "shell", "environment": {"type": "local", "skills": skills}}
    request = parse("responses", body("responses", tools=[tool]))
    assert "needle" in request.prompt.tools[0].description


def tool_change(protocol, add=None, remove=None):
    if protocol == "responses":
        update = {
            "add": add
            and [{"definition": {"type": "function", "name": add, "parameters": SCHEMA}}],
            "remove": remove and [{"type": "function", "name": remove}],
        }
        return {"type": "configuration_update", "tools": update}
    defined = {"type": "tool_definition", "definition": {"name": add, "input_schema": SCHEMA}}
    block = {"type": "tool_addition", "tool": defined}
    if remove:
        block = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": remove}}
    return {"role": "system", "content": [block]}


@pytest.mark.parametrize(("protocol", "key"), [("responses", "input"), ("messages", "messages")])
def test_tools_come_and_go_without_moving_the_top_of_the_prompt(protocol, key):
    def after(*changes):
        return parse(protocol, {key: [HELLO, DONE, HELLO, *changes], "tools": TOOLS[protocol]})

    add, remove = tool_change(protocol, add="late"), tool_change(protocol, remove="shell")
    request = after(add, remove)
    assert [(t.name, t.deferred) for t in request.prompt.tools] == [
        ("shell", False),
        ("late", True),
    ]
    added, removed = (message.text for message in request.prompt.messages[3:])
    assert added.startswith("Tool now available: {") and '"name":"late"' in added
    assert removed == "Tool no longer available: shell"
    assert request.tool_choice == ToolChoice("auto", ("late",))
    assert after(remove).tool_choice.mode == "none"
    assert after(remove, tool_change(protocol, add="shell")).tool_choice == ToolChoice()


def test_an_update_replaces_tools_and_sets_the_effort_and_the_format():
    format = {"type": "json_schema", "name": "n", "schema": SCHEMA}
    update = {"reasoning": {"effort": "high"}, "text": {"format": format}, "tools": {"replace": []}}
    items = [HELLO, {"type": "configuration_update"} | update, {"type": "configuration_update"}]
    fields = {"input": items, "tools": TOOLS["responses"], "reasoning": {"effort": "low"}}
    request = parse("responses", fields)
    assert (request.prompt.effort, request.output.schema) == ("high", SCHEMA)
    assert request.tool_choice.mode == "none"


def test_a_system_message_can_set_the_effort_and_be_cleared():
    hint = {"role": "system", "content": "Hint", "clear_at": "next_user_message"}
    assert said("messages", HELLO, hint) == [("user", "Hello"), ("system", "Hint")]
    assert ("system", "Hint") not in said("messages", HELLO, hint, DONE, HELLO)
    history = [HELLO, {"role": "system", "output_config": {"effort": "max"}}]
    prompt = parse("messages", {"messages": history, "output_config": {"effort": "low"}}).prompt
    assert (prompt.effort, len(prompt.messages)) == ("max", 1)


def test_only_the_reasonings_own_marks_cite_it():
    def cites(*items):
        return parse("responses", {"input": items}).prompt.messages[0].cites_reasoning

    assert cites({"type": "reasoning", "encrypted_content": "strataAb1"})
    assert cites({"type": "reasoning", "id": "rs_strataAb1_0"})
    assert not cites({"type": "reasoning", "id": "rs_68af"}, DONE | {"id": "msg_strataAb1_1"})
