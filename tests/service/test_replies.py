"""What the model writes, as each protocol hands it over."""

import json

import anthropic
import openai

from tests.support.agent import call_text, results, thought
from tests.support.protocols import user

START = [user("Go.")]
CALL = call_text(path="a", content="b")


def arguments(answer):
    return [json.loads(call.arguments) for call in answer.turn.calls]


def test_parameters_are_typed_by_the_schema(agent):
    properties = {key: {"type": "string"} for key in "abcd"} | {"n": {"type": ["integer", "null"]}}
    tool = {"name": "set", "description": "", "parameters": {"properties": properties}}
    values = {"a": "007", "b": "true", "c": '{"a":1}', "d": "    indented\n", "n": 12}
    assert arguments(agent.ask(START, [tool], say=thought("Hm.", call_text("set", **values)))) == [
        values
    ]


def test_a_call_that_ends_open_thinking_is_a_call(agent):
    answer = agent.ask(START, say=f"I will write it.\n{CALL}")
    assert (answer.stop, arguments(answer)) == ("calls", [{"path": "a", "content": "b"}])
    agent.ask([*START, answer.turn, *results(answer.turn)]).assert_floor()


def test_a_call_quoted_in_thinking_is_no_call(agent):
    answer = agent.ask(START, say=thought(f"I could write {CALL} but no.", "No need."))
    assert (answer.stop, answer.turn.calls, answer.turn.text) == ("end", (), "No need.")
    assert CALL in answer.turn.reasoning


def test_a_closing_marker_inside_a_json_string_stays_in_it(agent):
    tool = {
        "name": "set",
        "description": "",
        "parameters": {"properties": {"v": {"type": "array"}}},
    }
    say = thought("Hm.", call_text("set", v='["a </tool_call> b"]'))
    assert arguments(agent.ask(START, [tool], say=say)) == [{"v": ["a </tool_call> b"]}]


def test_only_whole_characters_are_sent(agent):
    server = agent.server
    emoji = server.tokenize("🦀")
    stray = next(t for t in emoji[1:] if len(server.vocabulary.piece(t)) == 1)
    say = [*server.tokenize(thought("Hm.", "a")), *emoji, stray, *server.tokenize(f"b\n{CALL}")]
    answer = agent.ask(START, say=say)
    assert answer.turn.text.strip() == "a🦀\ufffdb"
    agent.ask([*START, answer.turn, *results(answer.turn)]).assert_floor()


def test_a_call_cut_off_is_never_completed(agent):
    say = thought("Hm.", call_text(path="a", content="one two three four"))
    limit = len(agent.server.tokenize(say[: say.index(" three")]))
    answer = agent.ask(START, say=say, max_tokens=limit)
    assert answer.stop == "length"
    assert not any(call.arguments.endswith('"}') for call in answer.turn.calls)


def test_the_stream_adds_up_to_the_reply(agent):
    say = thought("Two things.", f"Here goes.\n\n{CALL}\n{call_text('grep', pattern='é')}")
    whole = agent.ask(START, say=say)
    agent.server.say(say)
    streamed = agent.protocol.parse(assemble_stream(agent)).turn
    assert [call.name for call in streamed.calls] == ["write_file", "grep"]
    assert [json.loads(call.arguments) for call in streamed.calls] == arguments(whole)
    assert (streamed.reasoning, streamed.text) == (whole.turn.reasoning, whole.turn.text)


def assemble_stream(agent):
    """The SDKs' helpers fail on blocks that open or close out of order."""
    body, url = agent.body(START), agent.server.url
    if agent.protocol.name == "messages":
        client = anthropic.Anthropic(base_url=url, api_key="none")
        with client.messages.stream(
            model="m", max_tokens=9, messages=[], extra_body=body
        ) as events:
            return events.get_final_message().model_dump()
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    if agent.protocol.name == "responses":
        with client.responses.stream(model="m", input=[], extra_body=body) as events:
            return events.get_final_response().model_dump()
    body["stream_options"] = {"include_usage": True}
    with client.chat.completions.stream(model="m", messages=[], extra_body=body) as events:
        completion = events.get_final_completion().model_dump()
    for call in completion["choices"][0]["message"]["tool_calls"]:
        del call["function"]["parsed_arguments"]
    return completion
