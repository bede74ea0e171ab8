"""Writes calls in a family's syntax, for templates that write none themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

from strata.dialects.dialect import Calls, Inline, Tagged
from strata.dialects.parsing.inline import quote


def spell_calls(syntax: Calls, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Each call is a name and its arguments."""
    bodies = [
        syntax.head.replace("{id}", f"call{place:05}")
        .replace("{index}", str(place))
        .replace("{name}", name)
        + _arguments(syntax.arguments, arguments)
        + syntax.tail
        for place, (name, arguments) in enumerate(calls)
    ]
    if syntax.separator is None:
        return "\n".join(syntax.opener + body + syntax.closer for body in bodies)
    return syntax.opener + syntax.separator.join(bodies) + syntax.closer


def example_call(syntax: Calls) -> str:
    return spell_calls(syntax, [("tool_name", {"key": "value"})])


def _arguments(syntax: Inline | Tagged, arguments: Mapping[str, Any]) -> str:
    if isinstance(syntax, Tagged):
        return "".join(_tagged(syntax, key, value) for key, value in arguments.items())
    members = (
        f"{quote(key)}{syntax.assign} {quote(value)}"
        if syntax.quoted_keys
        else f"{key}{syntax.assign}{_inline(syntax, value)}"
        for key, value in arguments.items()
    )
    return syntax.open + ", ".join(members) + syntax.close


def _tagged(syntax: Tagged, key: str, value: object) -> str:
    tag = syntax.open.replace("{string}", quote(isinstance(value, str))).replace("{key}", key)
    text = value if isinstance(value, str) else quote(value)
    return tag + syntax.frame + text + syntax.frame + syntax.close


def _inline(syntax: Inline, value: object) -> str:
    if syntax.raw_quote and isinstance(value, str):
        return syntax.raw_quote + value + syntax.raw_quote
    return quote(value)
