"""What the client is given for what the model writes."""

import pytest

from strata.dialects import DIALECTS
from strata.dialects.dialect import text_opening
from strata.dialects.spelling import spell_calls
from strata.events import CallDelta, CallEnd, CallStart, ReasoningDelta, TextDelta
from strata.request import Conversation, RawPrompt, Tool, ToolChoice
from tests.support.agent import call_text
from tests.support.replies import Script, Speaker, each_dialect

QWEN = Speaker(DIALECTS["qwen3-coder"], opening="<think>\n")
HERMES = Speaker(DIALECTS["hermes"])
HARMONY = Speaker(DIALECTS["harmony"], opening="<|start|>assistant")
TOOLS = [Tool("f", parameters={"properties": {"s": {"type": "string"}}})]
CALL = call_text("f", s="x")
DONE = "hm\n</think>\n\n"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '{"a":1}', '{"a":1}'),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": "string"}, "a </parameter> b </tool_call>", "a </parameter> b </tool_call>"),
        ({"type": ["integer", "null"]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "nullify", "nullify"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "12", "12"),
        ({"type": "array"}, "['a', True,]", ["a", True]),
        ({"type": "integer"}, "many", "many"),
        ({}, "[1]", [1]),
        ({}, '"quoted"', '"quoted"'),
        ({"$ref": "#/properties/v"}, "1", 1),
    ],
)
def test_tagged_values_are_typed_by_the_schema(schema, written, value):
    parameters = {"properties": {"v": schema}, "$defs": {"code": {"enum": ["12"]}}}
    outcome = QWEN.say(DONE + call_text("f", v=written), [Tool("f", parameters=parameters)])
    assert outcome.calls == [("f", {"v": value})]


def test_a_call_that_ends_open_thinking_is_a_call():
    outcome = QWEN.say(f"hm\n{CALL}\n{CALL}\n", TOOLS)
    assert outcome.calls == [("f", {"s": "x"})] * 2
    sampled = outcome.sampled
    assert (sampled.reasoning, sampled.reasoning_closed, sampled.whole) == ("hm", False, True)
    assert outcome.live_ends == [sampled.reasoning_tokens] == [len("hm\n")]


@pytest.mark.parametrize("quoted", [CALL, f"{CALL} perhaps", "<tool_call>\n<function=f>\n<param"])
def test_a_call_in_thinking_that_closes_is_a_quotation(quoted):
    outcome = QWEN.say(f"like {quoted}\n</think>\n\nNo.", TOOLS)
    assert outcome.blocks == [(ReasoningDelta, f"like {quoted}"), (TextDelta, "No.")]


def test_a_closing_marker_spelled_from_pieces_does_not_close_the_thinking():
    outcome = QWEN.say([*b"the tag </think> is", *QWEN.tokens("</think>Yes")])
    assert (outcome.sampled.reasoning, outcome.text) == ("the tag </think> is", "Yes")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "f", "arguments": {"s": "</tool_call>"}}', {"s": "</tool_call>"}),
        ('{"arguments": {"s": "x"}, "name": "f"}', {"s": "x"}),
        ('{"name": "f", "arguments": "{\\"s\\": 1}"}', {"s": 1}),
        ('{"name": "f"}', {}),
        (
            "{'name': 'f', 'arguments': {'s': 'it\\'s\n\\d', 'b': True,}}",
            {"s": "it's\n\\d", "b": True},
        ),
        ('{"name": "f", "arguments": {"s": "\\ud83d\\ude00\\ud83d"}}', {"s": "😀\ufffd"}),
    ],
)
def test_json_calls(body, arguments):
    outcome = HERMES.say(f"<tool_call>\n{body}\n</tool_call>", TOOLS)
    assert (outcome.calls, outcome.text) == ([("f", arguments)], "")


def test_deltas_hold_whole_characters():
    outcome = HERMES.say([*"a😀".encode(), 0x80, *b"b", 0xF0])
    assert [event.text for event in outcome.events] == ["a", "😀", "\ufffd", "b", "\ufffd"]


def test_a_call_cut_off_anywhere_is_never_completed():
    tokens = QWEN.tokens(DONE + CALL)
    for limit in range(len(QWEN.tokens(DONE)) + 1, len(tokens) - 2):
        outcome = QWEN.say(tokens, TOOLS, max_tokens=limit)
        assert (outcome.calls, outcome.text, outcome.sampled.reason) == ([], "", "length")
        assert len(outcome.sampled.ids) == limit and not outcome.sampled.whole


def test_blocks_come_in_order_and_framing_space_is_dropped():
    assert QWEN.say(f"{DONE}  Two:\n\n{CALL}\n{CALL}\n", TOOLS).blocks == [
        (ReasoningDelta, "hm"),
        (TextDelta, "  Two:"),
        *((CallStart, 0, "f"), (CallDelta, '{"s":"x"}'), (CallEnd, 0, "")),
        *((CallStart, 1, "f"), (CallDelta, '{"s":"x"}'), (CallEnd, 1, "")),
    ]


