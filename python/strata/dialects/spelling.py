"""Writes calls in a family's syntax, for templates that write none themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

from strata.dialects.dialect import Calls, Inline, Nested, Tagged
from strata.dialects.parsing.arguments import quote
from strata.dialects.schema import KIND_OF_TYPE


def spell_calls(syntax: Calls, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Each call is a name and its arguments."""
    bodies = [
        syntax.head.replace("{id}", f"call{place:05}")
        .replace("{index}", str(place))
        .replace("{number}", str(place))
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


def _arguments(syntax: Inline | Tagged | Nested, arguments: Mapping[str, Any]) -> str:
    if isinstance(syntax, Nested):
        return _nested(syntax, arguments)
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
    tag = syntax.open.replace("{string}", quote(isinstance(value, str)))
    tag = tag.replace("{kind}", KIND_OF_TYPE[type(value)]).replace("{key}", key)
    text = value if isinstance(value, str) else quote(value)
    return tag + syntax.frame + text + syntax.frame + syntax.close


def _nested(syntax: Nested, value: object) -> str:
    if not isinstance(value, Mapping | list):
        return value if isinstance(value, str) else quote(value)
    children = value.items() if isinstance(value, Mapping) else ((syntax.item, i) for i in value)
    return "".join(
        syntax.open.replace("{key}", key)
        + _nested(syntax, child)
        + syntax.close.replace("{key}", key)
        for key, child in children
    )


def _inline(syntax: Inline, value: object) -> str:
    if syntax.raw_quote and isinstance(value, str):
        return syntax.raw_quote + value + syntax.raw_quote
    return quote(value)
