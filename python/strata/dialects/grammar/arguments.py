"""A tool's schema as a grammar for its arguments, in a family's syntax."""

import json

from strata.dialects.dialect import JSON, PYTHON, Inline, Nested, Tagged
from strata.dialects.formats import first_word
from strata.dialects.grammar.lark import (
    Lark,
    Member,
    SchemaError,
    either,
    escaped,
    literal,
    optional,
    without,
)
from strata.dialects.grammar.strings import string_limits
from strata.dialects.parsing.arguments import escape, quote
from strata.dialects.parsing.inline import BARE_KEY
from strata.dialects.schema import CLASH, Schema, bound, branches, choices, kinds, listed, mapping

# What an object's schema may demand beyond a list of members, which only `%json` can hold.
BEYOND_MEMBERS = frozenset(
    {"patternProperties", "propertyNames", "minProperties", "maxProperties", "enum", "const"}
    | {"dependentRequired", "dependentSchemas", "dependencies", "if", "not", CLASH}
)
BEYOND_ITEMS = frozenset({"prefixItems", "uniqueItems", "contains", "enum", "const"})
_SINGLE_QUOTED_REST = r"/([^'\\]|\\.)*'/"
_MAX_KEY_CHARACTERS = 128
_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_MAX_DEPTH = 4


