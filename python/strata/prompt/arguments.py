"""Tool-call arguments as values, apart from how a client spells them."""

from typing import Any

import msgspec

from strata.template.arguments import parse_arguments

_sorted_json = msgspec.json.Encoder(order="sorted").encode


def canonical(value: Any) -> Any:
    """The value with each whole number as an integer, to be encoded with sorted keys."""
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def same_arguments(sampled: str, replayed: str, schema: dict[str, Any]) -> bool:
    """Whether a client only respelled, coerced to the schema's types or filled in defaults."""
    # This runs for every call of a history, so what most clients do is tried first.
    if sampled == replayed or _compact(sampled) == replayed:
        return True
    before, after = parse_arguments(sampled), parse_arguments(replayed)
    return _sorted_json(before) == _sorted_json(after) or _same(before, after, [schema], schema)


def _compact(text: str) -> str:
    try:
        return msgspec.json.format(text, indent=-1)
    except (msgspec.DecodeError, RecursionError):
        return text


def _same(sampled: Any, replayed: Any, declared: list[Any], root: dict[str, Any]) -> bool:
    if _identical(sampled, replayed):
        return True
    schemas = _alternatives(declared, root)
    if isinstance(sampled, dict) and isinstance(replayed, dict):
        return sampled.keys() <= replayed.keys() and all(
            _same(sampled[key], value, _members(schemas, key), root)
            if key in sampled
            else _is_default(value, _alternatives(_members(schemas, key), root))
            for key, value in replayed.items()
        )
    if isinstance(sampled, list) and isinstance(replayed, list):
        items = [schema.get("items") for schema in schemas]
        return len(sampled) == len(replayed) and all(
            _same(a, b, items, root) for a, b in zip(sampled, replayed, strict=True)
        )
    return _coerced(sampled, replayed, schemas)


def _identical(a: Any, b: Any) -> bool:
    """Scalars only. Python's `==` alone takes `true` for 1."""
    return not isinstance(a, dict | list) and a == b and isinstance(a, bool) == isinstance(b, bool)


def _is_default(value: Any, schemas: list[dict[str, Any]]) -> bool:
    return any("default" in s and _same(s["default"], value, [], {}) for s in schemas)


def _coerced(sampled: Any, replayed: Any, schemas: list[dict[str, Any]]) -> bool:
    """One side is the other's spelling as a string, and the replayed one has the declared type."""
    if isinstance(sampled, str) == isinstance(replayed, str):
        return False
    text, value = (sampled, replayed) if isinstance(sampled, str) else (replayed, sampled)
    try:
        if not _identical(value, msgspec.json.decode(text)):
            return False
    except (msgspec.DecodeError, RecursionError):
        return False
    names = {str: ("string",), bool: ("boolean",), type(None): ("null",)}
    wanted = names.get(type(replayed), ("integer", "number"))
    declared = (schema.get("type") for schema in schemas)
    return any(
        name in wanted for types in declared for name in (types if type(types) is list else [types])
    )


def _members(schemas: list[dict[str, Any]], key: str) -> list[Any]:
    return [
        properties[key]
        if isinstance(properties := schema.get("properties"), dict) and key in properties
        else schema.get("additionalProperties")
        for schema in schemas
    ]


def _alternatives(declared: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas, with all that they reach through references and unions."""
    found: dict[int, dict[str, Any]] = {}
    pending = list(declared)
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(schema.get(keyword), list):
                pending += schema[keyword]
        if isinstance(schema.get("$ref"), str):
            target: Any = root
            for step in schema["$ref"].split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
    return list(found.values())
