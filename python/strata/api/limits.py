"""Bounds on a request, each far above what agents send. docs/api.md lists them."""

from collections.abc import Sized

import numpy as np

from strata.errors import InvalidRequestError
from strata.settings import MIB

MAX_BODY_BYTES = 32 * MIB
MAX_DEPTH = 100
# Three bytes of JSON can decode to a hundred, so the body's size alone does not bound memory.
MAX_VALUES = 500_000
MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
MAX_SCHEMA_BYTES = 256 * 1024
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20

_CHUNK_BYTES = 128 * 1024
_QUOTE, _COMMA, _BACKSLASH, _OPEN, _CLOSE = b'",\\{}'
# Square and curly brackets differ in this bit alone.
_CURLY_BIT = 0x20


def check_count(items: Sized, limit: int, what: str, param: str) -> None:
    if len(items) > limit:
        raise InvalidRequestError(f"{param} has {len(items)} {what}; the limit is {limit}", param)


def check_structure(body: bytes) -> None:
    """Refuse JSON that is too deep or holds too many values, without building any of them."""
    start = quotes = depth = values = 0
    while start < len(body):
        chunk = np.frombuffer(body, np.uint8, min(_CHUNK_BYTES, len(body) - start), start)

        # In a run of backslashes, every other one escapes the byte after it.
        slashes = np.flatnonzero(chunk == _BACKSLASH)
        run_starts = np.maximum.accumulate(slashes * (np.diff(slashes, prepend=-2) > 1))
        escaped = slashes[(slashes - run_starts) & 1 == 0] + 1
        start += len(chunk)
        if len(escaped) and escaped[-1] == len(chunk):
            start, escaped = start + 1, escaped[:-1]

        folded = chunk | _CURLY_BIT
        is_mark = (chunk == _QUOTE) | (chunk == _COMMA) | (folded == _OPEN) | (folded == _CLOSE)
        is_mark[escaped] = False
        marks = folded[np.flatnonzero(is_mark)]
        if not len(marks):
            continue

        quotes_so_far = quotes + np.cumsum(marks == _QUOTE)
        quotes = int(quotes_so_far[-1])
        outside = marks[quotes_so_far & 1 == 0]
        opens = outside == _OPEN
        steps = opens.astype(np.int64) - (outside == _CLOSE)
        if depth + np.cumsum(steps).max(initial=0) > MAX_DEPTH:
            raise InvalidRequestError(f"the body is nested deeper than the limit of {MAX_DEPTH}")
        depth += int(steps.sum())
        values += int(np.count_nonzero(opens | (outside == _COMMA)))
        if values > MAX_VALUES:
            raise InvalidRequestError(
                f"the body has more JSON values than the limit of {MAX_VALUES}"
            )
