"""The grammar of what follows the thinking, from the same row that the parser reads.

It is a grammar of text: a marker may be its own token or plain pieces, as it may for the parser.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.dialects.dialect import Calls, Dialect, Nested
from strata.dialects.formats import split_format
from strata.dialects.grammar.arguments import ArgumentGrammar
from strata.dialects.grammar.lark import (
    Lark,
    check_as_json,
    either,
    escaped,
    literal,
    optional,
    without,
)
from strata.dialects.grammar.nested import NestedGrammar
from strata.dialects.grammar.rewrite import normalised
from strata.dialects.schema import Schema

_SPACE = r"/[ \n]{1,4}/"
_LABELS = {"id": "/[A-Za-z0-9]{9}/", "index": "/[0-9]{1,4}/", "number": "/[0-9]{1,4}/"}


@dataclass(frozen=True)
class Shape:
    """A tool's arguments, or an answer in JSON. An empty schema takes any object."""

    name: str
    schema: Schema
    strict: bool = False


@dataclass(frozen=True)
class Allowed:
    tools: Sequence[Shape] = ()
    parallel: bool = True
    # Free text, before any calls or alone.
    text: bool = False
    answer: Shape | None = None


def reply_grammar(dialect: Dialect, allowed: Allowed) -> str:
    """Raises `SchemaError` for a schema that the dialect's syntax cannot hold."""
    lark, syntax = Lark(), dialect.calls
    space = optional(lark.terminal(_SPACE))
    header, start, end = map(
        literal, (dialect.text_header, dialect.message_start, dialect.message_end)
    )
    text = _text(dialect)
    options = []
    if allowed.answer:
        answer = lark.json(normalised(allowed.answer.schema), indented=True)
        options.append(f"{space} {header} {answer} {optional(end)}")
    # What may come before the calls.
    texts_before = [space]
    if allowed.text:
        options.append(f"{header} {optional(lark.terminal(text))}")
        if end:
            message = f"{header} {lark.terminal(f'({text}) {end}')}"
            options.append(message)
            texts_before.append(f"{message} {optional(start)}")
    if allowed.tools:
        parallel = allowed.parallel and syntax.parallel
        call = lark.rule(either(_call(lark, syntax, tool) for tool in allowed.tools))
        if syntax.address:
            call += f" {literal(syntax.closer)}"
            more = f"({end} {start} {call})*" if parallel else ""
            options.append(f"{either(texts_before)} {call} {more} {optional(end)}")
        else:
            opener = literal(syntax.opener)
            texts_before = [f"{text_before} {opener}" for text_before in texts_before]
            if allowed.text and syntax.sign and not header:
                texts_before[0] = lark.terminal(f"({text}) {opener}")
            options.append(
                f"{either(texts_before)} {_calls(syntax, call, space, parallel)} {space}"
            )
    return lark.text(f"{optional(start)} {either(options)}")


def _text(dialect: Dialect) -> str:
    text = without(dialect.calls.sign, *dialect.message_ends)
    if dialect.calls.sign or dialect.text_header:
        return text
    # Nothing but its first words marks a call.
    call = r"\[[A-Za-z_]" if dialect.calls.opener else r'\{\s*"(name|type)"'
    return rf"{text} & ~/\s*({escaped(dialect.message_start)}|{call})(?s:.*)/"


def _calls(syntax: Calls, call: str, space: str, parallel: bool) -> str:
    """Everything after the first opener."""
    closer = literal(syntax.closer)
    if not parallel:
        return f"{call} {closer}"
    if syntax.separator is None:
        return f"{call} {closer} ({space} {literal(syntax.opener)} {call} {closer})*"
    return f"{call} ({literal(syntax.separator)} {call})* {closer}"


def _call(lark: Lark, syntax: Calls, tool: Shape) -> str:
    head = syntax.address + syntax.opener + syntax.head if syntax.address else syntax.head
    head = _labelled(lark, head, tool.name)
    schema = normalised(tool.schema)
    if isinstance(syntax.arguments, Nested):
        arguments = NestedGrammar(lark, syntax.arguments, schema).expression()
    else:
        arguments = ArgumentGrammar(lark, syntax.arguments, schema, syntax.tail).expression()
    if schema:
        check_as_json(schema)
    label = optional(syntax.late_label and _labelled(lark, syntax.late_label, tool.name))
    return f"{head} {arguments} {label} {literal(syntax.tail)}"


def _labelled(lark: Lark, format: str, name: str) -> str:
    slots = _LABELS | {"name": literal(name)}
    parts = (slots[p.text] if p.is_slot else literal(p.text) for p in split_format(format))
    return lark.terminal(" ".join(parts))
