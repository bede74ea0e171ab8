"""Every kind of tool that the client runs as the plain functions that templates know, and back."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from strata.api.conversation import ConversationBuilder, json_text
from strata.api.responses.builtin import BUILTINS, CALL_KINDS
from strata.api.responses.wire import Item, OutputPart, WireTool
from strata.errors import InvalidRequestError
from strata.request import ToolCall


class Declared(Struct, frozen=True):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"


class _CustomArguments(Struct):
    input: str


def flat_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}__{name}" if namespace and name else name or ""


def declare(
    builder: ConversationBuilder, tools: list[WireTool], late_tools: list[WireTool]
) -> dict[str, Declared]:
    """Add the tools, and return how each was declared, by the name that the model sees.

    A late tool is defined where it came, so that the top of the prompt holds still. But with no
    tool up there, the template would not say how to call one.
    """
    declared: dict[str, Declared] = {}
    for group in (tools, late_tools):
        deferred = group is late_tools and bool(declared)
        for name, tool, original in functions_of(group, builder.drop_tool):
            if deferred and name in declared:
                continue
            if declared.setdefault(name, original) != original:
                raise InvalidRequestError(f"two tools would both be called {name!r:.100}", "tools")
            builder.add_tool(name, tool.description, tool.parameters, tool.strict, deferred)
    return declared


def functions_of(
    tools: list[WireTool], drop: Callable[[str], object] = lambda type: None
) -> Iterator[tuple[str, WireTool, Declared]]:
    """Each tool as a function, under the name that the model sees. `drop` gets the hosted ones."""
    for tool in tools:
        members = tool.tools or [] if tool.type == "namespace" else [tool]
        # The namespace's description is said once, by the same member in any order of them.
        first = min(members, key=lambda member: member.name or "", default=None)
        for member in members:
            namespace = None if member is tool else tool.name
            preface = tool.description if namespace and member is first else None
            if function := _as_function(member, preface):
                original = Declared(function.name or "", namespace, member.type)
                yield flat_name(namespace, function.name), function, original
            else:
                drop(member.type)


def _as_function(tool: WireTool, preface: str | None) -> WireTool | None:
    description = "\n\n".join(filter(None, (preface, tool.description)))
    if tool.type in ("function", "custom"):
        schema = _custom_schema(tool) if tool.type == "custom" else tool.parameters
        return replace(tool, description=description, parameters=schema)
    if tool.type.startswith("computer"):
        message = f"the tool {tool.type[:60]!r} is not supported: it needs a model that sees images"
        raise InvalidRequestError(message, "tools")
    is_hosted = (tool.environment or {}).get("type", "local") != "local" or (
        tool.type == "tool_search" and tool.execution != "client"
    )
    if is_hosted or not (builtin := BUILTINS.get(tool.type)):
        return None
    description, schema = description or builtin.description, tool.parameters or builtin.parameters
    return replace(tool, name=tool.type, description=description, parameters=schema)


def _custom_schema(tool: WireTool) -> dict[str, Any]:
    description = "The tool's input, as raw text."
    if tool.format and tool.format.definition:
        description += (
            f" It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
        )
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def past_call(item: Item) -> ToolCall:
    if name := CALL_KINDS.get(item.kind):
        builtin = BUILTINS[name]
        given = getattr(item, builtin.field)
        # What only the protocol wanted there, the model did not write.
        arguments = {
            key: value
            for key, value in (given if isinstance(given, dict) else {}).items()
            if value is not None and (key in builtin.required or value != builtin.defaults.get(key))
        }
        return ToolCall(item.call_id or item.id or "", name, json_text(arguments))
    return _past_function_call(item)


def result_text(builder: ConversationBuilder, item: Item) -> str:
    if item.tools is not None:
        return revealed(builder, item.tools) or "No tools were found."
    if isinstance(item.output, dict):
        return json_text(item.output)
    if isinstance(item.output, list):
        return builder.text(map(_with_outcome, item.output))
    status = item.status if item.kind == "apply_patch_call_output" else None
    return "\n".join(filter(None, (status, item.output)))


def revealed(builder: ConversationBuilder, tools: list[WireTool]) -> str:
    return "\n".join(builder.reveal_tool(name) for name, _, _ in functions_of(tools))


def _with_outcome(part: OutputPart | str) -> OutputPart | str:
    if isinstance(part, str) or part.outcome is None:
        return part
    code = part.outcome.get("exit_code")
    ending = "[timed out]" if code is None else f"[exit code {code}]"
    return "\n".join(filter(None, (part.stdout, part.stderr, ending)))


def _past_function_call(item: Item) -> ToolCall:
    arguments = {"input": item.input or ""} if item.kind == "custom_tool_call" else item.arguments
    text = arguments if isinstance(arguments, str) else json_text(arguments or {})
    return ToolCall(item.call_id or item.id or "", flat_name(item.namespace, item.name), text)


def custom_input(arguments: str) -> str:
    """The raw text of a custom call. If the model ignored the schema, all that it wrote."""
    try:
        return msgspec.json.decode(arguments, type=_CustomArguments).input
    except (msgspec.DecodeError, RecursionError):
        return arguments
