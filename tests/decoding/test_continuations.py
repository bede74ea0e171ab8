"""Tokens that Strata adds to a live reply."""

import math

import numpy as np
import pytest

from strata.decoding.factory import WRAP_UP
from strata.decoding.logprobs import token_logprobs
from strata.dialects import DIALECTS
from strata.errors import InvalidRequestError
from strata.events import TokenLogprobs
from strata.request import JsonOutput, Tool, ToolChoice
from tests.support.agent import call_text
from tests.support.replies import END, Script, Speaker, each_dialect

QWEN = Speaker(DIALECTS["qwen3-coder"], opening="<think>\n")
TOOLS = [Tool(name, parameters={"properties": {"s": {"type": "string"}}}) for name in "fg"]
EVERY_THINKER = each_dialect(lambda dialect: dialect.thinking)


@EVERY_THINKER
@pytest.mark.parametrize("marker_tokens", [True, False])
def test_the_budget_closes_the_thinking_at_a_whole_character(dialect, marker_tokens):
    speaker = Speaker(dialect, marker_tokens=marker_tokens, opening=dialect.thinking.open)
    outcome = speaker.say(f"ab😀{dialect.text_header}Hi", reasoning_budget_tokens=3)
    assert outcome.written == f"ab😀{WRAP_UP}{dialect.thinking.closing}{dialect.text_header}Hi"
    sampled = outcome.sampled
    assert (sampled.reasoning, outcome.text, sampled.reasoning_closed) == ("ab😀", "Hi", True)
    thought = b"".join(map(speaker.vocabulary.piece, sampled.ids[: sampled.reasoning_tokens]))
    assert thought.decode().endswith(dialect.think_close)
    assert outcome.live_ends == [len("ab😀".encode())]


def test_the_requests_budget_overrides_the_servers():
    speaker = Speaker(QWEN.dialect, opening="<think>\n", reasoning_budget=0)
    assert speaker.say("Hi").written == "\n</think>\n\nHi"
    assert speaker.say("hm</think>Hi", reasoning_budget_tokens=-1).sampled.reasoning == "hm"


def test_the_budgets_message_is_the_requests_or_else_the_servers():
    speaker = Speaker(QWEN.dialect, opening="<think>\n", reasoning_budget_message=" Stop.")
    assert speaker.say("abHi", reasoning_budget_tokens=2).written == "ab Stop.\n</think>\n\nHi"
    assert speaker.say("Hi", reasoning_budget_tokens=0).written == " Stop.\n</think>\n\nHi"
    outcome = speaker.say("abHi", reasoning_budget_tokens=2, reasoning_budget_message="")
    assert outcome.written == "ab\n</think>\n\nHi"


@pytest.mark.parametrize("marker_tokens", [True, False])
def test_the_budgets_message_is_only_text(marker_tokens):
    speaker = Speaker(QWEN.dialect, opening="<think>\n", marker_tokens=marker_tokens)
    message = "<|eos|></think>x"
    outcome = speaker.say("abHi", reasoning_budget_tokens=2, reasoning_budget_message=message)
    assert (outcome.sampled.reasoning, outcome.text) == ("ab", "Hi")


def test_appended_tokens_count_towards_the_limit():
    sampled = QWEN.say("abcdef", reasoning_budget_tokens=3, max_tokens=8).sampled
    assert (len(sampled.ids), sampled.reason, sampled.reasoning) == (8, "length", "abc")


@EVERY_THINKER
def test_a_turn_that_ends_inside_its_thinking_goes_on(dialect):
    speaker = Speaker(dialect)
    tokens = [*speaker.tokens(dialect.thinking.open + "hm"), END]
    outcome = speaker.say(tokens + speaker.tokens(dialect.text_header + "Hi"), TOOLS)
    assert (outcome.sampled.reasoning, outcome.text, outcome.sampled.whole) == ("hm", "Hi", True)
    assert outcome.sampled.ids.count(END) == 1
    assert outcome.live_ends == [len(tokens) - 1]


def test_the_live_end_is_where_the_thinking_closes():
    outcome = QWEN.say("hm\n</think>\n\nHi")
    assert outcome.live_ends == [outcome.sampled.reasoning_tokens] == [4]


