"""Escaping, on real vocabularies."""

import random

import pytest

from strata.llama import load_vocabulary
from strata.request import Conversation, Message, Tool, ToolCall
from strata.template.escaping import PromptTokenizer
from strata.template.format import ChatFormat, Frame
from strata.template.jinja import Template
from strata.template.probing import DAY, QUESTION
from tests.support.assets import template_path, vocabulary_path
from tests.support.replies import ByteVocabulary

FRAMES = {
    "qwen35": ("<|im_start|>user\n", "<|im_end|>\n"),
    "llama-spm": ("<s>[INST] ", " [/INST]</s>"),
    "llama-bpe": ("<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|>"),
    "gemma-4": ("<|turn>user\n", "<turn|>\n"),
    "phi-3": ("<|user|>\n", "<|end|>\n"),
}


@pytest.fixture(scope="module", params=FRAMES)
def setting(request):
    vocabulary, (head, tail) = (
        load_vocabulary(vocabulary_path(request.param)),
        FRAMES[request.param],
    )
    return vocabulary, PromptTokenizer(vocabulary, ["</think>"], head + tail), head, tail


def texts(pieces, count=100):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(count)]


@pytest.mark.parametrize("cache_scope", [None, b"scope"])
def test_ordinary_text_gets_the_ids_of_one_whole_tokenization(setting, cache_scope):
    vocabulary, tokenizer, head, tail = setting
    for text in texts(["a", " the", "\n", "    ", "<b>", "é", "🦀", "12", "<", "|"]):
        escaped = f"{head}{tokenizer.flag(tokenizer.escape(text))}{tail}" * 2
        encoded = tokenizer.encode(escaped, mid_text=False, cache_scope=cache_scope)
        assert encoded.tokens.tolist() == vocabulary.tokenize(f"{head}{text}{tail}" * 2).tolist()


def test_markers_stay_text_and_gain_no_space(setting):
    vocabulary, tokenizer, _, _ = setting
    control = set(vocabulary.control_tokens.values())
    markers = sorted(vocabulary.control_tokens)[:20]
    for text in texts([*markers, "</think>", "<", ">", "a", " b"]):
        tokens = tokenizer.encode(tokenizer.escape(text), mid_text=True).tokens.tolist()
        assert control.isdisjoint(tokens)
        assert b"</think>" not in map(vocabulary.piece, tokens)
        assert b"".join(map(vocabulary.piece, tokens)).decode() == text


def called(key, result="Done."):
    turn = Message("assistant", calls=(ToolCall("call_1", "f", f'{{"{key}": 1}}'),))
    return [QUESTION, turn, Message("tool", result, call_id="call_1")]


@pytest.mark.parametrize(
    ("name", "marker", "messages", "keyword"),
    [
        ("HuggingFaceTB-SmolLM3-3B", "<|eos|>", [Message("system", "<|e/thinkos|>"), QUESTION], ""),
        ("NVIDIA-Nemotron-Nano-v2", "<|eos|>", [Message("user", "<|e/no_thinkos|>")], ""),
        ("NVIDIA-Nemotron-Nano-v2", "[INST]", called("a", "INST] and so on"), ""),
        ("Qwen3.5-4B", "<|eos|>", called("<|eos|"), ""),
        ("Qwen3-Coder", "<|eos|>", [QUESTION], "|eos|"),
        ("Qwen3-Coder", "</s>", [QUESTION], "s"),
        ("Qwen3-Coder", "</s>", [QUESTION], "s> and so on"),
    ],
)
def test_a_template_completes_no_marker_from_a_clients_text(name, marker, messages, keyword):
    vocabulary = ByteVocabulary(["[INST]", "</s>"])
    vocabulary.control_tokens |= vocabulary.user_defined_tokens
    chat = ChatFormat(vocabulary, template_path(name).read_text(), None)
    tool = Tool("f", parameters={"properties": {"a": {keyword: 1}}})
    text = chat.whole(messages, Frame([tool], chat.style(Conversation(())), DAY))
    tokens = chat.tokenizer.encode(text, mid_text=False).tokens.tolist()
    assert marker.encode() in b"".join(map(vocabulary.piece, tokens))
    assert vocabulary.control_tokens[marker] not in tokens


@pytest.mark.parametrize(("name", "key"), [("MiniMax-M3", "name"), ("Qwen3-Coder", "role")])
def test_a_key_that_the_template_looks_up_completes_no_marker_either(name, key):
    vocabulary = ByteVocabulary([f"</{key}>"])
    vocabulary.control_tokens |= vocabulary.user_defined_tokens
    chat = ChatFormat(vocabulary, template_path(name).read_text(), None)
    tool = Tool("my_tool", parameters={"properties": {"a": {key: 1}}})
    style = chat.style(Conversation((), template_options={key: key}))
    text = chat.whole(called(key), Frame([tool], style, DAY))
    tokens = chat.tokenizer.encode(text, mid_text=False).tokens.tolist()
    shown = b"".join(map(vocabulary.piece, tokens)).decode()
    assert f"</{key}>" in shown and "my_tool" in shown
    assert vocabulary.control_tokens[f"</{key}>"] not in tokens


def test_a_template_finds_a_key_that_is_a_tags_name():
    source = "{{ a.s }} {{ a.s == 's' }} {{ a.s != 's' }} {{ 's' in a }}"
    tokenizer = PromptTokenizer(ByteVocabulary(["<s>"]), ["<s>"], source)
    text = Template(source, "", "").render({"a": tokenizer.escape_json({"s": "s"})}, DAY)
    assert tokenizer.plain(text) == "s True False True"


@pytest.mark.parametrize("text", ["/no_think Hi.", " /think\n/no_think  Hi.", "Hi. /no_think"])
def test_a_flagged_message_is_trimmed_after_a_word_that_the_template_deletes(text):
    source = template_path("NVIDIA-Nemotron-Nano-v2").read_text()
    chat = ChatFormat(ByteVocabulary([]), source, None)
    frame = Frame([], chat.style(Conversation(())), DAY)
    shown = chat.whole([Message("user", chat.tokenizer.flag(text))], frame)
    assert "User\nHi.\n<" in chat.tokenizer.plain(shown)


def test_a_marker_within_a_special_token_does_not_hide_that():
    vocabulary = ByteVocabulary(["<<think>>"])
    tokenizer = PromptTokenizer(vocabulary, ["<think>"], "<<think>>")
    encoded = tokenizer.encode(tokenizer.escape("<<think>>"), mid_text=True)
    assert encoded.tokens.tolist() == [*b"<<think>>"]


def test_a_flag_lies_where_no_other_message_would_differ(setting):
    vocabulary, tokenizer, head, tail = setting
    before = f"{head}Earlier.{tail}{head}"
    encoded = tokenizer.encode(f"{before}{tokenizer.flag('?')}{tail}", mid_text=False)
    [flag] = encoded.flags
    assert flag >= len(vocabulary.tokenize(before)) - 4
    for text in texts(["a", " the", "\n", "<", "🦀"]):
        assert vocabulary.tokenize(before + text)[:flag].tolist() == encoded.tokens[:flag].tolist()
