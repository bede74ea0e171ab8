"""Every kind of tool that the client runs as the plain functions that templates know, and back."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from strata.api.conversation import ConversationBuilder, json_text, tool_call
from strata.api.responses.builtin import BUILTINS, CALL_KINDS
from strata.api.responses.wire import Item, NamedChoice, OutputPart, ToolEntry, ToolUpdate, WireTool
from strata.api.toolset import ToolSet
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


class DeclaredTools:
    """Puts tools into a `ToolSet`, and knows how each was declared, by the name the model sees."""

    def __init__(self, toolset: ToolSet) -> None:
        self._toolset = toolset
        self.declared: dict[str, Declared] = {}

    def declare(self, tools: list[WireTool], *, deferred: bool = False) -> list[str]:
        return [self._add(*function, deferred) for function in self._functions(tools)]

    def declare_late(self, tools: list[WireTool]) -> None:
        """These are defined where they came, so that the top of the prompt holds still.

        But with no tool up there, the template would not say how to call one.
        """
        deferred = bool(self.declared)
        for name, function, original in self._functions(tools):
            if not (deferred and name in self.declared):
                self._add(name, function, original, deferred)

    def reveal(self, tools: list[WireTool]) -> str:
        return "\n".join(self._toolset.reveal(name) for name, _, _ in self._functions(tools))

    def update(self, update: ToolUpdate) -> str:
        """Obey a `configuration_update`, and give the words that tell the model."""
        before = list(self.declared)
        entries = [*(update.add or ()), *(update.replace or ())]
        added = [name for entry in entries for name in self._entry_names(entry)]
        removed = [name for reference in update.remove or () for name in self._named(reference)]
        if update.replace is not None:
            removed += (name for name in before if name not in added)
        lines = [*map(self._toolset.withdraw, removed), *map(self._toolset.offer, added)]
        return "\n".join(filter(None, lines))

    def _entry_names(self, entry: ToolEntry) -> list[str]:
        if entry.definition:
            return self.declare([entry.definition], deferred=True)
        return self._named(entry.reference) if entry.reference else []

    def _named(self, reference: NamedChoice) -> list[str]:
        if reference.type == "namespace":
            return [name for name, d in self.declared.items() if d.namespace == reference.name]
        if reference.type in ("function", "custom"):
            return [flat_name(reference.namespace, reference.name)]
        return [reference.type] if reference.type in self.declared else []

    def _add(self, name: str, function: WireTool, original: Declared, deferred: bool) -> str:
        if self.declared.setdefault(name, original) != original:
            raise InvalidRequestError(f"two tools would both be called {name!r:.100}", "tools")
        self._toolset.omissions.add_fields("tools", function)
        if function.format and function.format.definition:
            why = "the model is shown a custom tool's grammar, but is not held to it"
            self._toolset.omissions.add("field", "tools.format", why)
        self._toolset.add(
            name, function.description, function.parameters, function.strict, deferred
        )
        return name

    def _functions(self, tools: list[WireTool]) -> Iterator[tuple[str, WireTool, Declared]]:
        """Each tool that the client runs as a function, under the name that the model sees."""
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
                    self._toolset.drop(member.type)


def _as_function(tool: WireTool, preface: str | None) -> WireTool | None:
    description = "\n\n".join(filter(None, (preface, tool.description)))
    if tool.type in ("function", "custom"):
        schema = _custom_schema(tool) if tool.type == "custom" else tool.parameters
        return replace(tool, description=description, parameters=schema)
    environment = tool.environment or {}
    is_hosted = environment.get("type", "local") != "local" or (
        tool.type == "tool_search" and tool.execution != "client"
    )
    if is_hosted or not (builtin := BUILTINS.get(tool.type)):
        return None
    description, schema = description or builtin.description, tool.parameters or builtin.parameters
    if skills := environment.get("skills"):
        description += f" These skills are on the machine, each at its path: {json_text(skills)}"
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
    name, arguments = flat_name(item.namespace, item.name), item.arguments
    if item.kind == "custom_tool_call":
        arguments = {"input": item.input or ""}
    elif item.kind in CALL_KINDS:
        builtin = BUILTINS[name := CALL_KINDS[item.kind]]
        given = getattr(item, builtin.field)
        # What only the protocol wanted there, the model did not write.
        arguments = {
            key: value
            for key, value in (given if isinstance(given, dict) else {}).items()
            if value is not None and (key in builtin.required or value != builtin.defaults.get(key))
        }
    return tool_call(item.call_id or item.id, name, arguments)


def result_text(builder: ConversationBuilder, tools: DeclaredTools, item: Item) -> str:
    if isinstance(item.tools, list):
        return tools.reveal(item.tools) or "No tools were found."
    if isinstance(item.output, dict):
        return json_text(item.output)
    if isinstance(item.output, list):
        return builder.parts.text(map(_with_outcome, item.output))
    status = item.status if item.kind == "apply_patch_call_output" else None
    return "\n".join(filter(None, (status, item.output)))


def _with_outcome(part: OutputPart | str) -> OutputPart | str:
    if isinstance(part, str) or part.outcome is None:
        return part
    code = part.outcome.get("exit_code")
    ending = "[timed out]" if code is None else f"[exit code {code}]"
    return "\n".join(filter(None, (part.stdout, part.stderr, ending)))


def custom_input(arguments: str) -> str:
    """The raw text of a custom call. If the model ignored the schema, all that it wrote."""
    try:
        return msgspec.json.decode(arguments, type=_CustomArguments).input
    except (msgspec.DecodeError, RecursionError):
        return arguments
