"""Anthropic's own tools that the client runs. Claude knows them, so they come without a schema."""

from typing import Any

from strata.errors import InvalidRequestError

Definition = tuple[str, dict[str, Any]]

# These need a model that sees the screen.
_REFUSED = ("computer_", "browser_")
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


def client_tool(type: str) -> Definition | None:
    """A description and a schema, or None for a tool that Anthropic would run."""
    if type.startswith(_REFUSED):
        message = f"the tool {type[:60]!r} is not supported: it needs a model that sees images"
        raise InvalidRequestError(message, "tools")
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
