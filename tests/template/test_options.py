"""What a request's effort, its switch for thinking and the date do to a prompt."""

from dataclasses import replace
from datetime import date
from functools import cache

import pytest

from strata.request import Conversation
from strata.template.effort import LEVELS
from strata.template.format import ChatFormat, Frame
from strata.template.probing import DAY, QUESTION
from tests.support.agent import filler, results
from tests.support.assets import SMOLLM3, template_path
from tests.support.programs import needs_hub
from tests.support.protocols import system, user
from tests.support.replies import ByteVocabulary
from tests.template.dry import DryAgent, DryServer

# The template's variable, and its value for each of `LEVELS`. None is the template's default.
EFFORTS = {
    "tencent-Hy3": ("reasoning_effort", "low low high high high high"),
    "Kimi-K3": ("thinking_effort", "low low high high max max"),
    "IFM-K2-Horizon": ("reasoning_effort", "low low medium high high high"),
    "openai-gpt-oss-120b": ("reasoning_effort", "low low medium high high high"),
    "deepseek-ai-DeepSeek-V4": ("reasoning_effort", "None None None None max max"),
    "deepseek-ai-DeepSeek-V4-Flash-0731": ("reasoning_effort", "None None None high max max"),
    "thinkingmachines-Inkling": ("reasoning_effort", "minimal low medium high max max"),
    "upstage-Solar-Open-100B": ("reasoning_effort", "minimal low high high high high"),
    "muse-glimmer": ("reasoning_strength", "low low medium high high high"),
    "muse-spark": ("reasoning_effort", "minimal low medium high high high"),
}


@cache
def chat_format(name):
    return ChatFormat(ByteVocabulary(), template_path(name).read_text(), None)


def rendered(name, effort, **own_options):
    """`own_options` reach the template with nothing of Strata's in between."""
    chat = chat_format(name)
    style = chat.style(Conversation((), effort=effort))
    style = replace(style, options=style.options | own_options)
    return chat.whole([QUESTION], Frame([], style, DAY))


@pytest.mark.parametrize("name", EFFORTS)
def test_an_effort_gets_the_templates_nearest_level(name):
    variable, levels = EFFORTS[name]
    for effort, level in zip(LEVELS, levels.split(), strict=True):
        own = {} if level == "None" else {variable: level}
        assert rendered(name, effort) == rendered(name, None, **own), effort
    assert rendered(name, LEVELS[0]) != rendered(name, LEVELS[-1])


@pytest.mark.parametrize("name", ["tencent-Hy3", "Kimi-K3"])
def test_a_word_that_the_template_refuses_gets_its_default(name):
    assert rendered(name, "ludicrous") == rendered(name, None)


def test_an_option_with_a_marker_gives_the_same_key_after_a_restart():
    source = template_path("openai-gpt-oss-120b").read_text()
    conversation = Conversation((), template_options={"model_identity": "Never write <|end|>."})
    first, second = (ChatFormat(ByteVocabulary(), source, None) for _ in range(2))
    assert first.style(conversation).key == second.style(conversation).key


def test_an_answers_schema_is_shown_even_where_there_is_no_message():
    server = DryServer("Qwen3.5-4B")
    prompt = server.builder.build(Conversation((), prefill="{"), bytes(16), "The schema.")
    assert "The schema." in server.text_of(prompt.ids.tokens.tolist())


@pytest.mark.parametrize("top", ["system text", "tools", "both"])
def test_a_new_conversation_with_thinking_off_is_told_the_cause(top):
    needs_hub(SMOLLM3)
    agent = DryAgent(DryServer(SMOLLM3))
    start = [] if top == "tools" else [system(filler(300))]
    tools = {"tools": ()} if top == "system text" else {}
    agent.ask([*start, user("One.")], say="Yes.", **tools)
    answer = agent.ask([*start, user("Two.")], thinking=False, **tools)
    [miss] = answer.misses
    assert miss["where"] == "options[enable_thinking]"
    assert miss["tokens"] > len(answer.prompt_ids) / 2


def test_so_is_one_that_has_the_switch_in_its_system_text():
    needs_hub(SMOLLM3)
    agent = DryAgent(DryServer(SMOLLM3))
    agent.ask([system(filler(300)), user("One.")], (), say="Yes.")
    [miss] = agent.ask([system(f"{filler(300)} /no_think"), user("Two.")], ()).misses
    assert "system text, changed" in miss["detail"]
    assert miss["tokens"] > 300


def test_past_midnight_the_date_moves_on_where_the_history_is_rendered_anew(monkeypatch):
    agent = DryAgent(DryServer("openai-gpt-oss-120b"))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    messages = [system(filler(100)), user("Go.")]
    first = agent.ask(messages, say=thought + "commentary to=functions.grep<|message|>{}<|call|>")
    assert "2026-03-14" in first.prompt

    class Tomorrow(date):
        today = staticmethod(lambda: date(2026, 3, 15))

    monkeypatch.setattr("strata.prompt.builder.date", Tomorrow)
    messages += [first.turn, *results(first.turn)]
    second = agent.ask(messages, say=thought + "final<|message|>Done.<|return|>")
    assert "2026-03-14" in second.prompt
    assert second.misses == []
    third = agent.ask([*messages, second.turn, user("More.")])
    assert "2026-03-15" in third.prompt
    assert third.misses == [], "it was read ahead with the new date"

    Tomorrow.today = staticmethod(lambda: date(2026, 3, 16))
    late = agent.ask([*messages, second.turn, user("More.")])
    assert "2026-03-16" in late.prompt
    assert [miss["where"] for miss in late.misses] == ["date"]
