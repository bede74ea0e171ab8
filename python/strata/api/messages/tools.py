"""A request's tools as plain functions. Anthropic's own come without a schema, so here are some."""

from typing import Any

from strata.api.conversation import json_text
from strata.api.messages.wire import Block, MessagesTool
from strata.api.table import MESSAGES
from strata.api.toolset import ToolSet
from strata.errors import InvalidRequestError

Definition = tuple[str, dict[str, Any]]

_WITH_UNDO = ("text_editor_20241022", "text_editor_20250124")


def _text(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


_BASH = {
    "command": _text("The command line to run."),
    "restart": {"type": "boolean", "description": "True to start a new shell instead."},
}
_FILES = {
    "path": _text("The file or folder."),
    "view_range": {
        "type": "array",
        "items": {"type": "integer"},
        "description": "For view: the first and last line, counted from 1. -1 is the file's end.",
    },
    "file_text": _text("For create: the whole content."),
    "old_str": _text("For str_replace: the exact text to replace, which must occur once."),
    "new_str": _text("For str_replace: the text to put there."),
    "insert_line": {"type": "integer", "description": "For insert: the line before the new text."},
}
_INSERT = {"insert_text": _text("For insert: the text to add.")}


def _commands(names: list[str], properties: dict[str, Any], *required: str) -> dict[str, Any]:
    command = {"command": {"type": "string", "enum": ["view", "create", "str_replace", *names]}}
    return {
        "type": "object",
        "properties": command | properties,
        "required": ["command", *required],
    }


def add_tools(toolset: ToolSet, tools: list[MessagesTool]) -> None:
    # Anthropic's own search is dropped, so nothing would ever reveal the tools that wait for it.
    may_defer = not any((tool.type or "").startswith("tool_search") for tool in tools)
    for tool in tools:
        _add(toolset, tool, deferred=may_defer and bool(tool.defer_loading))


def change_tools(toolset: ToolSet, block: Block) -> str:
    """Obey a `tool_addition` or a `tool_removal`, and give the words that tell the model."""
    if (tool := block.tool) is None:
        raise InvalidRequestError(f"a {block.type} needs a tool", "messages")
    if (row := MESSAGES.admit("tool.type", tool.type)) and row.treatment == "dropped":
        toolset.drop("mcp_toolset")
        return ""
    if block.type == "tool_removal":
        return toolset.withdraw(tool.name)
    if tool.definition and not _add(toolset, tool.definition, deferred=True):
        return ""
    return toolset.offer((tool.definition or tool).name)


def _add(toolset: ToolSet, tool: MessagesTool, *, deferred: bool) -> bool:
    """False for a tool that Anthropic would run."""
    description, schema = tool.description, tool.input_schema
    if schema is None and tool.type is not None and tool.type != "custom":
        if (definition := _builtin(tool.type)) is None:
            toolset.drop(tool.type)
            return False
        description, schema = definition
    toolset.omissions.add_fields("tools", tool)
    examples = (f"Example input: {json_text(example)}" for example in tool.input_examples or ())
    description = "\n".join(filter(None, (description, *examples)))
    toolset.add(tool.name, description, schema, tool.strict, deferred)
    return True


def _builtin(type: str) -> Definition | None:
    if type.startswith("bash_2"):
        description = "Run a command in a bash shell, which keeps its state between calls."
        return description, {"type": "object", "properties": _BASH}
    if type in _WITH_UNDO:
        new_text = {"new_str": _text("For str_replace and insert: the new text.")}
        schema = _commands(["insert", "undo_edit"], _FILES | new_text, "path")
        return "View, create and edit text files.", schema
    if type.startswith("text_editor_2"):
        return "View, create and edit text files.", _commands(["insert"], _FILES | _INSERT, "path")
    if type.startswith("memory_2"):
        paths = {"old_path": _text("For rename."), "new_path": _text("For rename.")}
        schema = _commands(["insert", "delete", "rename"], _FILES | _INSERT | paths)
        return "Keep notes that outlast this conversation, as files under /memories.", schema
    return None
