"""Tags that have lost their place: a model doubles them, or closes what it never opened."""

from functools import cache

from strata.dialects.dialect import Calls
from strata.dialects.formats import MARKER, is_marked, split_format, words_of
from strata.dialects.parsing.scanner import Match, Reading, Scanner

ANY_CLOSING_TAG = "</{name}>"


@cache
def markers_of(syntax: Calls) -> tuple[str, ...]:
    """Those of a run of calls, without the quote of a raw string."""
    formats = [syntax.opener, syntax.head, syntax.tail, syntax.closer]
    formats += [syntax.arguments.open, syntax.arguments.close]
    return tuple(dict.fromkeys(MARKER.findall(" ".join(formats))))


@cache
def closing_tags(syntax: Calls) -> tuple[str, ...]:
    """What may be left over after a call, or after any part of one."""
    formats = [syntax.closer, syntax.tail, syntax.arguments.close]
    words = [word.text for format in formats[:2] for word in words_of(format)]
    words += MARKER.findall(syntax.closer)[-1:]
    return tuple(dict.fromkeys(filter(is_marked, [*formats, *words, ANY_CLOSING_TAG])))


@cache
def call_starts(syntax: Calls) -> tuple[str, ...]:
    """What shows that another call begins."""
    is_distinct = is_marked(syntax.head) and not split_format(syntax.head)[0].is_slot
    return (syntax.sign + syntax.head, *[syntax.head] * is_distinct)


@cache
def call_ends(syntax: Calls) -> tuple[str, ...]:
    """What may follow the last argument."""
    return tuple(filter(None, (syntax.tail, syntax.closer, *call_starts(syntax))))


def sees_stray(scan: Scanner, syntax: Calls, offset: int = 0) -> Reading[Match | None]:
    """Within a call, where nothing that belongs there lies ahead."""
    return scan.sees_any((*closing_tags(syntax), *markers_of(syntax)), offset)
