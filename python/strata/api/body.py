"""Bytes to a typed body, forgiving what real clients get wrong about Unicode."""

import re
from typing import TypeVar

import msgspec

from strata.api.limits import check_structure
from strata.errors import InvalidRequestError

Body = TypeVar("Body")

_LONE_SURROGATE = re.compile(
    rb"\\u(?:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab][0-9a-f]{2}\\u)d[c-f][0-9a-f]{2})",
    re.IGNORECASE,
)
_ERROR_PATH = re.compile(r"`\$\.([^`]+)`$")


def decode(raw: bytes, kind: type[Body]) -> Body:
    check_structure(raw)
    try:
        try:
            return msgspec.json.decode(raw, type=kind)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(_repaired(raw), type=kind)
    except msgspec.ValidationError as error:
        path = _ERROR_PATH.search(str(error))
        raise InvalidRequestError(str(error), path[1] if path else None) from None
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None


def _repaired(raw: bytes) -> bytes:
    """Without a byte-order mark, and with U+FFFD for stray bytes and for lone surrogates.

    JavaScript clients make the latter when they cut a long tool result inside an emoji.
    """
    valid = raw.decode("utf-8-sig", "replace").encode()
    # With escaped backslashes out of the way, as a byte that UTF-8 lacks, each `\u` is an escape.
    masked = valid.replace(b"\\\\", b"\xff")
    return _LONE_SURROGATE.sub(rb"\\ufffd", masked).replace(b"\xff", b"\\\\")
