"""Recast escaped messages and tools into what one template accepts."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from strata.conversation import Message, Tool, ToolCall
from strata.prompt.arguments import parse_arguments
from strata.prompt.tokenizer import PromptTokenizer

Json = dict[str, Any]

_TOOL_LIST = "# Tools\n\nYou can call these tools:\n<tools>\n{}\n</tools>"
_HERMES_USAGE = (
    "\n\nTo call a tool, write:\n<tool_call>\n"
    '{"name": "the tool\'s name", "arguments": {"a parameter": "its value"}}\n</tool_call>'
)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a template can do. `probing` finds each by trying it."""

    leading_system: bool = True
    late_system: bool = True
    user_after_user: bool = True
    user_after_result: bool = True
    lists_tools: bool = True
    # Without this, calls and results are written into the text as Hermes JSON.
    writes_calls: bool = True
    parallel_calls: bool = True
    text_beside_calls: bool = True
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    nine_character_ids: bool = False


class Shaper:
    def __init__(self, traits: Traits, tokenizer: PromptTokenizer) -> None:
        self.traits = traits
        self._tokenizer = tokenizer

    def variables(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Json:
        """The template's `messages` and `tools`."""
        listed = [self._tool(tool) for tool in tools]
        escaped = [self._escaped(message) for message in messages]
        if listed and not self.traits.lists_tools:
            escaped = self._with_tool_list(escaped, listed)
            listed = []
        if not self.traits.writes_calls:
            escaped = [self._as_hermes(message) for message in escaped]
        elif not self.traits.parallel_calls:
            escaped = list(_as_pairs(escaped))
        shaped = self._joined(escaped)
        names = {call.id: call.name for message in shaped for call in message.calls}
        variables: Json = {"messages": [self._message(message, names) for message in shaped]}
        # Some templates take an empty list for a list of tools.
        return variables | {"tools": listed} if listed else variables

    def _tool(self, tool: Tool) -> Json:
        parameters = tool.parameters or {"type": "object", "properties": {}}
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": self._tokenizer.escape_json(function)}

    def _escaped(self, message: Message) -> Message:
        """Arguments wait until they are parsed: JSON escapes could hide a marker."""
        escape = self._tokenizer.escape
        calls = tuple(replace(call, name=escape(call.name)) for call in message.calls)
        return replace(
            message, text=escape(message.text), reasoning=escape(message.reasoning), calls=calls
        )

    def _arguments(self, call: ToolCall) -> Any:
        return self._tokenizer.escape_json(parse_arguments(call.arguments))

    def _with_tool_list(self, messages: list[Message], tools: list[Json]) -> list[Message]:
        text = _TOOL_LIST.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        if not self.traits.writes_calls:
            text += _HERMES_USAGE
        if messages and messages[0].role == "system":
            return [_join(messages[0], Message("system", text)), *messages[1:]]
        return [Message("system", text), *messages]

    def _as_hermes(self, message: Message) -> Message:
        if message.role == "tool":
            return Message("user", f"<tool_response>\n{message.text}\n</tool_response>")
        if not message.calls:
            return message
        bodies = (
            json.dumps({"name": call.name, "arguments": self._arguments(call)}, ensure_ascii=False)
            for call in message.calls
        )
        lines = [message.text.strip(), *(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)]
        return replace(message, text="\n".join(filter(None, lines)), calls=())

    def _joined(self, messages: list[Message]) -> list[Message]:
        """Join each message that the template would refuse or move to the one beside it."""
        traits = self.traits
        has_system = bool(messages) and messages[0].role == "system" and traits.leading_system
        head = messages[:has_system]
        body: list[Message] = []
        # A system text that became a user message takes in the real one that follows it.
        borrowed = False
        for message in messages[has_system:]:
            last = body[-1].role if body else None
            demoted = message.role == "system" and not (traits.late_system and body)
            if demoted:
                joins = last in ("user", "tool")
            elif message.role == "user":
                joins = (last == "user" and (borrowed or not traits.user_after_user)) or (
                    last == "tool" and not traits.user_after_result
                )
            else:
                joins = False
            if joins:
                body[-1] = _join(body[-1], message)
            else:
                body.append(replace(message, role="user") if demoted else message)
            borrowed = demoted and (borrowed or not joins)
        if not body or body[0].role != "user":
            body.insert(0, Message("user"))
        return head + body

    def _message(self, message: Message, call_names: dict[str, str]) -> Json:
        shaped: Json = {"role": message.role, "content": message.text}
        reasoning = message.reasoning
        if message.role == "tool":
            shaped["tool_call_id"] = self._id(message.call_id)
            shaped["name"] = call_names.get(message.call_id, "")
        if message.calls:
            shaped["tool_calls"] = [self._call(call) for call in message.calls]
            if not self.traits.text_beside_calls:
                reasoning = "\n\n".join(filter(None, (reasoning, message.text)))
                shaped["content"] = ""
            if self.traits.null_beside_calls:
                shaped["content"] = shaped["content"] or None
        if reasoning:
            shaped |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        return shaped

    def _call(self, call: ToolCall) -> Json:
        arguments = self._arguments(call)
        if self.traits.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, call_id: str) -> str:
        if self.traits.nine_character_ids and not (len(call_id) == 9 and call_id.isalnum()):
            return blake2b(call_id.encode()).hexdigest()[:9]
        return self._tokenizer.escape(call_id)


def _join(first: Message, second: Message) -> Message:
    return replace(first, text="\n\n".join(filter(None, (first.text, second.text))))


def _as_pairs(messages: list[Message]) -> Iterator[Message]:
    """One call a turn, each followed by its result. Results are in call order already."""
    waiting: list[ToolCall] = []
    for message in messages:
        if message.role == "tool":
            while any(call.id == message.call_id for call in waiting):
                yield Message("assistant", calls=(waiting.pop(0),))
            yield message
            continue
        yield from (Message("assistant", calls=(call,)) for call in waiting)
        waiting = list(message.calls[1:])
        yield replace(message, calls=message.calls[:1])
    yield from (Message("assistant", calls=(call,)) for call in waiting)
