"""Control tokens are no text, and the answer is no call."""

import json

import pytest

from strata.dialects import DIALECTS
from strata.dialects.formats import is_control
from strata.dialects.spelling import spell_calls
from strata.events import Repair
from strata.request import RawPrompt, Tool
from tests.support.replies import Speaker, each_dialect

TOOLS = [Tool("ls", parameters={"properties": {"path": {"type": "string"}}})]
CALL = ("ls", {"path": "."})
HARMONY = Speaker(DIALECTS["harmony"])


def controls(dialect):
    return [marker for marker in dialect.markers if is_control(marker)]


def written_call(dialect):
    return dialect.calls.address.replace("{name}", "ls") + spell_calls(dialect.calls, [CALL])


@each_dialect(lambda dialect: dialect.calls.has_marked_head and dialect.calls.closer)
def test_a_call_with_nothing_around_it_that_ends_the_turn_is_a_call(dialect):
    syntax = dialect.calls
    text = spell_calls(syntax, [CALL]).removeprefix(syntax.opener)
    outcome = Speaker(dialect).say(text.removesuffix(syntax.tail + syntax.closer), TOOLS)
    assert (outcome.calls, outcome.text) == ([CALL], "")


def test_so_are_several_such_calls():
    call = '<|tool_call_begin|>functions.ls:0<|tool_call_argument_begin|>{"path": "."}'
    outcome = Speaker(DIALECTS["kimi-k2"]).say(call * 2, TOOLS)
    assert (outcome.calls, outcome.text) == ([CALL] * 2, "")


# The markup of these two begins with plain pieces, which might have been text.
@each_dialect(lambda d: controls(d) and d.name not in ("apriel", "deepseek-v4.1"))
def test_a_limit_anywhere_in_the_markup_gives_no_text(dialect):
    speaker, thinking = Speaker(dialect), dialect.thinking
    thought = f"{thinking.open}hm{thinking.closing}" if thinking else ""
    if thinking and not is_control(thinking.close):
        thought = ""
    answer = dialect.text_header + "Hi" + dialect.message_end
    for text in (written_call(dialect), answer):
        tokens = speaker.tokens(thought + text)
        first = len(speaker.tokens(thought + text.partition('"')[0]))
        for limit in range(1, min(first, len(tokens)) + 1):
            outcome = speaker.say(tokens, TOOLS, max_tokens=limit)
            if dialect.calls.sign or dialect.text_header or text == answer:
                assert "Hi".startswith(outcome.text.strip()), outcome.written
            assert "hm".startswith(outcome.sampled.reasoning.strip()), outcome.written


@pytest.mark.parametrize("marker_tokens", [True, False])
def test_harmonys_other_header_is_no_text_either(marker_tokens):
    speaker = Speaker(HARMONY.dialect, marker_tokens=marker_tokens)
    tokens = speaker.tokens(" to=functions.ls<|channel|>commentary json<|message|>")
    for limit in range(1, len(tokens)):
        assert speaker.say(tokens, TOOLS, max_tokens=limit).text == ""


@each_dialect(controls)
@pytest.mark.parametrize("tools", [(), TOOLS], ids=["no tools", "tools"])
def test_a_control_token_is_text_only_in_code(dialect, tools):
    speaker = Speaker(dialect)
    for marker in set(controls(dialect)) - set(dialect.turn_ends):
        for lead in ("Hello.", "Use "):
            outcome = speaker.say(f"{dialect.text_header}{lead}{marker} (it)", tools)
            assert marker not in outcome.text and outcome.text.startswith(lead.strip())
        fenced = f"So:\n```\na {marker} b\n```\nDone."
        assert speaker.say(dialect.text_header + fenced, tools).text == fenced


def test_a_dropped_token_is_reported_and_its_spelling_is_only_text():
    header, text = HARMONY.tokens(HARMONY.dialect.text_header), "Use <|constrain|> here"
    outcome = HARMONY.say(header + HARMONY.tokens(text))
    assert (outcome.text, outcome.sampled.repairs) == ("Use  here", (Repair("stray_marker"),))
    assert HARMONY.say(header + list(text.encode()), TOOLS).text == text
    assert HARMONY.say(text, prompt=RawPrompt("x")).text == text


@each_dialect(lambda dialect: dialect.text_headers)
def test_what_is_marked_as_the_answer_never_becomes_a_call(dialect):
    bare = json.dumps({"name": "ls", "arguments": CALL[1]})
    texts = [bare, f"<tool_call>\n{bare}\n</tool_call>"]
    if dialect.name == "muse":
        texts.append(spell_calls(dialect.calls, [CALL]))
    for text in texts:
        outcome = Speaker(dialect).say(dialect.text_header + text, TOOLS)
        assert (outcome.text, outcome.calls, outcome.sampled.broken_calls) == (text, [], ())


def test_only_the_final_channel_is_harmonys_answer():
    bare = json.dumps({"name": "ls", "arguments": CALL[1]})
    assert HARMONY.say(f"<|channel|>final <|constrain|>json<|message|>{bare}", TOOLS).text == bare
    assert HARMONY.say(f"<|channel|>commentary<|message|>{bare}", TOOLS).calls == [CALL]
    text = "<|channel|>final<|message|>Looking." + written_call(HARMONY.dialect)
    assert HARMONY.say(text, TOOLS).calls == [CALL]
