"""A past call's arguments as the object that a template takes."""

from typing import Any

import msgspec

# Deeper values are not worth the recursion that rendering and comparing them would take.
_MAX_DEPTH = 100


def parse_arguments(text: str) -> dict[str, Any]:
    """Templates need an object, so anything else is kept whole under one key."""
    try:
        value = msgspec.json.decode(text.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        value = None
    shallow = text.count("[") + text.count("{") <= _MAX_DEPTH or _fits(value, _MAX_DEPTH)
    return value if isinstance(value, dict) and shallow else {"raw_arguments": text}


def _fits(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_fits(item, depth - 1) for item in items)
