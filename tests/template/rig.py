"""A real template on the scripted hybrid, with its special tokens added to the vocabulary."""

import json
import re
from contextlib import contextmanager
from datetime import date
from functools import cache

from strata.template.jinja import Template
from tests.support.agent import TOOLS
from tests.support.assets import edited_template, scripted, template_names, template_path
from tests.support.protocols import CHAT
from tests.support.server import serve

_SPECIAL = re.compile(
    r"<\|[\w:\"]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|\[/?[A-Z_]{4,}\]|</?(?:seed|minimax):\w+>"
    r"|<\|ifm\|im_start\|>|<beginning_of_sentence>"
)
# The tokens with which these models end a turn. The vocabulary's own is `<|im_end|>`.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>"),
    *("<｜end▁of▁sentence｜>", "<|end_of_text|>", "[e~[", "<|observation|>", "<seed:eos>"),
    *("<SPECIAL_12>", "<|END_OF_TURN_TOKEN|>", "<end_of_turn>", "<end_of_sentence>", "<|end|>"),
    *("<|assistant_end|>", "<|end_of_msg|>", "<|role_end|>", "<|eot|>", "</assistant>"),
    *("<|ifm|im_end|>", "<|content_model_end_sampling|>", "<|calls|>", "<|message_sep|>"),
    *("<｜hy_eos:opensource｜>",),
)
KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}
KEEP_REASONING |= {"truncate_history_thinking": False, "think_render_option": "all"}


@cache
def _all_special_tokens():
    sources = "".join(template_path(name).read_text() for name in [*template_names(), "llama-4"])
    return sorted(set(_SPECIAL.findall(sources)) - {*_ENDS, "<|im_end|>"})


def model_for(path):
    """Templates that end their turns alike share a model file."""
    source = path.read_text().replace("hy_eos{}", "hy_eos:opensource")
    ends = [end for end in _ENDS if end in source]
    ends += ["<|flush|>"] * ("<|calls|>" in ends)
    ends += ["<|user|>"] * ("<|observation|>" in ends)
    # Harmony's and Solar's ends a message, and not the turn.
    inner = ["<|end|>"] if {"<|call|>", "<|calls|>"} & {*ends} else []
    ends = [end for end in ends if end not in inner]
    return scripted(width=128, markers=_all_special_tokens() + inner, end_markers=ends)


@contextmanager
def serve_template(name, edits=(), **settings):
    path = edited_template(name, edits)
    with serve(model_for(path), chat_template_file=path, ctx_size=4096, **settings) as server:
        yield server


@cache
def _compiled(name, bos_text, eos_text):
    return Template(template_path(name).read_text(), bos_text, eos_text)


class Reference:
    """The template's own rendering, with none of Strata's shaping in between."""

    def __init__(self, server, name):
        vocabulary = server.vocabulary
        self._template = _compiled(name, vocabulary.bos_text, vocabulary.eos_text)
        self._reasoning_as_block = "Ministral" in name
        self._ends = [server.text_of([token]) for token in vocabulary.end_tokens]

    def render(self, messages, generation_prompt=True, tools=TOOLS):
        body = CHAT.body(messages, tools)
        for message in body["messages"]:
            message["content"] = message["content"] or ""
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            if message["role"] == "tool":
                message["name"] = "write_file"
            if reasoning := message.get("reasoning_content"):
                message["thinking"] = message["reasoning"] = reasoning
                if self._reasoning_as_block:
                    text = {"type": "text", "text": message["content"]}
                    message["content"] = [{"type": "thinking", "thinking": reasoning}, text]
        options = {"enable_thinking": True, "thinking": True, **KEEP_REASONING}
        options["add_generation_prompt"] = generation_prompt
        return self._template.render(body | options, date.today())

    def through_end(self, text):
        """The text through its first end token, if it has one."""
        stops = [text.index(end) + len(end) for end in self._ends if end in text]
        return text[: min(stops, default=len(text))]

    def after_end(self, text, words):
        """From the first end token after the last occurrence of `words`."""
        rest = text.rpartition(words)[2]
        return rest[min(rest.index(end) for end in self._ends if end in rest) :]
