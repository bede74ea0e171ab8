"""Schemas rewritten so that llguidance can take them."""

from typing import Any

from strata.dialects.schema import Schema, listed

HOLD_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
)
HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# llguidance overflows on the bounds of a 64-bit integer.
_LARGEST_BOUND = 9 * 10**18
_CAP_A_NUMBER = frozenset({"const", "enum", "maximum", "exclusiveMaximum"})


def normalised(node: Any) -> Any:
    """A copy without the spellings that llguidance misreads. It allows no value that was not."""
    if isinstance(node, list):
        return [normalised(item) for item in node]
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    # Names and constants are not schemas.
    for keyword, value in node.items():
        if keyword in HOLD_SCHEMAS:
            copy[keyword] = normalised(value)
        elif keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: normalised(inner) for name, inner in value.items()}
    return _respelled(copy)


def demands_a_huge_negative(node: Any, is_demanded: bool = False) -> bool:
    """llguidance recurses for ever on such a number. A reference may lead anywhere in `node`."""
    if isinstance(node, dict):
        return any(
            demands_a_huge_negative(value, is_demanded or key in _CAP_A_NUMBER)
            for key, value in node.items()
        )
    if isinstance(node, list):
        return any(demands_a_huge_negative(item, is_demanded) for item in node)
    return is_demanded and isinstance(node, int | float) and node < -_LARGEST_BOUND


def _respelled(node: Schema) -> Schema:
    # OpenAPI's spelling.
    if node.get("nullable") is True and isinstance(node.get("type"), str):
        del node["nullable"]
        node["type"] = [node["type"], "null"]
        if (values := listed(node.get("enum"))) and None not in values:
            node["enum"] = [*values, None]
    # zod says this of every record.
    if node.get("propertyNames") == {"type": "string"}:
        del node["propertyNames"]
    for keyword, sign in _BOUND_SIGNS.items():
        if isinstance(value := node.get(keyword), int | float) and sign * value > _LARGEST_BOUND:
            node[keyword] = sign * _LARGEST_BOUND
    return node
