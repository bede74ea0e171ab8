"""Continuations of a live reply, and the checkpoint that lets an edited call resume after them."""

import logging
import re

import pytest

from tests.support.agent import (
    SLACK_TOKENS,
    Agent,
    call_text,
    filler,
    forgetful,
    narrow,
    results,
    thought,
    with_arguments,
)
from tests.support.protocols import system, user
from tests.support.server import serve

START = [system(filler(60)), user("Write the notes.")]
CALL = call_text(path="a", content=filler(40))
CONTINUATIONS = {
    "budget": {"extra": {"reasoning_budget_tokens": 100}},
    "forced": {"force": "write_file"},
    # The turn ends inside its thinking; once that is closed, the model's own script calls the tool.
    "retry": {"say": filler(100)},
}


def start(**settings):
    return serve(narrow("hybrid", think_tokens=120), **settings)


@pytest.fixture(scope="module")
def with_live_end():
    with start(live_ckpt_min=64) as server:
        yield server


@pytest.fixture(scope="module")
def without_live_end():
    with start(live_ckpt_min=0) as server:
        yield server


def live_ends(caplog):
    return [int(n) for n in re.findall(r"checkpoint at the live end: (\d+) tokens", caplog.text)]


def edited_round(agent, first):
    turn = with_arguments(forgetful(first.turn), path="elsewhere.txt")
    answer = agent.ask([*START, turn, *results(turn)], max_tokens=1)
    assert "elsewhere.txt" in answer.prompt
    assert first.turn.reasoning.strip() in answer.prompt
    return answer


@pytest.mark.parametrize("kind", CONTINUATIONS)
def test_an_edited_call_resumes_at_the_live_end(with_live_end, kind, caplog):
    agent = Agent(with_live_end)
    with caplog.at_level(logging.INFO):
        first = agent.ask(START, **CONTINUATIONS[kind])
    assert first.stop == "calls"
    [live_end] = live_ends(caplog)
    assert live_end >= len(first.prompt_ids) + 100 - SLACK_TOKENS
    agent.ask([*START, forgetful(first.turn), *results(first.turn)], max_tokens=1).assert_floor()
    assert edited_round(agent, first).cached_tokens == live_end


@pytest.mark.parametrize("kind", CONTINUATIONS)
def test_without_a_live_end_it_resumes_at_the_turns_start(without_live_end, kind, caplog):
    agent = Agent(without_live_end)
    with caplog.at_level(logging.INFO):
        first = agent.ask(START, **CONTINUATIONS[kind])
    assert live_ends(caplog) == []
    assert edited_round(agent, first).cached_tokens == len(first.prompt_ids)


def test_the_wrap_up_sentence_is_for_the_model_alone(with_live_end):
    answer = Agent(with_live_end).ask(START, extra={"reasoning_budget_tokens": 30})
    seen = with_live_end.text_of(answer.reply_ids).partition("</think>")[0]
    given = answer.turn.reasoning.strip()
    assert seen.startswith(given)
    assert seen.removeprefix(given).strip().endswith(".")
    assert answer.turn.text is None


def test_short_thinking_takes_no_live_end(with_live_end, caplog):
    with caplog.at_level(logging.INFO):
        Agent(with_live_end).ask(START, say=thought(filler(40), CALL))
    assert live_ends(caplog) == []


def test_a_one_off_saves_no_state(with_live_end, caplog):
    agent = Agent(with_live_end)
    before = with_live_end.service.engine.stats().store
    with caplog.at_level(logging.INFO):
        agent.ask(START, extra={"strata_checkpoint": False})
    assert live_ends(caplog) == []
    assert with_live_end.service.engine.stats().store == before


@pytest.mark.parametrize("setting", [{"ckpt_reread": True}, {"prompt_cache": 0}])
def test_without_reuse_the_prompt_is_the_same_and_is_read_from_zero(setting, caplog):
    with start(live_ckpt_min=64, **setting) as server, caplog.at_level(logging.INFO):
        agent = Agent(server)
        first = agent.ask(START)
        second = agent.ask([*START, forgetful(first.turn), *results(first.turn)], max_tokens=1)
    sampled = first.prompt_ids + first.reply_ids[:-1]
    assert second.prompt_ids[: len(sampled)] == sampled
    assert second.cached_tokens == 0
    assert [(miss["cause"], miss["tokens"]) for miss in second.misses] == [
        ("reuse_off", len(sampled))
    ]
    assert live_ends(caplog) == []
