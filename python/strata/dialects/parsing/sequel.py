"""Whether what follows a call shows that its closing tags were part of one of its values.

A syntax that writes strings as they are has no escape for its own tags. So a call that seems whole
is believed at once only if the turn ends, or another call begins.
"""

from collections.abc import Collection
from functools import cache

from strata.dialects.dialect import Calls
from strata.dialects.formats import first_word
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner, stops_of
from strata.dialects.parsing.tags import call_starts, sees_stray


def check_no_value_goes_on(
    scan: Scanner, syntax: Calls, value_ends: Collection[str], *, has_tail: bool, is_quoted: bool
) -> Reading[None]:
    """At a call's end. `value_ends` are the tags that would close its strings."""
    closer = yield from scan.sees(syntax.closer)
    offset = closer.length if closer else 0
    # Without a tail, nothing shows that the next call is not inside this one.
    next_calls = _next_calls(syntax) if has_tail else ()
    if (yield from scan.ends_or_sees(next_calls, offset)):
        return
    # A quoted call with more text after it is no call, and that text need not wait.
    if is_quoted and not (yield from sees_stray(scan, syntax, offset)):
        return
    start = scan.mark()
    is_in_a_value = yield from _finds_a_later_end(scan, syntax, value_ends, next_calls)
    scan.put_back(start)
    if is_in_a_value:
        raise MalformedError("ambiguous")


def _finds_a_later_end(
    scan: Scanner, syntax: Calls, value_ends: Collection[str], next_calls: tuple[str, ...]
) -> Reading[bool]:
    """Whether a string is closed before the next call begins, and a call ends after that."""
    stops = stops_of([*value_ends, *map(first_word, next_calls)])
    while (yield from scan.until(stops)):
        for end in value_ends:
            if (yield from scan.has(end)):
                return bool((yield from scan.until((first_word(syntax.ending),))))
        if (yield from scan.sees_any(next_calls)):
            break
        scan.take(1)
    return False


@cache
def _next_calls(syntax: Calls) -> tuple[str, ...]:
    """Another call, as far as the start or the end of its arguments."""
    starts = list(call_starts(syntax))
    if syntax.separator:
        starts.append(syntax.separator + syntax.head)
    follows = filter(None, (syntax.arguments.open, syntax.tail))
    return tuple(start + follow for follow in follows for start in starts)
