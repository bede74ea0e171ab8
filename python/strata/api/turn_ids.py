"""A turn's id inside the opaque strings that clients hand back: signatures and item ids."""

import re

_MARK = "strata"
_OURS = re.compile(rf"(?:[a-z]+_)?{_MARK}([A-Za-z0-9]{{1,64}})(?:_\d+)?")


def signature(turn_id: str) -> str:
    return _MARK + turn_id


def item_id(prefix: str, turn_id: str, index: int) -> str:
    return f"{prefix}_{signature(turn_id)}_{index}"


def turn_id_in(text: str | None) -> str | None:
    """None for a string that another server or the client made."""
    found = _OURS.fullmatch(text) if text else None
    return found[1] if found else None