class ArgumentGrammar:
    def __init__(
        self, lark: Lark, syntax: Inline | Tagged | Nested, root: Schema, tail: str = ""
    ) -> None:
        self._lark = lark
        self._tail = tail
        self._syntax = syntax
        self._root = root
        # Or a recursive union would take time that is exponential in the depth.
        self._inlined: dict[tuple[str, int], str] = {}

    def expression(self) -> str:
        syntax = self._syntax
        objects = branches(self._root, self._root)
        is_plain = not any(BEYOND_MEMBERS & schema.keys() for schema in objects)
        if syntax == JSON and not is_plain:
            return self._lark.json(self._root | {"type": "object"})
        if not is_plain:
            raise SchemaError("this model's call syntax can only hold a list of properties")
        members = either(self._members(schema, 0) for schema in objects)
        if not isinstance(syntax, Inline):
            return members
        return f"{literal(syntax.open)} {members} {literal(syntax.close)}"

    def _members(self, schema: Schema, depth: int) -> str:
        required = [str(key) for key in listed(schema.get("required"))]
        others = schema.get("additionalProperties", "properties" not in schema)
        declared = dict(mapping(schema.get("properties")))
        declared |= {key: others for key in required if key not in declared}
        members = [
            Member(self._member(key, mapping(value), depth), key in required)
            for key, value in declared.items()
            if value is not False or key in required
        ]
        extra = ""
        if others is not False:
            unlisted = " & ".join([self._any_key(), *(f"~{quote(key)}" for key in declared)])
            extra = self._member(None, mapping(others), depth, unlisted)
        separator = self._lark.terminal("/, ?/") if isinstance(self._syntax, Inline) else ""
        return self._lark.members(members, extra, separator)

    def _any_key(self) -> str:
        """It has no escapes or outer white space, which would let it spell a listed key anew."""
        banned = r'\x00-\x1f"\\'
        if isinstance(self._syntax, Tagged):
            banned += "<>"
        elif isinstance(self._syntax, Nested):
            banned += r"<>\/"
        elif not self._syntax.quoted_keys:
            banned += r"<':={}()\[\],"
        if self._syntax == PYTHON:
            # Only one word before `=` shows that a string in single quotes has ended.
            banned += r"\s`"
        edge = rf"[^{banned}\s]"
        return f"/{edge}([^{banned}]{{0,{_MAX_KEY_CHARACTERS - 2}}}{edge})?/"

    def _member(self, key: str | None, schema: Schema, depth: int, any_key: str = "") -> str:
        """A key with the text around it is one lexeme, so that no key is a prefix of another."""
        syntax = self._syntax

        def opening(before: str, after: str) -> str:
            if key is not None:
                return literal(before + (escape(key) if before == '"' else key) + after)
            return self._lark.terminal(f"{literal(before)} ({any_key}) {literal(after)}")

        if isinstance(syntax, Inline):
            mark = '"' if syntax.quoted_keys or not BARE_KEY.fullmatch(key or "") else ""
            space = '" "?' if syntax == JSON else ""
            return f"{opening(mark, mark + syntax.assign)} {space} {self._inline(schema, depth)}"
        assert isinstance(syntax, Tagged)
        before, _, after = syntax.open.partition("{key}")
        closing = literal(syntax.frame + syntax.close)
        options = []
        for branch in self._branches(schema):
            strings = self._raw_strings(branch, syntax.close, syntax.frame)
            if strings and syntax.partner and not (choices(branch) or string_limits(branch)):
                strings.append(self._string_of_elements(syntax))
            others = [f"{other} {closing}" for other in self._others(branch)]
            for is_string, values in (("true", strings), ("false", others)):
                kind = "string" if values is strings else min(kinds(branch, self._root))
                stated = after.replace("{string}", is_string).replace("{kind}", kind)
                tag = opening(before, stated + syntax.frame)
                options += [f"{tag} {value}" for value in values]
        return self._one_of(options)

    def _inline(self, schema: Schema, depth: int) -> str:
        key = json.dumps(schema), depth
        if key not in self._inlined:
            self._inlined[key] = self._new_inline(schema, depth)
        return self._inlined[key]

    def _new_inline(self, schema: Schema, depth: int) -> str:
        assert isinstance(self._syntax, Inline)
        mark = self._syntax.raw_quote
        if not mark:
            spellings = self._python_spellings(schema) if self._syntax == PYTHON else []
            return either([self._json(schema), *spellings])
        options = []
        for branch in self._branches(schema):
            options += [f"{literal(mark)} {rest}" for rest in self._raw_strings(branch, mark, "")]
            options += self._nested(branch, depth + 1) or self._others(branch)
        return self._one_of(options)

    def _nested(self, schema: Schema, depth: int) -> list[str]:
        """A list or an object in the syntax's own quoting. Deeper down it is JSON, which parses."""
        if depth > _MAX_DEPTH or (BEYOND_MEMBERS | BEYOND_ITEMS) & schema.keys():
            return []
        if schema.get("type") == "object":
            return [f'"{{" {self._members(schema, depth)} "}}"']
        if schema.get("type") != "array" or schema.get("maxItems") == 0:
            return []
        least, most = bound(schema, "minItems") or 0, bound(schema, "maxItems")
        item = self._inline(mapping(schema.get("items")), depth)
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = f'{item} ("," {item}){count}' if most != 1 else item
        return [f'"[" {items if least else optional(items)} "]"']

    def _branches(self, schema: Schema) -> list[Schema]:
        """Alternatives of one type each, so that strings can be told from the rest."""
        return [
            branch if "type" in branch or choices(branch) else branch | {"type": kind}
            for branch in self._possible(schema)
            for kind in sorted(kinds(branch, self._root))
        ]

    def _possible(self, schema: Schema) -> list[Schema]:
        """The alternatives, without those whose parts have no value in common."""
        found = branches(schema, self._root)
        found = [branch for branch in found if branch.get(CLASH) not in ("type", "enum", "const")]
        if clashes := [branch[CLASH] for branch in found if CLASH in branch]:
            raise SchemaError(f"this model's call syntax holds only one {clashes[0]!r} for a value")
        return found

    def _raw_strings(self, schema: Schema, close: str, frame: str, *banned: str) -> list[str]:
        """The strings of one alternative, written as they are, each with its closing marker."""
        if values := choices(schema):
            strings = (value for value in values if isinstance(value, str))
            return [literal(s + frame + close) for s in strings if not any(b in s for b in banned)]
        if "string" not in kinds(schema, self._root):
            return []
        limits = string_limits(schema)
        body = " & ".join([without(close, *banned), *limits])
        return [self._lark.terminal(f"({body}) {literal((frame if limits else '') + close)}")]

    def _string_of_elements(self, syntax: Tagged) -> str:
        """Having opened an element that the closing tag would close, a string may go past that."""
        plain, close = without(syntax.close), literal(syntax.close)
        follows = "|".join(escaped(first_word(format)) for format in (syntax.open, self._tail))
        first = self._lark.terminal(
            f"({plain} & /(?s:.*){escaped(syntax.partner)}(?s:.*)/) {close}"
        )
        more = self._lark.terminal(rf"({plain} & ~/\s*({follows})(?s:.*)/) {close}")
        return f"{first} {more}+"

    def _others(self, schema: Schema) -> list[str]:
        """The values of one alternative that are not strings."""
        if values := choices(schema):
            spelled = [literal(quote(value)) for value in values if not isinstance(value, str)]
        elif kinds(schema, self._root) == {"string"}:
            spelled = []
        else:
            spelled = [self._json(schema)]
        return spelled + self._python_constants(schema)

    def _python_spellings(self, schema: Schema) -> list[str]:
        """Beside JSON's: constants, and strings in single quotes."""
        spellings = self._python_constants(schema)
        for branch in self._branches(schema):
            if branch.get("type") == "string" and not (choices(branch) or string_limits(branch)):
                rests = [self._lark.terminal(_SINGLE_QUOTED_REST)]
            else:
                # An escape would change what a limit counts or matches.
                rests = self._raw_strings(branch, "'", "", "'", "\\")
            spellings += [f'"\'" {rest}' for rest in rests]
        return spellings

    def _python_constants(self, schema: Schema) -> list[str]:
        """Several templates write constants as Python does, so their models do too."""
        spellings = []
        for branch in self._possible(schema):
            by_type: Schema = {"boolean": [True, False], "null": [None]}
            values = choices(branch) or by_type.get(str(branch.get("type")), [])
            spellings += [_PYTHON_CONSTANTS.get(json.dumps(value), "") for value in values]
        return [literal(spelling) for spelling in spellings if spelling]

    def _json(self, schema: Schema) -> str:
        if '"$ref"' in json.dumps(schema):
            schema, root = json.loads(json.dumps([schema, self._root]), object_hook=_rebased)
            schema["$defs"] = {"root": root}
        return self._lark.json(schema)

    def _one_of(self, options: list[str]) -> str:
        if not options:
            raise SchemaError("no value fits it")
        return self._lark.rule(either(options))


def _rebased(node: Schema) -> Schema:
    """Has its reference still hold once the root has moved to `#/$defs/root`."""
    if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
        node["$ref"] = "#/$defs/root" + reference[1:]
    if isinstance(node.get("$id"), str):
        del node["$id"]
    return node
