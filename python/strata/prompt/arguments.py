"""Tool-call arguments as values, apart from how a client spells them."""

from typing import Any

import msgspec

from strata.dialects.schema import ALL_KINDS, KIND_OF_TYPE, Schema, branches, inner_schema, kinds
from strata.template.arguments import parse_arguments

_sorted_json = msgspec.json.Encoder(order="sorted").encode


def canonical(value: Any) -> Any:
    """The value with each whole number as an integer, to be encoded with sorted keys."""
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def same_arguments(sampled: str, replayed: str, schema: Schema) -> bool:
    """Whether a client only respelled, coerced to the schema's types or filled in defaults."""
    # This runs for every call of a history, so what most clients do is tried first.
    if sampled == replayed or _compact(sampled) == replayed:
        return True
    before, after = parse_arguments(sampled), parse_arguments(replayed)
    return _sorted_json(before) == _sorted_json(after) or _same(before, after, schema, schema)


def _compact(text: str) -> str:
    try:
        return msgspec.json.format(text, indent=-1)
    except (msgspec.DecodeError, RecursionError):
        return text


def _same(sampled: Any, replayed: Any, schema: Schema, root: Schema) -> bool:
    if _identical(sampled, replayed):
        return True
    if isinstance(sampled, dict) and isinstance(replayed, dict):
        return sampled.keys() <= replayed.keys() and all(
            _same(sampled[key], value, inner_schema(schema, key, root), root)
            if key in sampled
            else _is_default(value, branches(inner_schema(schema, key, root), root))
            for key, value in replayed.items()
        )
    if isinstance(sampled, list) and isinstance(replayed, list):
        item = inner_schema(schema, None, root)
        return len(sampled) == len(replayed) and all(
            _same(a, b, item, root) for a, b in zip(sampled, replayed, strict=True)
        )
    return _coerced(sampled, replayed, kinds(schema, root))


def _identical(a: Any, b: Any) -> bool:
    """Scalars only. Python's `==` alone takes `true` for 1."""
    return not isinstance(a, dict | list) and a == b and isinstance(a, bool) == isinstance(b, bool)


def _is_default(value: Any, schemas: list[Schema]) -> bool:
    return any("default" in s and _same(s["default"], value, {}, {}) for s in schemas)


def _coerced(sampled: Any, replayed: Any, declared: frozenset[str]) -> bool:
    """One side is the other's spelling as a string, and the replayed one has the declared type."""
    if isinstance(sampled, str) == isinstance(replayed, str):
        return False
    text, value = (sampled, replayed) if isinstance(sampled, str) else (replayed, sampled)
    is_declared = declared != ALL_KINDS and KIND_OF_TYPE[type(replayed)] in declared
    try:
        return is_declared and _identical(value, msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return False
