"""Finds a template's family from what it writes, never from the model's name."""

import json
import re
from collections.abc import Collection
from dataclasses import replace

from strata.dialects.dialect import Dialect, Tagged
from strata.dialects.families import DIALECTS, THINK
from strata.dialects.formats import split_format
from strata.dialects.parsing.calls import Offer
from strata.dialects.parsing.groups import BrokenGroupError, CallGroupReader
from strata.dialects.parsing.scanner import Scanner, finish
from strata.dialects.parsing.sinks import BufferedCalls
from strata.request import ToolCall

# A call with no opener comes straight after the role's name and any marker that ends its header.
_ROLE_HEADER = re.compile(r"assistant(<\|end_header_id\|>|<\|header_end\|>)?")
_MAX_EXAMPLE_GAP = 60


def detect(turn_text: str, call: ToolCall, source: str) -> Dialect | None:
    """The family whose row reads `call` back from a template's rendering of it.

    `source` is the template, which says whether the model thinks and with which markers.
    """
    readers = [row for row in DIALECTS.values() if _reads(row, turn_text, call)]
    if not readers:
        return None
    # Rows that differ only in white space or in an optional label read each other's calls.
    best = max(
        readers, key=lambda row: (_spelled_as(row, call) in turn_text, row.text_header in source)
    )
    # Some templates put their markers together from parts.
    return _with_thinking(best, source + turn_text)


def detect_by_instructions(text: str, source: str) -> Dialect | None:
    """For a template that writes no calls: the family whose syntax its tool instructions give."""
    rows = [row for row in DIALECTS.values() if row.calls.sign and row.calls.sign in text]
    if len(rows) > 1:
        # Families that share an opener differ in what follows it.
        rows = [row for row in rows if _shows_example(row, text)]
    # One family's call may be a part of another's.
    best = max(rows, key=lambda row: len(_landmarks(row)), default=None)
    return best and _with_thinking(best, source)


def detect_by_tokens(special_tokens: Collection[str], source: str) -> Dialect | None:
    """For a template that writes no calls: the one family whose opener the vocabulary has."""
    rows = [row for row in DIALECTS.values() if row.calls.sign in special_tokens]
    return _with_thinking(rows[0], source) if len(rows) == 1 else None


def _landmarks(row: Dialect) -> list[str]:
    """The tags and keys that any example of a call would show."""
    calls = row.calls
    tags = calls.arguments.open if isinstance(calls.arguments, Tagged) else ""
    parts = split_format(calls.head + tags)
    words = (word for part in parts if not part.is_slot for word in re.findall(r"\w+", part.text))
    return [calls.sign, *words]


def _shows_example(row: Dialect, text: str) -> bool:
    """Whether the row's landmarks come close together, and not strewn over the tools' schemas."""
    pattern = f".{{0,{_MAX_EXAMPLE_GAP}}}?".join(map(re.escape, _landmarks(row)))
    return bool(re.search(pattern, text, re.DOTALL))


def _with_thinking(row: Dialect, source: str) -> Dialect:
    known = [thinking for thinking in (row.thinking, THINK) if thinking]
    return replace(row, thinking=next((t for t in known if t.close in source), None))


def _reads(dialect: Dialect, text: str, call: ToolCall) -> bool:
    """Whether the row's own syntax gives the call, with no tag mended."""
    syntax, alone = dialect.calls, replace(dialect, siblings=())
    if syntax.sign:
        starts = [found.start() for found in re.finditer(re.escape(syntax.sign), text)]
    else:
        starts = [found.end() for found in _ROLE_HEADER.finditer(text)]
    for start in starts:
        scan, buffered = Scanner.of(text[start:]), BufferedCalls()
        for marker in (dialect.message_start, dialect.message_end):
            finish(scan.skip(marker))
        try:
            finish(CallGroupReader(scan, alone, Offer({call.name: {}})).read(buffered))
        except BrokenGroupError:
            continue
        read = (buffered.name, json.loads("".join(buffered.arguments)))
        if read == (call.name, json.loads(call.arguments)) and buffered.kinds <= {"loose_json"}:
            return True
    return False


def _spelled_as(dialect: Dialect, call: ToolCall) -> str:
    """The start of the call, to the letter, as the row has it."""
    syntax = dialect.calls
    text = syntax.opener + syntax.head.replace("{name}", call.name).partition("{id}")[0]
    if isinstance(syntax.arguments, Tagged):
        text += syntax.arguments.open.partition("{key}")[0]
    return text
