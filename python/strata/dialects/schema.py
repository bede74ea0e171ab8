"""What a JSON schema says about the types of values. Schemas come from clients: any shape goes."""

from collections.abc import Iterable
from functools import reduce
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ALL_KINDS = frozenset({"string", "number", "boolean", "null", "array", "object"})
_MAX_VISITS = 1024
# In a branch, a keyword that two of its parts gave, and of which it could keep only one.
CLASH = "x-strata-clash"
_STRICTER = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"), min),
}
_OTHER_DEMANDS = frozenset(
    {"type", "enum", "const", "pattern", "format", "multipleOf", "anyOf", "oneOf", "not", "if"}
    | {"items", "prefixItems", "uniqueItems", "contains", "patternProperties", "propertyNames"}
    | {"dependentRequired", "dependentSchemas", "dependencies", "then", "else"}
)
KIND_OF_TYPE = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


def mapping(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def bound(schema: Schema, keyword: str) -> int | None:
    value = schema.get(keyword)
    return int(value) if isinstance(value, int | float) else None


def choices(schema: Schema) -> list[Any]:
    """The only values that a schema allows, if it lists them."""
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def branches(schema: object, root: Schema) -> list[Schema]:
    """A schema's alternatives, with references followed and at most one type in each."""
    found: list[Schema] = []
    waiting = [mapping(schema)]
    for _ in range(_MAX_VISITS):
        if not waiting:
            return found
        node = waiting.pop()
        if (options := _unfold(node, root)) is None:
            found.append(node)
        else:
            waiting += reversed(options)
    return [*found, {}]


def kinds(schema: object, root: Schema) -> frozenset[str]:
    """The kinds of value that a schema allows."""
    found: set[str] = set()
    for branch in branches(schema, root):
        declared = str(branch.get("type")).lower().replace("integer", "number")
        if values := choices(branch):
            found.update(KIND_OF_TYPE[type(value)] for value in values)
        else:
            found.update({declared} & ALL_KINDS or ALL_KINDS)
    return frozenset(found)


def has_type(value: object, schema: object, root: Schema) -> bool:
    """Whether a value, and each item if it is a list, is of a type that the schema allows."""
    is_fraction = isinstance(value, float) and not value.is_integer()
    for branch in branches(schema, root):
        if KIND_OF_TYPE[type(value)] not in kinds(branch, root):
            continue
        if is_fraction and branch.get("type") == "integer":
            continue
        allowed = kinds(branch.get("items"), root)
        if "prefixItems" in branch or all(KIND_OF_TYPE[type(i)] in allowed for i in listed(value)):
            return True
    return False


def schema_at(root: Schema, path: Iterable[str | None]) -> Schema:
    """The schema of a value within an object. In the path, None stands for an item of a list."""
    return reduce(lambda schema, key: inner_schema(schema, key, root), path, root)


def inner_schema(schema: Schema, key: str | None, root: Schema) -> Schema:
    """That of a member, or with no key of an item."""
    kind = "array" if key is None else "object"
    options = [b for b in branches(schema, root) if kind in kinds(b, root)]
    declared = [p[key] for o in options if key in (p := mapping(o.get("properties"))) and key]
    if key is None:
        declared = [None if "prefixItems" in o else o.get("items") for o in options]
    return {"anyOf": declared or [o.get("additionalProperties") for o in options]}


def declared_keys(parameters: Schema) -> set[str]:
    return {key for o in branches(parameters, parameters) for key in mapping(o.get("properties"))}


def required_keys(parameters: Schema) -> set[str]:
    """Those that every alternative demands."""
    each = [set(map(str, listed(o.get("required")))) for o in branches(parameters, parameters)]
    return set.intersection(*each)


def _unfold(node: Schema, root: Schema) -> list[Schema] | None:
    def rest(keyword: str) -> Schema:
        return {key: value for key, value in node.items() if key != keyword}

    if isinstance(reference := node.get("$ref"), str):
        return [_merge(follow(reference, root), rest("$ref"))]
    if parts := listed(node.get("allOf")):
        others = {"allOf": parts[1:]} if parts[1:] else {}
        return [_merge(mapping(parts[0]), rest("allOf") | others)]
    for keyword in ("anyOf", "oneOf"):
        if options := listed(node.get(keyword)):
            return [_merge(mapping(option), rest(keyword)) for option in options]
    if types := listed(node.get("type")):
        return [node | {"type": str(name)} for name in types]
    if node.get("nullable") is True:
        return [rest("nullable"), {"type": "null"}]
    return None


def _merge(inner: Schema, outer: Schema) -> Schema:
    merged = outer | inner
    for keyword in sorted(inner.keys() & outer.keys()):
        pair = old, new = outer[keyword], inner[keyword]
        if old == new:
            continue
        if keyword == "properties":
            old, new = map(mapping, pair)
            merged[keyword] = old | {key: _both(old.get(key, True), new[key]) for key in new}
        elif keyword in ("required", "allOf"):
            merged[keyword] = listed(old) + listed(new)[:_MAX_VISITS]
        elif keyword in ("items", "additionalProperties") and list not in map(type, pair):
            merged[keyword] = _both(old, new)
        elif keyword in _STRICTER and all(isinstance(each, int | float) for each in pair):
            merged[keyword] = _STRICTER[keyword](old, new)
        elif keyword == "type" and (types := _common_types(old, new)):
            merged[keyword] = types if types[1:] else types[0]
        elif keyword == "enum" and (values := _common_values(listed(old), listed(new))):
            merged[keyword] = values
        elif keyword in _OTHER_DEMANDS:
            merged[CLASH] = keyword
    return merged


def _both(old: object, new: object) -> object:
    if old is False or new is False:
        return False
    if old is True or old == new:
        return new
    # Flat, so that many parts do not nest as deep as they are many.
    parts = listed(mapping(old)["allOf"]) if mapping(old).keys() == {"allOf"} else [old]
    return {"allOf": [*parts, new]}


def _common_types(*declared: object) -> list[str]:
    old, new = ({str(name) for name in listed(each) or [each]} for each in declared)
    for names in (old, new):
        if "number" in names:
            names.add("integer")
    common = old & new
    return sorted(common - {"integer"} if "number" in common else common)


def _common_values(old: list[Any], new: list[Any]) -> list[Any]:
    allowed = set(map(repr, old))
    return [value for value in new if repr(value) in allowed]


def follow(reference: str, root: Schema) -> Schema:
    if reference != "#" and not reference.startswith("#/"):
        return {}
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        steps = {str(i): item for i, item in enumerate(listed(node))} or mapping(node)
        node = steps.get(step.replace("~1", "/").replace("~0", "~"))
    return mapping(node)
