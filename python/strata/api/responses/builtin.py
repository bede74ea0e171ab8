"""OpenAI's own tools that the client runs. They come without a schema, and have their own items."""

from typing import Any

from msgspec import Struct

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_MILLISECONDS = {"type": "integer", "description": "Time limit in milliseconds."}


class Builtin(Struct, frozen=True):
    description: str
    properties: dict[str, Any]
    required: list[str]
    id_prefix: str
    # The field of a call's item that holds the arguments.
    field: str
    # What the protocol wants there beside the model's arguments, and in the item.
    defaults: dict[str, Any] = {}
    extras: dict[str, Any] = {}

    @property
    def parameters(self) -> dict[str, Any]:
        return {"type": "object", "properties": self.properties, "required": self.required}


# By the tool's type, which is also its name for the model. Its items are TYPE_call, and so on.
BUILTINS = {
    "shell": Builtin(
        "Run shell commands one after another, and get their output.",
        {"commands": _TEXTS, "timeout_ms": _MILLISECONDS, "max_output_length": {"type": "integer"}},
        ["commands"],
        "sh",
        "action",
        {"commands": [], "timeout_ms": None, "max_output_length": None},
    ),
    "local_shell": Builtin(
        "Run one program, given as a list of its name and its arguments, and get its output.",
        {"command": _TEXTS, "working_directory": _TEXT, "timeout_ms": _MILLISECONDS},
        ["command"],
        "lsh",
        "action",
        {"type": "exec", "command": [], "env": {}},
    ),
    "apply_patch": Builtin(
        "Create, change or delete one file.",
        {
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": {
                "type": "string",
                "description": "To create a file: each of its lines after a `+`. To change one: "
                "hunks that start with a line `@@`, in which each line starts with a space (kept), "
                "`-` (removed) or `+` (added). There are no file headers or line numbers.",
            },
        },
        ["type", "path"],
        "apc",
        "operation",
        {"type": "update_file", "path": "", "diff": ""},
    ),
    "tool_search": Builtin(
        "Search for further tools.",
        {"query": _TEXT},
        ["query"],
        "tsc",
        "arguments",
        extras={"execution": "client"},
    ),
}
CALL_KINDS = {f"{name}_call": name for name in BUILTINS}
RESULT_KINDS = (*(f"{name}_call_output" for name in BUILTINS), "tool_search_output")
