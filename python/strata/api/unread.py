"""Items and parts that no struct takes: each is refused or put into text, as the table says."""

import re
from typing import Any

import msgspec

from strata.api.table import Table

# Keys under which a body, a message, an item or a part holds parts.
_PART_LISTS = ("system", "content", "output", "summary")
_NO_CONTENT = ("type", "id", "cache_control")
_BINARY = re.compile(r"data:[^,]{0,200};base64,.*|[A-Za-z0-9+/=_-]{1000,}", re.DOTALL)


def make_readable(body: Any, table: Table) -> None:
    """Change the body in place. What has the wrong shape is left for the structs to refuse."""
    if not isinstance(body, dict):
        return
    _replace_parts(body, table)
    for message in _objects(body.get("messages")):
        _replace_parts(message, table)
        for call in _objects(message.get("tool_calls")):
            table.admit("tool_calls.type", str(call.get("type")))
    for item in _objects(body.get("input")):
        text = _as_text(item, "input.type", table)
        if text is None:
            _replace_parts(item, table)
        else:
            item.clear()
            # An empty update does nothing, and keeps the later items at their places.
            item |= {"role": "user", "content": text} if text else {"type": "configuration_update"}


def _replace_parts(holder: dict[str, Any], table: Table) -> None:
    for key in _PART_LISTS:
        for part in _objects(holder.get(key)):
            text = _as_text(part, "content.type", table)
            if text is None:
                _replace_parts(part, table)
            else:
                part.clear()
                part["text"] = text


def _as_text(entry: dict[str, Any], field: str, table: Table) -> str | None:
    """None for one that a struct takes."""
    kind = entry.get("type")
    if not kind or not isinstance(kind, str):
        return None
    treatment = table.admit(field, kind)
    if treatment in ("read", "noted"):
        return None
    content = {key: value for key, value in entry.items() if key not in _NO_CONTENT}
    if treatment == "ignored" or not content:
        return ""
    if field == "content.type" and content.keys() == {"text"} and isinstance(entry["text"], str):
        return entry["text"]
    # Sorted, so that a client which shuffles the keys does not edit the message.
    shown = msgspec.json.encode(_without_binary(content), order="sorted").decode()
    return f"[{kind}] {shown}\n"


def _without_binary(value: Any) -> Any:
    match value:
        case dict():
            return {key: _without_binary(inner) for key, inner in value.items()}
        case list():
            return [_without_binary(inner) for inner in value]
        case str() if _BINARY.fullmatch(value):
            return "[binary data omitted]"
    return value


def _objects(value: Any) -> list[dict[str, Any]]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []
