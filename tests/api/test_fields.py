"""Fields that other servers honour, through the official SDKs."""

import json
import re

import anthropic
import openai
import pytest

from tests.api.wire import PATHS, SCHEMA, body, counting_reads, floor_of, post, stream, thought
from tests.support.agent import SLACK_TOKENS, call_text, filler
from tests.support.replies import every_logprob

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Rome"], "description": "The capital of Italy."}},
    "required": ["city"],
    "additionalProperties": False,
}


def prompt_of(server):
    return server.text_of(server.last.prompt_ids)


def at_the_floor(server, send):
    server.wait_idle()
    with counting_reads(server) as reads:
        reply = send()
    assert reads[0] <= floor_of(server, server.last.prompt_ids.tolist()) + SLACK_TOKENS
    return reply


@pytest.mark.parametrize("thinks", [True, False])
def test_a_gbnf_grammar_holds_what_follows_the_thinking(gpt, thinks):
    extra = {"grammar": 'root ::= ("yes" | "no") "!"{2}', "enable_thinking": thinks}
    reply = gpt.chat.completions.create(model="m", messages=HELLO, extra_body=extra)
    message = reply.choices[0].message
    assert message.content in ("yes!!", "no!!")
    assert hasattr(message, "reasoning_content") == thinks


def test_a_raw_prompt_takes_a_grammar_and_a_schema(gpt):
    def text(**extra):
        return gpt.completions.create(model="m", prompt="A", extra_body=extra).choices[0].text

    assert re.fullmatch(r" \d\d", text(grammar='root ::= " " [0-9] [0-9]'))
    assert json.loads(text(json_schema=CITY)) == {"city": "Rome"}


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": 'root ::= "a'}, "GBNF"),
        ({"grammar": "root ::= " + "(" * 9000}, "GBNF"),
        ({"grammar": "#" * 70_000}, "limit"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "together"),
        ({"json_schema": {}, "response_format": {"type": "json_object"}}, "together"),
        ({"grammar": 'root ::= "a"', "functions": [{"name": "f"}]}, "tools"),
    ],
    ids=range(7),
)
def test_a_grammar_that_cannot_be_used_is_refused(gpt, extra, words):
    with pytest.raises(openai.BadRequestError, match=words):
        gpt.chat.completions.create(model="m", messages=HELLO, extra_body=extra)


@pytest.mark.parametrize("protocol", PATHS)
def test_the_answers_schema_ends_the_prompt(server, protocol):
    format = {"type": "json_schema", "name": "place", "schema": CITY}
    fields = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": format}},
        "responses": {"text": {"format": format}},
        "messages": {"output_config": {"format": format}},
    }
    for given in (fields[protocol], {"json_schema": CITY}):
        post(server, protocol, body(protocol, **given))
        assert re.search(r"Hello\n\n.*\n.*The capital of Italy.*<\|im_end\|>\n", prompt_of(server))


def test_the_schema_is_said_once_in_a_tool_loop_and_costs_no_re_read(server, gpt, own):
    own |= {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
    own |= {"tools": [{"type": "function", "function": {"name": "shell", "parameters": SCHEMA}}]}
    server.say(thought(call_text("shell", command="ls")))
    called = gpt.chat.completions.create(messages=HELLO, **own).choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "ok"}
    history = [*HELLO, called, result]
    server.say(thought('{"city": "Rome"}'))
    reply = at_the_floor(server, lambda: gpt.chat.completions.create(messages=history, **own))
    assert prompt_of(server).count("The capital of Italy") == 1
    history += [reply.choices[0].message, {"role": "user", "content": "Again"}]
    at_the_floor(server, lambda: gpt.chat.completions.create(messages=history, max_tokens=1, **own))
    assert "The capital of Italy" in prompt_of(server).rpartition("Again")[2]


def test_the_older_functions_make_a_round(server, gpt, own):
    own["functions"] = [{"name": "shell", "parameters": SCHEMA}]
    server.say(thought(call_text("shell", command="ls")))
    [choice] = gpt.chat.completions.create(messages=HELLO, **own).choices
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments)) == ("shell", {"command": "ls"})

    history = [*HELLO, choice.message, {"role": "function", "name": "shell", "content": "a.txt"}]
    server.say(thought(call_text("shell", command="pwd")))
    own |= {"messages": history, "function_call": "none", "max_tokens": 30}
    reply = at_the_floor(server, lambda: gpt.chat.completions.create(**own))
    assert reply.choices[0].message.function_call is None
    assert "<tool_response>\na.txt" in prompt_of(server)


