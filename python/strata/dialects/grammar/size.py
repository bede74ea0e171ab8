"""Bounds on a schema that a reply is held to, checked before anything recurses into it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from strata.dialects.grammar.lark import SchemaError
from strata.dialects.grammar.patterns import has_too_many_states
from strata.dialects.grammar.strings import whole_match
from strata.dialects.schema import Schema, choices, follow, listed, mapping
from strata.system.pacing import pace

# Each reference counts as a level, and as all that it stands for.
MAX_DEPTH = 128
MAX_EXPANDED = 20_000
MAX_PROPERTIES = 500
MAX_CONSTANT_CHARS = 4096

_TOO_DEEP = f"with its references followed, it is nested deeper than {MAX_DEPTH} levels"
_NO_POINTER = re.compile(r'"\$ref": "(?!#["/])')
_SAME_VALUE = ("allOf", "anyOf", "oneOf")
_INNER_VALUES = ("items", "prefixItems", "additionalItems", "additionalProperties")
_NAMED_VALUES = ("properties", "patternProperties")


class TooLargeError(Exception):
    """A schema past a limit, which the message names."""


@dataclass(frozen=True, slots=True)
class _Size:
    depth: int
    schemas: int


def check_size(root: Schema) -> None:
    """Raises `TooLargeError`."""
    sizes: dict[int, _Size] = {}
    recursive: set[int] = set()
    path: set[int] = set()
    nodes: list[Schema] = []
    parts: dict[int, int] = {}

    def measure(node: Schema) -> _Size:
        if id(node) in path or id(node) in recursive:
            recursive.update(path)
            return _Size(0, 1)
        if id(node) not in sizes:
            if len(path) >= MAX_DEPTH:
                raise TooLargeError(_TOO_DEEP)
            _check_node(node)
            nodes.append(node)
            path.add(id(node))
            inner = [measure(child) for child in (*_same_value(node, root), *_inner_values(node))]
            path.remove(id(node))
            depth = 1 + max((size.depth for size in inner), default=0)
            sizes[id(node)] = _Size(depth, 1 + sum(size.schemas for size in inner))
        return sizes[id(node)]

    def merged(node: Schema) -> int:
        """Recursion ends `measure` early, but what describes one value is always expanded."""
        if id(node) not in parts:
            parts[id(node)] = 1
            parts[id(node)] += sum(map(merged, _same_value(node, root)))
        return parts[id(node)]

    text = json.dumps(root)
    # These give references other targets, which are not followed here.
    has_names = _NO_POINTER.search(text) or text.count('"$id"') > ("$id" in root)
    if has_names and text.count('"$ref"') > MAX_DEPTH // 2:
        raise TooLargeError(f"it has anchors, ids or URLs, and over {MAX_DEPTH // 2} references")
    size = measure(root)
    # Where schemas refer to each other, another way through them may pass every one.
    if size.depth > MAX_DEPTH or len(recursive) > 4 * MAX_DEPTH:
        raise TooLargeError(_TOO_DEEP)
    if max(size.schemas, *map(merged, reversed(nodes))) > MAX_EXPANDED:
        raise TooLargeError(f"with its references expanded, it has over {MAX_EXPANDED} parts")


def check_finite(root: Schema) -> None:
    """Raises `SchemaError` for what llguidance would take, and never get to the end of.

    The schema must be within the limits.
    """
    grounded: set[int] = set()
    waiting = [root]

    def visit(node: Schema, path: frozenset[int]) -> None:
        if id(node) in path or len(path) > MAX_DEPTH:
            raise SchemaError("it refers to itself with no object or list in between")
        if id(node) not in grounded:
            for child in _same_value(node, root):
                visit(child, path | {id(node)})
            for pattern in (node.get("pattern"), *mapping(node.get("patternProperties"))):
                pace()
                if isinstance(pattern, str) and has_too_many_states(whole_match(pattern)):
                    raise SchemaError("a pattern needs too many states")
            grounded.add(id(node))
            waiting.extend(_inner_values(node))

    while waiting:
        visit(waiting.pop(), frozenset())


def _check_node(node: Schema) -> None:
    keys = {*mapping(node.get("properties")), *map(str, listed(node.get("required")))}
    if len(keys) > MAX_PROPERTIES:
        raise TooLargeError(f"an object in it has over {MAX_PROPERTIES} properties")
    texts = (*choices(node), *keys, node.get("pattern", ""))
    if any(len(str(text)) > MAX_CONSTANT_CHARS for text in texts):
        raise TooLargeError(f"a constant, key or pattern has over {MAX_CONSTANT_CHARS} characters")


def _same_value(node: Schema, root: Schema) -> Iterator[Schema]:
    if isinstance(reference := node.get("$ref"), str):
        yield from filter(None, [follow(reference, root)])
    for keyword in _SAME_VALUE:
        yield from filter(None, map(mapping, listed(node.get(keyword))))


def _inner_values(node: Schema) -> Iterator[Schema]:
    values = [item for k in _INNER_VALUES for item in listed(node.get(k)) or [node.get(k)]]
    values += (value for k in _NAMED_VALUES for value in mapping(node.get(k)).values())
    return filter(None, map(mapping, values))
