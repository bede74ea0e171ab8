"""Templates that write no calls: Strata writes them into a turn's text."""

import pytest

from strata.dialects import DIALECTS
from strata.dialects.spelling import example_call, spell_calls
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


def with_instructions(words, variable="tools"):
    """A template that lists tools after these words, and knows neither calls nor results."""
    source = (
        "{% if TOOLS %}<|im_start|>system\n" + words + "\n{{ TOOLS | tojson }}<|im_end|>\n"
        "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    chat = ChatFormat(ByteVocabulary(), source.replace("TOOLS ", f"{variable} "), None)
    frame = Frame([TOOL], chat.style(Conversation(())), DAY)
    return chat, chat.whole([QUESTION, *tool_round(1)], frame)


@pytest.mark.parametrize("variable", ["tools", "xml_tools"])
@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "glm-4.6", "minimax-m2", "seed-oss"])
def test_the_dialect_is_the_one_that_the_instructions_show(name, variable):
    syntax = DIALECTS[name].calls
    chat, text = with_instructions(f"Call like this:\n{example_call(syntax)}", variable)
    assert (chat.dialect.name, chat.warning) == (name, None)
    assert text.startswith("<|im_start|>system\nCall like this:")
    assert spell_calls(syntax, [(TOOL.name, {"probe_key": "ProbeValue1"})]) in text
    assert "To call a tool" not in text


def test_a_list_without_a_syntax_is_kept_and_gets_only_the_syntax():
    chat, text = with_instructions("These exist:")
    assert (chat.dialect.name, chat.warning) == ("hermes", None)
    assert "These exist:" in text and "To call a tool, write" in text
    assert text.count(TOOL.description) == 1


def test_instructions_in_an_unknown_syntax_are_replaced_with_a_warning():
    chat, text = with_instructions("Call a tool as @@name(key: value)@@")
    assert "does not know" in chat.warning
    assert "@@" not in text and "To call a tool, write" in text
