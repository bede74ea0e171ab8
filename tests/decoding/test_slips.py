"""Each kind of slip, in every family where it can occur, and what only looks like one."""

import pytest

from strata.dialects import DIALECTS
from strata.dialects.dialect import Inline, Tagged
from strata.dialects.spelling import spell_calls
from strata.events import BrokenCall, CallDelta, Repair
from strata.request import JsonOutput, Tool, ToolChoice
from tests.support.agent import call_text
from tests.support.replies import END, Script, Speaker, each_dialect

TEXT = {"type": "string"}
EDITS = {"type": "array", "items": {"type": "object", "properties": {"lines": {"type": "array"}}}}
PROPERTIES = {"path": TEXT, "text": TEXT, "mode": TEXT, "edits": EDITS}
TOOLS = [
    Tool("save", parameters={"properties": PROPERTIES, "required": ["path", "text"]}),
    Tool("mcp__files__status"),
]
GOOD = {"path": "a.txt", "text": "hi"}
QWEN, HERMES = Speaker(DIALECTS["qwen3-coder"]), Speaker(DIALECTS["hermes"])


EVERY = each_dialect()
TAGGED = each_dialect(lambda dialect: isinstance(dialect.calls.arguments, Tagged))
THINKERS = each_dialect(lambda dialect: dialect.thinking)


def spelled(dialect, arguments=GOOD, name="save"):
    return spell_calls(dialect.calls, [(name, arguments)])


def said(dialect, text, tools=TOOLS, **options):
    return Speaker(dialect).say(text, tools, **options)


def assert_repaired(outcome, kind, calls=(("save", GOOD),), text=""):
    assert (outcome.calls, outcome.text) == (list(calls), text)
    assert kind in [repair.kind for repair in outcome.sampled.repairs]
    assert outcome.sampled.whole and not outcome.sampled.broken_calls


@EVERY
def test_a_sound_call_reports_nothing(dialect):
    outcome = said(dialect, spelled(dialect))
    assert (outcome.calls, outcome.text) == ([("save", GOOD)], "")
    assert outcome.sampled.repairs == outcome.sampled.broken_calls == ()


@EVERY
@pytest.mark.parametrize(
    ("written", "meant"),
    [("Save", "save"), ("default_api.save", "save"), ("status", "mcp__files__status")],
)
def test_a_name_in_another_case_or_with_another_prefix(dialect, written, meant):
    assert_repaired(said(dialect, spelled(dialect, name=written)), "tool_name", [(meant, GOOD)])


def test_a_name_that_fits_two_tools_is_left_to_the_client():
    outcome = HERMES.say(spelled(HERMES.dialect, name="SAVE"), [Tool("save"), Tool("Save")])
    assert (outcome.calls, outcome.sampled.repairs) == ([("SAVE", GOOD)], ())


@EVERY
def test_a_repeated_key_must_say_the_same(dialect):
    def repeating(value):
        return said(dialect, spelled(dialect, GOOD | {"again": value}).replace("again", "path"))

    assert_repaired(repeating("a.txt"), "repeated_key")
    assert repeating("a.txt").sampled.calls[0].arguments.count("path") == 1
    assert repeating("b.txt").calls == []
    assert repeating("b.txt").sampled.broken_calls == (BrokenCall("conflicting_values", "save"),)


@EVERY
@pytest.mark.parametrize("edits", ['[{"lines": [1]}]', [{"lines": "[1]"}]])
def test_a_list_written_as_a_string_is_a_list_unless_strings_are_allowed(dialect, edits):
    outcome = said(dialect, spelled(dialect, {"path": "[1]", "text": "{}", "edits": edits}))
    assert outcome.calls == [("save", {"path": "[1]", "text": "{}", "edits": [{"lines": [1]}]})]


@each_dialect(lambda dialect: dialect.calls.sign and dialect.name != "functionary-3.1")
def test_a_call_without_its_opener(dialect):
    text = spelled(dialect).replace(dialect.calls.sign, "")
    assert_repaired(said(dialect, text), "missing_opener")
    if dialect.calls.ending.strip("}]") or dialect.calls.has_marked_head:
        assert_repaired(said(dialect, f"Looking.\n{text}"), "missing_opener", text="Looking.")


