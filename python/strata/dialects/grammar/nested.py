"""A tool's schema as a grammar for arguments that are nested elements."""

import json

from strata.dialects.dialect import Nested
from strata.dialects.grammar.arguments import BEYOND_ITEMS, BEYOND_MEMBERS, ArgumentGrammar
from strata.dialects.grammar.lark import Lark, SchemaError, literal, without
from strata.dialects.schema import Schema, bound, choices, kinds, mapping

# Below this, only the form of the elements is held.
_MAX_DEPTH = 6


class NestedGrammar(ArgumentGrammar):
    def __init__(self, lark: Lark, syntax: Nested, root: Schema) -> None:
        super().__init__(lark, syntax, root)
        self._tags = syntax
        self._elements: dict[tuple[str, str, int], str] = {}
        self._free = ""

    def _member(self, key: str | None, schema: Schema, depth: int, any_key: str = "") -> str:
        if key is None or depth > _MAX_DEPTH or not schema:
            if schema:
                raise SchemaError("this model's call syntax holds only listed, shallow properties")
            return self._free_element(any_key if key is None else literal(key))
        known = key, json.dumps(schema), depth
        if known not in self._elements:
            self._elements[known] = self._element(key, schema, depth)
        return self._elements[known]

    def _element(self, key: str, schema: Schema, depth: int) -> str:
        tags = self._tags
        open, close = (tag.replace("{key}", key) for tag in (tags.open, tags.close))
        options = []
        for branch in self._branches(schema):
            if not choices(branch) and (BEYOND_MEMBERS | BEYOND_ITEMS) & branch.keys():
                raise SchemaError("this model's call syntax holds only properties and items")
            options += self._raw_strings(branch, close, "", tags.prefix)
            if branch.get("type") == "object" and not choices(branch):
                contents = [self._members(branch, depth + 1)]
            elif branch.get("type") == "array" and not choices(branch):
                item = self._member(tags.item, mapping(branch.get("items")), depth + 1)
                least, most = bound(branch, "minItems") or 0, bound(branch, "maxItems")
                contents = [f"({item}){{{least},{most or ''}}}" if most != 0 else ""]
            else:
                contents = self._others(branch) + [""] * (kinds(branch, self._root) == {"null"})
            options += [f"{content} {literal(close)}" for content in contents]
        return f"{literal(open)} {self._one_of(options)}"

    def _free_element(self, key: str) -> str:
        """Any content. A grammar cannot tie a closing tag to an unlisted key; the parser does."""
        lark, prefix = self._lark, self._tags.prefix

        def tag(start: str, key: str) -> str:
            return f'{literal(prefix + start)} ({key}) ">"'

        def rest(key: str) -> str:
            text = lark.terminal(f"({without(prefix)}) {tag('</', key)}")
            return f"({text} | {self._free}+ {lark.terminal(tag('</', key))})"

        if not self._free:
            self._free, any_key = lark.reserve(), self._any_key()
            lark.define(self._free, f"{lark.terminal(tag('<', any_key))} {rest(any_key)}")
        return f"{lark.terminal(tag('<', key))} {rest(key)}"