def test_the_older_function_call_forces_a_call_and_streams_it(server, gpt, own):
    own |= {"functions": [{"name": "a", "parameters": CITY}, {"name": "b", "parameters": CITY}]}
    chunks = gpt.chat.completions.create(
        messages=HELLO, function_call={"name": "b"}, stream=True, **own
    )
    calls = [call for chunk in chunks if (call := chunk.choices[0].delta.function_call)]
    assert calls[0].name == "b"
    assert json.loads("".join(call.arguments for call in calls)) == {"city": "Rome"}


@pytest.mark.parametrize("chained", [False, True])
def test_additional_tools_are_defined_where_they_come(server, gpt, own, chained):
    def more(name):
        tool = {
            "type": "function",
            "name": name,
            "description": f"Is {name}.",
            "parameters": SCHEMA,
        }
        return {"type": "additional_tools", "role": "developer", "tools": [tool]}

    def next_round(history, reply, *items):
        call = reply.output[-1]
        new = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"}, *items]
        history += [*reply.output, *new]
        sent = {"input": new, "previous_response_id": reply.id} if chained else {"input": history}
        server.say(thought(call_text("late", command="007")))
        return at_the_floor(server, lambda: gpt.responses.create(**sent, **own))

    history = [more("early"), *HELLO]
    server.say(thought(call_text("early", command="ls")))
    reply = gpt.responses.create(input=history, **own)
    assert "Is early." in prompt_of(server).partition("</tools>")[0]
    reply = next_round(history, next_round(history, reply, more("late")))
    assert "Is late." in prompt_of(server).partition("Hello")[2]
    assert (reply.output[-1].name, reply.output[-1].arguments) == ("late", '{"command":"007"}')


EXIT = {"stdout": "marker", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
FOUND = {"type": "function", "name": "marker", "parameters": SCHEMA}
BUILTINS = {
    "shell": ("action", {"commands": ["ls"]}, {"type": "shell_call_output", "output": [EXIT]}),
    "local_shell": (
        "action",
        {"command": ["ls", "-l"]},
        {"type": "local_shell_call_output", "output": "marker"},
    ),
    "apply_patch": (
        "operation",
        {"type": "create_file", "path": "a", "diff": "+hi"},
        {"type": "apply_patch_call_output", "status": "failed", "output": "marker"},
    ),
    "tool_search": ("arguments", {"query": "x"}, {"type": "tool_search_output", "tools": [FOUND]}),
}


@pytest.mark.parametrize("name", BUILTINS)
def test_openais_tools_that_the_client_runs_make_a_round(server, gpt, own, name):
    field, arguments, result = BUILTINS[name]
    own["tools"] = [{"type": name} | ({"execution": "client"} if name == "tool_search" else {})]
    written = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    server.say(thought(call_text(name, **written)))
    with gpt.responses.stream(input=HELLO, **own) as events:
        output = events.get_final_response().output
    call = output[-1]
    assert type(call).model_validate(call.to_dict()).type == f"{name}_call"
    assert arguments.items() <= call.to_dict()[field].items()
    history = [*HELLO, *output, result | {"call_id": call.call_id}]
    at_the_floor(server, lambda: gpt.responses.create(input=history, max_output_tokens=1, **own))
    assert "marker" in prompt_of(server).rpartition("<tool_response>")[2]


@pytest.mark.parametrize(
    ("type", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "12"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"view_range": [1, 2]}),
        ("text_editor_20250124", "str_replace_editor", {"insert_line": 3, "new_str": "4"}),
        ("memory_20250818", "memory", {"command": "view", "path": "/memories"}),
    ],
)
def test_anthropics_tools_that_the_client_runs_get_a_schema(server, claude, type, name, arguments):
    server.say(call_text(name, **arguments))
    tools = [{"type": type, "name": name}]
    reply = claude.messages.create(model="m", max_tokens=99, messages=HELLO, tools=tools)
    assert (reply.content[-1].name, reply.content[-1].input) == (name, arguments)
    assert all(f'"{key}"' in prompt_of(server) for key in arguments)


def test_what_cannot_be_honoured_is_refused_by_name(gpt, claude):
    with pytest.raises(openai.BadRequestError, match="'computer'"):
        gpt.responses.create(model="m", input="Hi", tools=[{"type": "computer"}])
    with pytest.raises(openai.BadRequestError, match="prompt is not supported"):
        gpt.responses.create(model="m", input="Hi", prompt={"id": "stored"})
    with pytest.raises(anthropic.BadRequestError, match="computer_20250124"):
        tools = [{"type": "computer_20250124", "name": "computer"}]
        claude.messages.create(model="m", max_tokens=9, messages=HELLO, tools=tools)