@each_dialect(lambda dialect: dialect.calls.sign)
def test_white_space_after_the_opener(dialect):
    sign = dialect.calls.sign
    assert said(dialect, spelled(dialect).replace(sign, f"{sign} \n")).calls == [("save", GOOD)]


@EVERY
def test_a_siblings_syntax(dialect):
    for syntax in dialect.siblings:
        outcome = said(dialect, spell_calls(syntax, [("save", GOOD)]))
        assert (outcome.calls, outcome.text) == ([("save", GOOD)], ""), syntax


@EVERY
def test_stray_closing_tags_after_a_call(dialect):
    assert_repaired(said(dialect, spelled(dialect) + "\n</invocation>"), "extra_tag")


@each_dialect(lambda dialect: dialect.calls.sign)
def test_a_call_in_a_code_fence_stays_text(dialect):
    for call in (spelled(dialect), spelled(dialect).replace(dialect.calls.sign, "")):
        text = f"Write it so:\n```xml\n{call}\n```\nThat is all."
        outcome = said(dialect, text)
        assert (outcome.text, outcome.calls, outcome.sampled.broken_calls) == (text, [], ())


def test_a_fence_that_is_never_closed_does_not_hide_a_call():
    outcome = QWEN.say("```py\nx = 1\n" + call_text("save", **GOOD), TOOLS)
    assert (outcome.text, outcome.calls) == ("```py\nx = 1", [("save", GOOD)])


def test_a_quoted_fragment_does_not_swallow_the_call_after_it():
    text = "```\n<tool_call>\n<function=save>\n<parameter=path>\n```\nNow:"
    outcome = QWEN.say(f"{text}\n{call_text('save', **GOOD)}", TOOLS)
    assert (outcome.text, outcome.calls) == (text, [("save", GOOD)])


@EVERY
@pytest.mark.parametrize(
    "text", ["save", "save the file\nsave(x)", 'See:\n{"name": "save", "arguments": {}}', "[a](b)"]
)
def test_ordinary_text_is_no_call(dialect, text):
    outcome = said(dialect, dialect.text_header + text)
    assert (outcome.text, outcome.calls) == (text, [])


@TAGGED
@pytest.mark.parametrize("which", [0, 1])
def test_a_value_that_is_not_closed_also_before_another_call(dialect, which):
    syntax, calls = dialect.calls.arguments, [("save", GOOD), ("save", GOOD | {"text": "ho"})]
    value = [*GOOD.values()][which]
    text = spell_calls(dialect.calls, calls).replace(value + syntax.frame + syntax.close, value, 1)
    assert_repaired(said(dialect, text), "missing_tag", calls)


@TAGGED
def test_an_optional_argument_inside_a_value_has_two_readings(dialect):
    syntax = dialect.calls.arguments
    text = spelled(dialect, GOOD | {"mode": "w"}).replace("hi" + syntax.frame + syntax.close, "hi")
    outcome = said(dialect, text)
    assert (outcome.calls, outcome.sampled.broken_calls) == ([], (BrokenCall("ambiguous", "save"),))


@TAGGED
@pytest.mark.parametrize("order", [1, -1])
def test_a_value_that_merely_holds_tags_stays_a_value(dialect, order):
    syntax = dialect.calls.arguments
    opening = syntax.open.strip().format(key="path", string="true", kind="string")
    for text in (
        f"Start with {opening} and end with {syntax.close} as usual.",
        f"End with {syntax.close} and start with {opening} again.",
        f"The tag {opening} is alone.",
        f"The last is {syntax.close}",
        f"An example:\n{spelled(dialect)}\nThat was it.",
        spelled(dialect),
    ):
        arguments = dict([("path", "b.txt"), ("text", text)][::order])
        outcome = said(dialect, spelled(dialect, arguments))
        assert (outcome.calls, outcome.text) == ([("save", arguments)], ""), text
        assert outcome.sampled.repairs == ()


