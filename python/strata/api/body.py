"""Bytes to a typed body, forgiving what real clients get wrong about Unicode."""

import asyncio
import gzip
import re
import zlib
from collections.abc import Callable
from io import BytesIO
from typing import Any, TypeVar

import msgspec
import zstandard
from litestar.exceptions import HTTPException

from strata.api.fields import CommonFields
from strata.api.limits import body_limit, check_structure
from strata.api.omissions import Omissions
from strata.api.respond import Http, sees_images
from strata.api.unknown_types import replace_unknown_types
from strata.errors import InvalidRequestError

Body = TypeVar("Body")

_LONE_SURROGATE = re.compile(
    rb"\\u(?:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab][0-9a-f]{2}\\u)d[c-f][0-9a-f]{2})",
    re.IGNORECASE,
)
_OPENERS: dict[str, Callable[[BytesIO], Any]] = {
    "gzip": gzip.open,
    "x-gzip": gzip.open,
    "zstd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}
_ERROR_PATH = re.compile(r"`\$\.([^`]+)`$")


async def read_body(http: Http, kind: type[Body]) -> Body:
    raw = await http.body()
    encoding = http.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity"):
        raw = await asyncio.to_thread(_unpacked, raw, encoding, body_limit(sees_images(http)))
    # For the list of requests, should this one be refused.
    http.state.body = raw
    return decode(raw, kind)


def decode(raw: bytes, kind: type[Body]) -> Body:
    check_structure(raw)
    try:
        try:
            return _decoded(raw, kind)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _decoded(_repaired(raw), kind)
    except msgspec.ValidationError as error:
        path = _ERROR_PATH.search(str(error))
        raise InvalidRequestError(str(error), path[1] if path else None) from None
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None


def _decoded(raw: bytes, kind: type[Body]) -> Body:
    if not issubclass(kind, CommonFields):
        return msgspec.json.decode(raw, type=kind)
    dropped = kind.table.admit_fields(msgspec.json.decode(raw, type=dict[str, msgspec.Raw]))
    omissions = Omissions(kind.table)
    for field, reason in dropped.items():
        omissions.add("field", field, reason)
    try:
        body = msgspec.json.decode(raw, type=kind)
    except msgspec.ValidationError:
        # Untyped values cost several times as much, so only a body that needs it becomes them.
        untyped = msgspec.json.decode(raw)
        replace_unknown_types(untyped, omissions)
        body = msgspec.json.decode(msgspec.json.encode(untyped), type=kind)
    body.omissions = omissions
    return body


def _unpacked(packed: bytes, encoding: str, limit_bytes: int) -> bytes:
    if (open_packed := _OPENERS.get(encoding)) is None:
        detail = f"Content-Encoding {encoding!r:.40} is not supported; use gzip or zstd"
        raise HTTPException(detail, status_code=415)
    try:
        with open_packed(BytesIO(packed)) as file:
            raw: bytes = file.read(limit_bytes + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise InvalidRequestError(f"the body is not valid {encoding}: {error}") from None
    if len(raw) > limit_bytes:
        raise HTTPException(status_code=413)
    return raw


def _repaired(raw: bytes) -> bytes:
    """Without a byte-order mark, and with U+FFFD for stray bytes and for lone surrogates.

    JavaScript clients make the latter when they cut a long tool result inside an emoji.
    """
    valid = raw.decode("utf-8-sig", "replace").encode()
    # With escaped backslashes out of the way, as a byte that UTF-8 lacks, each `\u` is an escape.
    masked = valid.replace(b"\\\\", b"\xff")
    return _LONE_SURROGATE.sub(rb"\\ufffd", masked).replace(b"\xff", b"\\\\")
