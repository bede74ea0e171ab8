"""Templates that write no calls: Strata writes them into a turn's text."""

import pytest

from strata.dialects import DIALECTS, spell_calls
from strata.request import Conversation, Tool
from strata.template.format import ChatFormat, Frame
from strata.template.probing import DAY, QUESTION, TOOL, tool_round
from tests.support.assets import template_path
from tests.support.replies import ByteVocabulary, Speaker

LFM2_TOKENS = ("<|tool_call_start|>", "<|tool_call_end|>")


def rendered(name, tokens=(), dialect=None):
    chat = ChatFormat(ByteVocabulary(tokens), template_path(name).read_text(), dialect)
    frame = Frame([TOOL], chat.style(Conversation(())), DAY)
    return chat.dialect.name, chat.whole([QUESTION, *tool_round(1)], frame)


def test_the_vocabulary_names_the_family_of_a_template_that_only_lists_tools():
    dialect, text = rendered("LFM2.5-Instruct", LFM2_TOKENS)
    assert dialect == "lfm2"
    assert text.startswith("<|im_start|>system\nList of tools: [")
    assert text.endswith(
        '<|tool_call_start|>[probe_tool(probe_key="ProbeValue1")]<|tool_call_end|><|im_end|>\n'
        "<|im_start|>tool\nProbeResult1<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_template_that_knows_no_tools_gets_hermes_json():
    dialect, text = rendered("microsoft-Phi-3.5-mini-instruct", LFM2_TOKENS)
    assert dialect == "hermes"
    assert '{"name": "probe_tool", "arguments": {"probe_key": "ProbeValue1"}}' in text
    assert "<tool_response>\nProbeResult1\n</tool_response>" in text


def test_a_chosen_dialect_is_written_where_the_template_would_lose_the_call():
    _, text = rendered("google-gemma-2-2b-it", dialect="qwen3-coder")
    assert "<function=probe_tool>\n<parameter=probe_key>\nProbeValue1\n</parameter>" in text
    assert "ProbeResult1" in text


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_what_strata_writes_it_also_reads(dialect):
    arguments = {"text": 'a "b"\né', "count": 2, "flags": [True, {"k": None}]}
    calls = [("f", arguments), ("f", {})][: 1 + dialect.calls.parallel]
    tools = [Tool("f", parameters={"properties": {"text": {"type": "string"}}})]
    assert Speaker(dialect).say(spell_calls(dialect.calls, calls), tools).calls == calls
