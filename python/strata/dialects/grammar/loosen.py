"""Finds the keywords of a schema that cannot be enforced, so that all the others can be.

Only the compiler knows what it takes. So keywords are given to it in groups, and a group that
fails is halved.
"""

from collections.abc import Callable, Iterator, Set
from typing import Any

from strata.dialects.grammar.lark import SchemaError
from strata.dialects.grammar.rewrite import HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS
from strata.dialects.schema import Schema

# The keys and indexes that lead to a keyword.
Path = tuple[str | int, ...]

# Each trial compiles the whole schema, so a large one gets fewer: this many, times its keywords.
_MAX_WORK = 100_000
_MIN_TRIALS = 32
# Without the first, the second would forbid what the schema allows.
_DEPENDENTS = {"patternProperties": "additionalProperties", "prefixItems": "items"}


def loosened(
    schema: Schema, check: Callable[[Schema], None]
) -> tuple[Schema, dict[Path, SchemaError]]:
    """The most of it that passes `check`, and why each other keyword does not."""
    paths = [path for _, path in sorted(_keywords(schema, ()), key=lambda found: found[0])]
    absent, failures = set(paths), dict[Path, SchemaError]()
    groups, trials = [paths], max(_MAX_WORK // (len(paths) + 1), _MIN_TRIALS)
    while groups:
        group = groups.pop()
        trials -= 1
        try:
            check(_without(schema, absent.difference(group), ()))
            absent.difference_update(group)
        except SchemaError as error:
            if len(group) > 1 and trials > 0:
                groups += group[len(group) // 2 :], group[: len(group) // 2]
            else:
                failures |= dict.fromkeys(group, error)
    return _without(schema, absent, ()), failures


def pointer(path: Path) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def _keywords(node: Any, path: Path) -> Iterator[tuple[int, Path]]:
    """Each with its turn. Something that should be a schema, and is none, counts as a keyword."""
    if not isinstance(node, dict | bool):
        yield 3, path
    for keyword, value in node.items() if isinstance(node, dict) else ():
        here = (*path, keyword)
        yield _turn(keyword, value), here
        if keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            for name, inner in value.items():
                yield from _keywords(inner, (*here, name))
        elif keyword in HOLD_SCHEMAS and isinstance(value, list):
            for index, inner in enumerate(value):
                yield from _keywords(inner, (*here, index))
        elif keyword in HOLD_SCHEMAS and isinstance(value, dict):
            yield from _keywords(value, here)


def _turn(keyword: str, value: object) -> int:
    """References need their targets, and `oneOf` needs all that tells its options apart."""
    if keyword == "oneOf":
        return 4
    if isinstance(value, dict) or (keyword in HOLD_SCHEMAS and isinstance(value, list)):
        return 0
    return {"$id": 0, "$anchor": 0, "$ref": 1, "type": 2, "required": 2}.get(keyword, 3)


def _without(node: Any, absent: Set[Path], path: Path) -> Any:
    def inner(step: str | int) -> Any:
        here = (*path, step)
        return {} if here in absent else _without(node[step], absent, here)

    if isinstance(node, list):
        return [inner(index) for index in range(len(node))]
    if not isinstance(node, dict):
        return node
    if _holds_names(path):
        return {name: inner(name) for name in node}
    gone = {keyword for keyword in node if (*path, keyword) in absent}
    gone |= {_DEPENDENTS[keyword] for keyword in gone & _DEPENDENTS.keys()}
    kept = {keyword: inner(keyword) for keyword in node if keyword not in gone}
    if "oneOf" in gone and isinstance(node["oneOf"], list) and node["oneOf"]:
        kept.setdefault("anyOf", _without(node["oneOf"], absent, (*path, "oneOf")))
    return kept


def _holds_names(path: Path) -> bool:
    """A property may itself be called `properties`."""
    return bool(path) and path[-1] in HOLD_NAMED_SCHEMAS and not _holds_names(path[:-1])
