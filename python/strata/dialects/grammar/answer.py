"""The grammar of what follows the thinking, from the same row that the parser reads.

It is a grammar of text: a marker may be its own token or plain pieces, as it may for the parser.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.dialects.dialect import Calls, Dialect
from strata.dialects.grammar.arguments import ArgumentGrammar
from strata.dialects.grammar.lark import Lark, either, escaped, literal, optional, without
from strata.dialects.grammar.rewrite import normalised
from strata.dialects.parsing.scanner import split_format
from strata.dialects.schema import Schema

_SPACE = r"/[ \n]{1,4}/"
_LABELS = {"id": "/[A-Za-z0-9]{9}/", "index": "/[0-9]{1,4}/"}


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
    header = literal(dialect.text_header)
    options = []
    if allowed.answer:
        schema = normalised(allowed.answer.schema)
        answer = lark.json(schema, strict=allowed.answer.strict, indented=True)
        options.append(f"{space} {header} {answer}")
    if allowed.text:
        options.append(f"{header} {optional(lark.terminal(_text(dialect)))}")
    if allowed.tools:
        opener = literal(syntax.opener)
        lead = f"{space} {opener}"
        if allowed.text and opener:
            lead = lark.terminal(f"({_text(dialect)}) {opener}")
        parallel = allowed.parallel and syntax.parallel
        options.append(f"{lead} {_calls(lark, syntax, allowed.tools, space, parallel)} {space}")
    return lark.text(f"{optional(literal(dialect.message_start))} {either(options)}")


def _text(dialect: Dialect) -> str:
    text = without(dialect.calls.opener, dialect.message_end)
    if dialect.calls.opener or dialect.text_header:
        return text
    # Nothing but its first words marks a call.
    start = escaped(dialect.message_start)
    return rf'{text} & ~/\s*({start}|\{{\s*"(name|type)")(?s:.*)/'


def _calls(lark: Lark, syntax: Calls, tools: Sequence[Shape], space: str, parallel: bool) -> str:
    """Everything after the first opener."""
    call = lark.rule(either(_call(lark, syntax, tool) for tool in tools))
    closer = literal(syntax.closer)
    if not parallel:
        return f"{call} {closer}"
    if syntax.separator is None:
        return f"{call} {closer} ({space} {literal(syntax.opener)} {call} {closer})*"
    return f"{call} ({literal(syntax.separator)} {call})* {closer}"


def _call(lark: Lark, syntax: Calls, tool: Shape) -> str:
    head = _labelled(lark, syntax.head.replace("{name}", tool.name))
    arguments = ArgumentGrammar(lark, syntax.arguments, normalised(tool.schema), strict=tool.strict)
    label = optional(syntax.late_label and _labelled(lark, syntax.late_label))
    return f"{head} {arguments.expression()} {label} {literal(syntax.tail)}"


def _labelled(lark: Lark, format: str) -> str:
    parts = (_LABELS[p.text] if p.is_slot else literal(p.text) for p in split_format(format))
    return lark.terminal(" ".join(parts))