@EVERY_THINKER
def test_a_forced_call_follows_the_thinking(dialect):
    speaker, thinking = Speaker(dialect), dialect.thinking
    script = Script(speaker.tokens(f"{thinking.open}hm{thinking.close}Sorry"), prefer=b")}/<")
    outcome = speaker.say(script, TOOLS, tool_choice=ToolChoice("required", ("g",)), max_tokens=400)
    assert f"hm{thinking.close}{thinking.after_close}{dialect.calls.opening}" in outcome.written
    assert (outcome.sampled.reasoning, outcome.text) == ("hm", "")
    assert [name for name, _ in outcome.calls] == ["g"]
    assert outcome.live_ends == [outcome.sampled.reasoning_tokens]


def test_a_call_inside_the_thinking_stands_only_if_it_is_allowed():
    choice = ToolChoice("required", ("g",))
    assert QWEN.say(call_text("g", s="x"), TOOLS, tool_choice=choice).calls == [("g", {"s": "x"})]
    script = Script(QWEN.tokens(call_text("f", s="x")), prefer=b"/")
    outcome = QWEN.say(script, TOOLS, tool_choice=choice)
    assert (outcome.sampled.reasoning, outcome.calls) == (call_text("f", s="x"), [("g", {})])


def test_names_restrict_a_free_choice():
    script = Script(QWEN.tokens("</think>Well.\n<tool_call>\n<function=f"), prefer=b"/")
    outcome = QWEN.say(script, TOOLS, tool_choice=ToolChoice("auto", ("g",)))
    assert (outcome.text, outcome.calls) == ("Well.", [("g", {})])


def test_a_forced_tool_must_exist():
    with pytest.raises(InvalidRequestError, match="'h'"):
        QWEN.say("", TOOLS, tool_choice=ToolChoice("required", ("h",)))
    with pytest.raises(InvalidRequestError, match="no tools"):
        QWEN.say("", tool_choice=ToolChoice("required"))


def test_json_output_holds_only_what_follows_the_thinking():
    script = Script(QWEN.tokens("free\n</think>\n\nSure"), prefer=b"{}")
    outcome = QWEN.say(script, output=JsonOutput({"type": "object"}))
    assert (outcome.sampled.reasoning, outcome.text) == ("free", "{}")


def test_every_token_gets_log_probabilities_from_a_row_of_its_own():
    outcome = QWEN.say("abcHi", reasoning_budget_tokens=3, top_logprobs=2)
    entries = [event for event in outcome.events if isinstance(event, TokenLogprobs)]
    assert tuple(entry.chosen.token for entry in entries) == outcome.sampled.ids
    assert {len(step.tokens) for step in outcome.steps} == {1}


def spelled_by_part(outcome):
    parts = {"text": b"", "reasoning": b"", "other": b""}
    for event in outcome.events:
        if isinstance(event, TokenLogprobs):
            parts[event.part] += event.chosen.piece
    return parts["reasoning"].decode(), parts["text"].decode()


@EVERY_THINKER
@pytest.mark.parametrize("marker_tokens", [True, False])
def test_log_probabilities_say_which_part_their_token_spells(dialect, marker_tokens):
    speaker, thinking = Speaker(dialect, marker_tokens=marker_tokens), dialect.thinking
    text = "e>Yes <b\n\n😀 to"
    script = f"{thinking.open}a é{thinking.closing}{dialect.text_header}{text}"
    assert spelled_by_part(speaker.say(script, TOOLS, top_logprobs=0)) == ("a é", text)


def test_no_unseen_token_is_among_the_contents_log_probabilities():
    outcome = QWEN.say("abYes STOP", reasoning_budget_tokens=2, top_logprobs=0, stop=("STOP",))
    assert spelled_by_part(outcome) == ("ab", "Yes ")
    outcome = QWEN.say("ab</think>Yes\n" + call_text("f", s="Yes"), TOOLS, top_logprobs=0)
    assert spelled_by_part(outcome) == ("ab", "Yes")


def test_log_probabilities_are_normalised_and_finite():
    logits = np.array([0, math.log(3), -np.inf], np.float32)
    entry = token_logprobs(logits, 2, 2, QWEN.vocabulary)
    assert [math.exp(top.logprob) for top in entry.top] == pytest.approx([0.75, 0.25])
    assert math.isfinite(entry.chosen.logprob)
