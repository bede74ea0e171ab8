"""Builds grammars in llguidance's dialect of Lark.

Its lexer is greedy and never backs up: of two lexemes allowed at one place, neither may be a prefix
of the other unless the next character tells them apart.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llguidance import LLMatcher

from strata.dialects.grammar.rewrite import demands_a_huge_negative
from strata.dialects.parsing.arguments import quote
from strata.dialects.schema import Schema
from strata.system.pacing import pace

_ANY_TEXT = "/(?s:.*)/"
# All that is not nothing. Unlike any text it need not follow UTF-8, which spares the lexer so many
# states that it can count a long string's length at the same time.
_ANY_BYTES = r"(~/[^\s\S]/)"
# A parametric rule remembers this many bits.
_MAX_UNORDERED = 64
MAX_GRAMMAR_CHARS = 4_000_000


class SchemaError(Exception):
    """A schema that a syntax has no way to hold."""


class Member(NamedTuple):
    expression: str
    is_required: bool


def literal(text: str) -> str:
    return quote(text) if text else ""


def escaped(text: str) -> str:
    """Text as it stands in a regular expression."""
    return re.sub(r"[\\/.+*?()|\[\]{}^$]", r"\\\g<0>", text).replace("\n", r"\n")


def without(*markers: str) -> str:
    """A terminal expression for any text that contains none of the markers."""
    bans = (f"~({_ANY_BYTES} {literal(marker)} {_ANY_BYTES})" for marker in markers if marker)
    return " & ".join([_ANY_TEXT, *bans])


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(options)) + ")"


def optional(expression: str) -> str:
    return f"({expression})?" if expression else ""


class Lark:
    """Each method adds a definition and returns its name."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = self._chars = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, expression: str) -> str:
        pace()
        self._chars += len(expression)
        if self._chars > MAX_GRAMMAR_CHARS:
            raise SchemaError(f"its grammar is past the limit of {MAX_GRAMMAR_CHARS} characters")
        self._lines.append(f"{name}: {expression}")
        return name

    def rule(self, expression: str) -> str:
        return self._shared("r", expression)

    def terminal(self, expression: str) -> str:
        return self._shared("T", expression)

    def json(self, schema: Schema, *, indented: bool = False) -> str:
        """White space is bounded, or a weak model would write it for ever."""
        if demands_a_huge_negative(schema):
            raise SchemaError("it demands a number below -9e18")
        options: Schema = {}
        if indented:
            options["whitespace_pattern"] = r" |\n[ \t]{0,40}"
        else:
            options |= {"whitespace_flexible": False, "item_separator": ", ?"}
            options["key_separator"] = ": ?"
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}))

    def members(self, members: Sequence[Member], extra: str, separator: str) -> str:
        """Each member at most once, and any number of `extra` among them.

        The required ones come in their order. An optional one may come anywhere, or a model that
        thought of it late would lose it.
        """
        if not 0 < len(members) < _MAX_UNORDERED:
            return self._in_order(members, extra, separator)
        name = self.reserve()
        # Bit 0 says that something has been written; bit n, that member n has.
        steps, done = [], "true"
        for bit, (expression, is_required) in enumerate(members, 1):
            is_due = done if is_required else "true"
            steps.append((expression, 1 << bit, f"and({is_due}, bit_clear({bit}))"))
            done = f"bit_set({bit})" if is_required else done
        options = [f'"" %if {done}']
        for expression, mask, is_free in steps + [(extra, 0, "true")] * bool(extra):
            step = f"{self.rule(expression)} {name}::bit_or({mask | 1:#x})"
            options.append(f"{step} %if and({is_free}, bit_clear(0))")
            options.append(f"{separator} {step} %if and({is_free}, bit_set(0))")
        self.define(f"{name}::_", "\n  | ".join(options))
        return f"{name}::0"

    def _in_order(self, members: Sequence[Member], extra: str, separator: str) -> str:
        later = f"({separator} {extra})*" if extra else '""'
        first = optional(f"{extra} {later}") if extra else '""'
        for expression, is_required in reversed(members):
            first = self.rule(f"{expression} {later}" + ("" if is_required else f" | {first}"))
            member = f"{separator} {expression}"
            later = self.rule(f"{member if is_required else optional(member)} {later}")
        return first

    def _shared(self, prefix: str, expression: str) -> str:
        key = prefix + expression
        if key not in self._names:
            self._names[key] = self.define(self.reserve(prefix), expression)
        return self._names[key]


def check_as_json(schema: Schema) -> None:
    """Our own grammars take from a schema only what they know. llguidance names the rest."""
    lark = Lark()
    is_error, messages = LLMatcher.validate_grammar_with_warnings(lark.text(lark.json(schema)))
    if is_error:
        raise SchemaError(reason_in(messages[0]))


def reason_in(message: str) -> str:
    """One line, without llguidance's place in a grammar that the client never sees."""
    line = message.partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:200]
