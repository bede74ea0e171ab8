"""Function, namespace and custom tools as the plain functions that templates know, and back."""

from typing import Any

import msgspec
from msgspec import Struct

from strata.api.conversation import ConversationBuilder, json_text
from strata.api.responses.wire import Item, WireTool
from strata.errors import InvalidRequestError
from strata.request import ToolCall


class Declared(Struct, frozen=True):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


class _CustomArguments(Struct):
    input: str


def flat_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}__{name}" if namespace and name else name or ""


def declare(builder: ConversationBuilder, tools: list[WireTool]) -> dict[str, Declared]:
    """Add the tools, and return how each was declared, by the name that the model sees."""
    declared: dict[str, Declared] = {}

    def add(tool: WireTool, namespace: str | None = None, preface: str | None = None) -> None:
        if tool.type not in ("function", "custom"):
            builder.drop_tool(tool.type)
            return
        name, custom = flat_name(namespace, tool.name), tool.type == "custom"
        original = Declared(tool.name or "", namespace, custom)
        if declared.setdefault(name, original) != original:
            raise InvalidRequestError(f"two tools would both be called {name!r:.100}", "tools")
        description = "\n\n".join(filter(None, (preface, tool.description)))
        schema = _custom_schema(tool) if custom else tool.parameters
        builder.add_tool(name, description, schema, tool.strict)

    for tool in tools:
        if tool.type != "namespace":
            add(tool)
            continue
        # The namespace's description is said once, by the same member in any order of them.
        first = min(tool.tools or [], key=lambda member: member.name or "", default=None)
        for member in tool.tools or []:
            add(member, tool.name, tool.description if member is first else None)
    return declared


def _custom_schema(tool: WireTool) -> dict[str, Any]:
    description = "The tool's input, as raw text."
    if tool.format and tool.format.definition:
        description += (
            f" It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
        )
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def past_call(item: Item) -> ToolCall:
    arguments = {"input": item.input or ""} if item.kind == "custom_tool_call" else item.arguments
    text = arguments if isinstance(arguments, str) else json_text(arguments or {})
    return ToolCall(item.call_id or item.id or "", flat_name(item.namespace, item.name), text)


def custom_input(arguments: str) -> str:
    """The raw text of a custom call. If the model ignored the schema, all that it wrote."""
    try:
        return msgspec.json.decode(arguments, type=_CustomArguments).input
    except (msgspec.DecodeError, RecursionError):
        return arguments