def test_arguments_stream_as_they_are_written():
    events = QWEN.say(DONE + call_text("f", s="abc"), TOOLS).events
    deltas = [event.arguments for event in events if isinstance(event, CallDelta)]
    assert deltas[2:5] == ["a", "b", "c"]


@pytest.mark.parametrize("tools", [(), TOOLS])
def test_text_is_otherwise_exact(tools):
    assert HERMES.say(" \n a <tool \n\n", tools).text == " \n a <tool \n\n"


def test_complete_arguments_without_a_closing_marker_are_a_call():
    for outcome in (
        QWEN.say(DONE + CALL.removesuffix("</function>\n</tool_call>"), TOOLS),
        HERMES.say('<tool_call>{"name": "f", "arguments": {"s": "x"}', TOOLS),
    ):
        assert (outcome.calls, outcome.sampled.reason) == ([("f", {"s": "x"})], "tool_calls")


def test_a_malformed_call_comes_back_as_text():
    text = "Write <tool_call> and then </tool_call>."
    assert QWEN.say(DONE + text, TOOLS).text == HERMES.say(text, TOOLS).text == text


def test_a_call_that_breaks_after_it_has_begun_is_left_open():
    call = '<tool_call>{"name": "f", "arguments": {"s": %s}}</tool_call>'
    outcome = HERMES.say(call % "oops" + call % '"x"', TOOLS)
    assert [block[0] for block in outcome.blocks] == [CallStart, CallDelta]
    assert (outcome.sampled.reason, outcome.sampled.whole) == ("end", False)


def test_calls_are_parsed_only_with_tools_and_nothing_in_a_raw_prompts_reply():
    assert QWEN.say(DONE + CALL).text == CALL
    assert QWEN.say(DONE + CALL, TOOLS, prompt=RawPrompt("x")).text == DONE + CALL


def test_llamas_answer_in_json_is_not_a_call():
    text = '{"name": "Ada", "parameters": {}}'
    assert Speaker(DIALECTS["llama-3"]).say(text, TOOLS).text == text


def test_harmonys_messages():
    then = "<|end|><|start|>assistant<|channel|>"
    outcome = HARMONY.say(
        f"<|channel|>analysis<|message|>hm{then}commentary<|message|>Looking."
        f'{then}commentary to=functions.f <|constrain|>json<|message|>{{"s":"x"}}',
        TOOLS,
    )
    assert (outcome.sampled.reasoning, outcome.text) == ("hm", "Looking.")
    assert outcome.calls == [("f", {"s": "x"})]


@pytest.mark.parametrize("speaker", [QWEN, HERMES, HARMONY])
def test_a_prefill_goes_straight_on(speaker):
    opening = speaker.opening + text_opening(speaker.dialect, speaker.opening) + "A:"
    outcome = speaker.say("\n<think>", opening=opening, prompt=Conversation((), prefill="A:"))
    assert outcome.blocks == [(TextDelta, "\n<think>")]


def test_stop_strings_apply_to_visible_text_only():
    text = f"STOP</think>{call_text('f', s='STOP')}ST, then STOP more"
    outcome = QWEN.say(text, TOOLS, stop=("never", "STOP"))
    assert (outcome.text, outcome.calls) == ("ST, then ", [("f", {"s": "STOP"})])
    assert (outcome.sampled.reason, outcome.sampled.stop_string) == ("stop_string", "STOP")
    assert not outcome.sampled.whole
    assert QWEN.say("</think>a STOP more", TOOLS, stop=("STOP",)).written.endswith("STOP")


def test_the_start_of_a_stop_string_is_given_at_the_end():
    assert HERMES.say("a ST", stop=("STOP",)).text == "a ST"


@each_dialect(lambda dialect: dialect.calls.parallel and not dialect.calls.address)
@pytest.mark.parametrize("arguments", [{}, {"s": "x"}], ids=["no string", "a string"])
def test_without_parallel_calls_the_turn_ends_after_one(dialect, arguments):
    one, two = (spell_calls(dialect.calls, [("f", arguments)] * count) for count in (1, 2))
    outcome = Speaker(dialect).say(two, TOOLS, tool_choice=ToolChoice(parallel=False))
    assert (outcome.written.rstrip(), outcome.calls) == (one, [("f", arguments)])
    assert outcome.sampled.whole


def test_a_turn_that_was_never_ended_is_cancelled():
    events = []
    turn = QWEN.turn(Script(b"hm <"), events.append, TOOLS)
    for _ in range(4):
        turn.advance(None)
    sampled = turn.finish()
    assert (sampled.reason, sampled.reasoning, sampled.whole) == ("cancelled", "hm <", False)
