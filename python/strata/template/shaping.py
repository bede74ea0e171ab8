"""Recast escaped messages and tools into what one template accepts."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Literal

from msgspec.structs import replace

from strata.dialects import FALLBACK, Dialect
from strata.dialects.dialect import Thinking
from strata.dialects.schema import kinds, listed, mapping
from strata.dialects.spelling import example_call, spell_calls
from strata.request import Message, Tool, ToolCall
from strata.template.arguments import parse_arguments
from strata.template.escaping import PromptTokenizer

Json = dict[str, Any]
IdForm = Literal["any", "nine_characters", "numbered"]

_TOOL_LIST = "# Tools\n\nYou can call these tools:\n<tools>\n{}\n</tools>"


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a template can do. `probing` finds each by trying it."""

    dialect: Dialect = FALLBACK
    # It writes or describes calls in a syntax that no dialect has.
    is_unreadable: bool = False
    leading_system: bool = True
    late_system: bool = True
    user_after_user: bool = True
    user_after_result: bool = True
    # Without this, Strata lists the tools in the system text.
    lists_tools: bool = True
    tools_variable: str = "tools"
    # The template's list leaves the model with no way to know how to write a call.
    lacks_syntax: bool = False
    # Without this, calls are written into the text, in the dialect's syntax.
    writes_calls: bool = True
    # Without this, results are written into a user message.
    writes_results: bool = True
    parallel_calls: bool = True
    text_beside_calls: bool = True
    # A turn's text is written after its results, and ends the turn before the model can go on.
    text_after_results: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    reasoning_as_block: bool = False
    # Set where the template has no field for reasoning, and takes it as the start of the text.
    reasoning_in_text: Thinking | None = None
    # It raises on a turn that has no such field, even an empty one.
    needs_reasoning: bool = False
    # It shows nothing of a message whose content is a plain string.
    content_as_parts: bool = False
    ids: IdForm = "any"


class Shaper:
    def __init__(self, traits: Traits, tokenizer: PromptTokenizer) -> None:
        self.traits = traits
        self._tokenizer = tokenizer

    def variables(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, thinks: bool = False
    ) -> Json:
        """The template's messages and tools. `thinks` says that the model's thinking is on."""
        shown = [self._tool(tool) for tool in tools]
        escaped = [self._escaped(message) for message in messages]
        if thinks and self.traits.reasoning_in_text:
            escaped = _with_open_reasoning(escaped, self.traits.reasoning_in_text)
        if shown and not self.traits.lists_tools:
            listed = _TOOL_LIST.format("\n".join(json.dumps(t, ensure_ascii=False) for t in shown))
            escaped, shown = _with_system_text(escaped, f"{listed}\n\n{self._syntax_note()}"), []
        elif shown and self.traits.lacks_syntax:
            escaped = _with_system_text(escaped, self._syntax_note())
        if not self.traits.writes_calls:
            escaped = [self._as_text(message) for message in escaped]
        elif not self.traits.parallel_calls:
            escaped = list(_as_pairs(escaped))
        variables: Json = {"messages": list(self._messages(self._joined(escaped)))}
        # Some templates take an empty list for a list of tools.
        return variables | {self.traits.tools_variable: shown} if shown else variables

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

    def _syntax_note(self) -> str:
        return f"To call a tool, write:\n{example_call(self.traits.dialect.calls)}"

    def _as_text(self, message: Message) -> Message:
        if message.role == "tool" and not self.traits.writes_results:
            return Message("user", f"<tool_response>\n{message.text}\n</tool_response>")
        if not message.calls:
            return message
        calls = [(call.name, self._arguments(call)) for call in message.calls]
        lines = [message.text.strip(), spell_calls(self.traits.dialect.calls, calls)]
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

    def _messages(self, messages: list[Message]) -> Iterator[Json]:
        traits = self.traits
        last_user = max(index for index, message in enumerate(messages) if message.role == "user")
        # By the client's id, which a later turn may use again.
        calls: dict[str, Json] = {}
        for index, message in enumerate(messages):
            shaped: Json = {"role": message.role, "content": message.text}
            reasoning = message.reasoning
            if message.role == "tool" and traits.writes_calls:
                call = calls[message.call_id]
                shaped |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            if message.calls:
                shaped["tool_calls"] = [self._call(c, n) for n, c in enumerate(message.calls)]
                calls.update(zip((c.id for c in message.calls), shaped["tool_calls"], strict=True))
                is_open = last_user < index < len(messages) - 1
                if not traits.text_beside_calls or (traits.text_after_results and is_open):
                    reasoning = "\n\n".join(filter(None, (reasoning, message.text)))
                    shaped["content"] = ""
                if traits.null_beside_calls:
                    shaped["content"] = shaped["content"] or None
            if reasoning and traits.reasoning_as_block:
                thinking = {"type": "thinking", "thinking": reasoning}
                shaped["content"] = [thinking, {"type": "text", "text": message.text}]
            elif reasoning or (traits.needs_reasoning and message.role == "assistant"):
                shaped |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
            if traits.content_as_parts and isinstance(shaped["content"], str):
                shaped["content"] = [{"type": "text", "text": shaped["content"]}]
            yield shaped

    def _call(self, call: ToolCall, place: int) -> Json:
        arguments = self._arguments(call)
        if self.traits.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._id(call, place), "type": "function", "function": function}

    def _id(self, call: ToolCall, place: int) -> str:
        if self.traits.ids == "numbered":
            return f"functions.{call.name}:{call.id if call.id.isdecimal() else place}"
        if self.traits.ids == "nine_characters" and not (len(call.id) == 9 and call.id.isalnum()):
            return blake2b(call.id.encode()).hexdigest()[:9]
        return self._tokenizer.escape(call.id)


def flattened(tool: Tool) -> Tool:
    """The tool with each property as one type, and with its real schema as its description."""
    properties = {
        key: {
            "type": max(kinds(schema, tool.parameters) - {"null"}, default="string"),
            "description": f"JSON schema: {json.dumps(schema, ensure_ascii=False)}",
        }
        for key, schema in mapping(tool.parameters.get("properties")).items()
    }
    required = [key for key in properties if key in listed(tool.parameters.get("required"))]
    parameters = {"type": "object", "properties": properties, "required": required}
    return replace(tool, parameters=parameters)


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages and messages[0].role == "system":
        return [_join(messages[0], Message("system", text)), *messages[1:]]
    return [Message("system", text), *messages]


def _with_open_reasoning(messages: list[Message], thinking: Thinking) -> list[Message]:
    """The turns since the last answer, which are an open tool loop, start with their thinking."""
    shown = list(messages)
    for index, message in reversed(list(enumerate(messages))):
        if message.role == "assistant" and not message.calls:
            break
        if message.reasoning:
            thought = thinking.opening + message.reasoning + thinking.closing
            shown[index] = replace(message, text=thought + message.text, reasoning="")
    return shown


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
