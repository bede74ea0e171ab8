"""A file in a request: in base64, or as a data URL. An address is never fetched."""

import base64
import json
import re
from urllib.parse import unquote_to_bytes

_STANDARD_ALPHABET = str.maketrans("-_", "+/", " \t\r\n")
# How base64 starts for a PNG, JPEG, WebP, GIF, BMP, and a TIFF in either byte order.
_BARE_IMAGES = ("iVBOR", "/9j/", "UklGR", "R0lGOD", "Qk", "SUkq", "TU0A")
# Not any name: some of Python's codecs are no character sets, and take quadratic time.
_CHARSET = re.compile(
    r'charset="?((?:utf-?[138]|iso|windows|cp|latin|shift|euc|gb|big5|koi8)[\w-]{0,12})'
)


class NotTextError(Exception):
    """The message says why, for the note that stands in for the file."""


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def base64_in(url: str) -> str | None:
    """An image's data."""
    if is_data_url(url):
        head, _, data = url.partition(",")
        return data if head.lower().endswith("base64") else None
    return url if url.startswith(_BARE_IMAGES) else None


def in_one_spelling(data: str) -> str:
    """So that a file has one digest. Most come in it, and looking is faster than translating."""
    if data.isascii() and any(character in data for character in "-_ \t\r\n"):
        data = data.translate(_STANDARD_ALPHABET)
    return data.rstrip("=")


def text_in(file: str) -> str:
    """The text of a data URL, or of bare base64."""
    head, _, data = file[5:].partition(",") if is_data_url(file) else (";base64", "", file)
    # A PDF can be all ASCII.
    if data.startswith("JVBERi0") or head.lower().startswith("application/pdf"):
        raise NotTextError("it is not a text file")
    try:
        is_base64 = head.lower().endswith("base64")
        raw = _from_base64(data) if is_base64 else unquote_to_bytes(data)
    except ValueError:
        raise NotTextError("its data is not base64") from None
    named = _CHARSET.search(head.lower())
    # Otherwise UTF-8, or what a byte-order mark says.
    charset = named[1] if named else json.detect_encoding(raw)
    try:
        text = raw.decode(charset).removeprefix("\ufeff")
    except (ValueError, LookupError):
        raise NotTextError(f"it is not text in {charset}") from None
    if "\0" in text:
        raise NotTextError("it is not a text file")
    return text


def _from_base64(data: str) -> bytes:
    data = in_one_spelling(data)
    return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
