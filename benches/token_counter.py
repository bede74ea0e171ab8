"""Token counts from the model file's own template and vocabulary. No server has a say in them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from llama_cpp import Llama

from benches.client import Json, WorkloadError
from strata.errors import StartupError, StrataError
from strata.llama import load_vocabulary
from strata.template.jinja import Template
from strata.tokens import Tokens, common_prefix

_SENTINEL = "zq7sentinel7qz"


@dataclass(frozen=True)
class Extent:
    """A prompt in two parts: what a perfect cache would hold, and the floor."""

    held_tokens: int
    floor_tokens: int


class TokenCounter:
    def __init__(self, model: Path, tools: Sequence[Json]) -> None:
        self.vocabulary = vocabulary = load_vocabulary(model)
        metadata = Llama(str(model), vocab_only=True, verbose=False).metadata
        if "tokenizer.chat_template" not in metadata:
            raise StartupError(f"{model} has no chat template")
        source = metadata["tokenizer.chat_template"]
        self._template = Template(source, vocabulary.bos_text, vocabulary.eos_text)
        self._tools = tools
        self.trained_tokens = int(metadata[f"{metadata['general.architecture']}.context_length"])
        self.is_scripted: bool = metadata.get("general.name", "").startswith("scripted-")

    def count(self, messages: Sequence[Json]) -> int:
        return len(self._tokens(messages))

    def appended(self, messages: Sequence[Json]) -> Extent:
        """The floor starts at the token that ends the last assistant turn."""
        at = max(i for i, message in enumerate(messages) if message["role"] == "assistant")
        for marked in _marked(messages[at]):
            text = self._render([*messages[:at], marked, *messages[at + 1 :]])
            rest = self.vocabulary.tokenize(text.rpartition(_SENTINEL)[2]).tolist()
            ends = [i for i, token in enumerate(rest) if token in self.vocabulary.end_tokens]
            if _SENTINEL in text and ends:
                floor = len(rest) - ends[0]
                return Extent(self.count(messages) - floor, floor)
        raise WorkloadError("the template gives an assistant turn no end token")

    def changed(self, before: Sequence[Json], messages: Sequence[Json]) -> Extent:
        """The floor starts at the first token that differs from an earlier prompt."""
        tokens = self._tokens(messages)
        held = common_prefix(self._tokens(before), tokens)
        return Extent(held, len(tokens) - held)

    def _tokens(self, messages: Sequence[Json]) -> Tokens:
        return self.vocabulary.tokenize(self._render(messages))

    def _render(self, messages: Sequence[Json]) -> str:
        variables = {
            "messages": [_with_parsed_arguments(message) for message in messages],
            "tools": self._tools,
            "add_generation_prompt": True,
        }
        try:
            return self._template.render(variables, date.today())
        except StrataError as error:
            raise WorkloadError(str(error)) from error


def _marked(turn: Json) -> list[Json]:
    """The turn with a sentinel in its last call, and, for templates without calls, in its text."""
    in_text = turn | {"content": _SENTINEL}
    if "tool_calls" not in turn:
        return [in_text]
    *others, last = turn["tool_calls"]
    function = last["function"] | {"arguments": json.dumps({"value": _SENTINEL})}
    return [turn | {"tool_calls": [*others, last | {"function": function}]}, in_text]


def arguments_of(call: Json) -> Json:
    try:
        return dict(json.loads(call["function"]["arguments"]))
    except (ValueError, TypeError) as error:
        raise WorkloadError("a call's arguments are not a JSON object") from error


def _with_parsed_arguments(message: Json) -> Json:
    calls = [
        call | {"function": call["function"] | {"arguments": arguments_of(call)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