@pytest.mark.parametrize("protocol", [*PATHS, "completions"])
def test_a_limit_of_zero_reads_the_prompt_and_writes_nothing(server, gpt, claude, own, protocol):
    text = filler(200)
    messages = [{"role": "user", "content": text}]
    send = {
        "chat": lambda n: gpt.chat.completions.create(messages=messages, max_tokens=n, **own),
        "completions": lambda n: gpt.completions.create(prompt=text, max_tokens=n, **own),
        "responses": lambda n: gpt.responses.create(input=text, max_output_tokens=n, **own),
        "messages": lambda n: claude.messages.create(messages=messages, max_tokens=n, **own),
    }[protocol]
    before = server.decoded_tokens
    reply = send(0).to_dict()
    server.wait_idle()
    assert server.decoded_tokens - before == len(server.last.prompt_ids)
    assert reply["usage"].get("output_tokens", reply["usage"].get("completion_tokens")) == 0
    assert not (reply.get("content") or reply.get("output"))
    assert re.search("length|max_tokens|max_output_tokens", json.dumps(reply))
    with counting_reads(server) as reads:
        send(1)
    assert reads == [0]


def test_a_reply_that_fills_the_context_says_so(server, claude, own):
    own["messages"] = [{"role": "user", "content": filler(server.service.context_tokens - 30)}]
    server.say(filler(50))
    assert claude.messages.create(max_tokens=99, **own).stop_reason == (
        "model_context_window_exceeded"
    )
    server.say(filler(50))
    assert claude.messages.create(max_tokens=2, **own).stop_reason == "max_tokens"


def test_streamed_log_probabilities_come_with_their_text(server, gpt):
    server.say(thought("One two\n\nthree <b> 😀 four"))
    tools = [{"type": "function", "function": {"name": "shell", "parameters": SCHEMA}}]
    chunks = gpt.chat.completions.create(
        model="m", messages=HELLO, tools=tools, logprobs=True, stream=True
    )
    choices, count = [chunk.choices[0] for chunk in chunks], 0
    for choice in choices:
        entries = choice.logprobs.content if choice.logprobs else []
        count += len(every_logprob(choice.to_dict())) if choice.logprobs else 0
        if choice.delta.content:
            assert b"".join(bytes(e.bytes) for e in entries).decode() == choice.delta.content
    assert count == len(server.last.reply_ids)

    server.say("One two three")
    for chunk in gpt.completions.create(model="m", prompt="A", logprobs=1, stream=True):
        if (choice := chunk.choices[0]).text:
            assert "".join(choice.logprobs.tokens) == choice.text


def test_a_prewarm_reads_the_prompt_and_is_complete(server, gpt, own):
    reply = gpt.responses.create(input="Hello", prompt_cache_options={"prewarm": True}, **own)
    assert (reply.status, reply.output, reply.usage.output_tokens) == ("completed", [], 0)
    server.wait_idle()
    with counting_reads(server) as reads:
        gpt.responses.create(input="Hello", max_output_tokens=1, **own)
    assert reads == [0]


@pytest.mark.parametrize("protocol", PATHS)
def test_reasoning_can_be_left_out_of_the_reply(server, protocol):
    server.say(thought("Answer."))
    reply = json.dumps(post(server, protocol, body(protocol, reasoning={"exclude": True})))
    assert "Answer." in reply and "Let me see." not in reply


def test_llama_servers_own_fields_change_the_reply(server):
    def reply_ids(**fields):
        post(server, "chat", body("chat", enable_thinking=False, temperature=0, **fields))
        return server.last.reply_ids

    assert len(reply_ids(n_predict=2)) == 2
    ends = dict.fromkeys(server.vocabulary.end_tokens, 90)
    assert len(reply_ids(n_predict=5, logit_bias=ends)) < 5
    assert len(reply_ids(n_predict=5, logit_bias=ends, ignore_eos=True)) == 5


@pytest.mark.parametrize("protocol", PATHS)
def test_the_reply_names_what_was_left_out(server, protocol):
    request = body(protocol, [{"type": "input_audio"}], tools=[{"type": "web_search"}], n_predict=1)
    report = post(server, protocol, request)["strata"]
    named = [(omission["kind"], omission["name"]) for omission in report["omitted"]]
    assert named == [("tool", "web_search"), ("audio", "input_audio")]
    assert stream(server, protocol, request)[-1]["strata"]["omitted"] == report["omitted"]
    assert "omitted" not in post(server, protocol, body(protocol, n_predict=1))["strata"]