@EVERY
def test_a_call_cut_off_by_the_limit_is_reported_and_never_completed(dialect):
    speaker, text = Speaker(dialect), spelled(dialect, GOOD | {"text": "hi there"})
    tokens = speaker.tokens(text)
    outcome = speaker.say(tokens, TOOLS, max_tokens=len(speaker.tokens(text.partition("there")[0])))
    assert (outcome.calls, outcome.sampled.broken_calls) == ([], (BrokenCall("cut_off", "save"),))


def test_an_unclosed_value_is_not_completed_at_the_limit():
    tokens = QWEN.tokens(call_text("save", **GOOD).replace("hi\n</parameter>", "hi"))
    assert QWEN.say(tokens, TOOLS, max_tokens=len(tokens)).calls == []


@each_dialect(lambda d: isinstance(d.calls.arguments, Inline) and d.calls.arguments.quoted_keys)
def test_a_brace_too_many_is_harmless_unless_it_leaves_an_argument_out(dialect):
    text = spelled(dialect)
    assert_repaired(said(dialect, text.replace('"hi"}', '"hi"}}')), "extra_tag")
    outcome = said(dialect, text.replace('"a.txt"', '"a.txt"}'))
    assert (outcome.calls, outcome.sampled.broken_calls) == ([], (BrokenCall("ambiguous", "save"),))


def test_json_that_was_mended_is_named():
    text = "<tool_call>{'name': 'save', 'arguments': {'path': 'a.txt', 'text': 'hi',}}</tool_call>"
    assert_repaired(HERMES.say(text, TOOLS), "loose_json")


def test_a_value_with_no_tags_in_it_streams_to_its_end():
    events = QWEN.say(call_text("save", path="a<b>\n</div>", text="hi"), TOOLS).events
    assert max(len(event.arguments) for event in events if isinstance(event, CallDelta)) < 12


@THINKERS
def test_thinking_while_it_is_off_stays_out_of_the_text(dialect):
    thinking = dialect.thinking
    speaker = Speaker(dialect, opening=thinking.open + thinking.closing)
    for reasoning in ("", "hm"):
        outcome = speaker.say(
            f"{thinking.open}{reasoning}{thinking.closing}{dialect.text_header}Hi"
        )
        assert (outcome.sampled.reasoning, outcome.text) == (reasoning, "Hi")


@pytest.mark.parametrize("marker", ["</think>", "<think>\n\n</think>", "</tool_call>"])
def test_a_stray_marker_is_dropped_and_one_that_is_spoken_of_is_kept(marker):
    assert_repaired(QWEN.say(f"Hello.{marker}", TOOLS), "stray_marker", [], "Hello.")
    for text in (f"Write {marker} there.", f"It is `{marker}`.", f"So:\n```\n{marker}\n```"):
        assert QWEN.say(text, TOOLS).text == text
    answer = f'{{"a": "b.{marker.split()[-1]}"}}'
    assert QWEN.say(answer, output=JsonOutput({"type": "object"})).text == answer


@THINKERS
def test_a_turn_that_ends_right_after_its_thinking_goes_on_once(dialect):
    speaker, thinking = Speaker(dialect), dialect.thinking
    thought = speaker.tokens(f"{thinking.open}hm{thinking.close}")

    class Insistent(Script):
        def sample(self, logits, allowed=None):
            assert allowed is None or not allowed[END]
            return super().sample(logits)

    outcome = speaker.say(Insistent([*thought, END, *speaker.tokens(dialect.text_header + "Hi")]))
    assert (outcome.text, outcome.sampled.repairs) == ("Hi", (Repair("early_end"),))
    assert outcome.sampled.ids.count(END) == 1 and outcome.sampled.whole


def test_a_model_that_ends_again_is_believed():
    outcome = QWEN.say("<think>hm</think>")
    assert (outcome.written, outcome.sampled.reason) == ("<think>hm</think>\n\n", "end")


def test_a_repaired_call_ends_the_turn_where_only_one_is_wanted():
    call = call_text("save", **GOOD).removeprefix("<tool_call>")
    outcome = QWEN.say(call + "\n" + call, TOOLS, tool_choice=ToolChoice(parallel=False))
    assert (outcome.written, outcome.calls) == (call, [("save", GOOD)])
