"""Items and parts that no struct takes: each is refused or put into text, as the table says."""

import re
from typing import Any

import msgspec

from strata.api.omissions import Omissions

# Keys under which a body, a message, an item or a part holds parts.
_PART_LISTS = ("system", "content", "output", "summary")
_NO_CONTENT = ("type", "id", "cache_control")
_BINARY = re.compile(r"data:[^,]{0,200};base64,.*|[A-Za-z0-9+/=_-]{1000,}", re.DOTALL)


def replace_unknown_types(body: Any, omissions: Omissions) -> None:
    """Change the body in place. What has the wrong shape is left for the structs to refuse."""
    if not isinstance(body, dict):
        return
    _replace_parts(body, omissions)
    for message in _objects(body.get("messages")):
        _replace_parts(message, omissions)
        for call in _objects(message.get("tool_calls")):
            omissions.table.admit("tool_calls.type", str(call.get("type")))
    for item in _objects(body.get("input")):
        text = _as_text(item, "input.type", omissions)
        if text is None:
            _replace_parts(item, omissions)
        else:
            item.clear()
            # An empty update does nothing, and keeps the later items at their places.
            item |= {"role": "user", "content": text} if text else {"type": "configuration_update"}


def _replace_parts(holder: dict[str, Any], omissions: Omissions) -> None:
    for key in _PART_LISTS:
        for part in _objects(holder.get(key)):
            text = _as_text(part, "content.type", omissions)
            if text is None:
                _replace_parts(part, omissions)
            else:
                part.clear()
                part["text"] = text


def _as_text(entry: dict[str, Any], field: str, omissions: Omissions) -> str | None:
    """None for one that a struct takes."""
    kind = entry.get("type")
    if not kind or not isinstance(kind, str):
        return None
    row = omissions.table.admit(field, kind)
    treatment = row.treatment if row else "shown"
    if treatment in ("read", "noted"):
        return None
    if row and treatment == "dropped":
        omissions.add("reasoning", kind, row.why)
    content = {key: value for key, value in entry.items() if key not in _NO_CONTENT}
    if treatment != "shown" or not content:
        return ""
    if field == "content.type" and content.keys() == {"text"} and isinstance(entry["text"], str):
        return entry["text"]
    readable = _without_binary(content)
    if readable != content:
        omissions.add("file", kind, "it holds binary data")
    # Sorted, so that a client which shuffles the keys does not edit the message.
    shown = msgspec.json.encode(readable, order="sorted").decode()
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
