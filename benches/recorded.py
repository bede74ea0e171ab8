"""A recorded conversation, one OpenAI chat message a line, as the rounds of a model's tokens."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import msgspec
import numpy as np

from strata.errors import StrataError
from strata.template.jinja import Template
from strata.tokens import Tokens, Vocabulary, common_prefix

_USER = {"role": "user", "content": "?"}
_SENTINEL = "zq7sentinel7qz"


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict = "{}"


class _Call(msgspec.Struct):
    function: _Function
    id: str = "call00000"


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""

    def for_template(self) -> dict:
        content = self.content or ""
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": text, "tool_call_id": self.tool_call_id}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        for call in self.tool_calls or ():
            given = call.function.arguments
            arguments = json.loads(given or "{}") if isinstance(given, str) else given
            function = {"name": call.function.name, "arguments": arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return message


@dataclass(frozen=True)
class Round:
    # What the prompt has beyond the last round's reply.
    read: Tokens
    # With its end token.
    reply: Tokens


def read_messages(path: Path) -> list[dict]:
    messages = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                messages.append(msgspec.convert(json.loads(line), _Message).for_template())
        except (ValueError, msgspec.ValidationError) as error:
            raise StrataError(f"line {number} is no chat message: {error}") from error
    return messages


def rounds(messages: list[dict], template: Template, vocabulary: Vocabulary) -> Iterator[Round]:
    """Each round is rendered behind a stand-in for its history, which is never rewritten."""

    def render(*shown: dict, opens: bool, thinks: bool) -> str:
        variables = {"messages": shown, "add_generation_prompt": opens, "enable_thinking": thinks}
        return template.render(variables, date.today())

    history, new = [], []
    for message in messages:
        if message["role"] != "assistant":
            # Templates take a system message only at the start.
            is_late = message["role"] == "system" and (history or new)
            new.append(message | {"role": "user"} if is_late else message)
            continue
        thinks = "reasoning_content" in message
        read = render(*history, *(new or [_USER]), opens=True, thinks=thinks)
        whole = vocabulary.tokenize(render(_USER, message, opens=False, thinks=thinks))
        opening = vocabulary.tokenize(render(_USER, opens=True, thinks=thinks))
        reply = whole[common_prefix(whole, opening) :]
        ends = np.flatnonzero(np.isin(reply, list(vocabulary.end_tokens)))
        yield Round(
            vocabulary.tokenize(read.rpartition(_SENTINEL)[2], mid_text=bool(history)),
            reply[: ends[-1] + 1] if len(ends) else reply,
        )
        history, new = [_USER, {"role": "assistant", "content": _SENTINEL}], []
