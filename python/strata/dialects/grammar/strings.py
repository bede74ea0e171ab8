"""A string schema's limits as terminals, for syntaxes that write a string as it is."""

import re
from itertools import accumulate

from strata.dialects.grammar.lark import SchemaError, check_as_json
from strata.dialects.schema import Schema, bound

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}
# An escape, a character class, the opening of a group, or one character. A class may lack its
# end, or each `[` of a broken pattern would start a new scan of the rest.
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?:|.", re.DOTALL)
# A slash would end the terminal, and in a schema the two classes are ASCII.
_SPELLINGS = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_ANY = "(?s:.*)"


def string_limits(schema: Schema) -> list[str]:
    """A string fits if it matches each of them."""
    limits = []
    least, most = bound(schema, "minLength"), bound(schema, "maxLength")
    if least or most is not None:
        limits.append(f"(?s:.{{{least or 0},{'' if most is None else most}}})")
    if isinstance(pattern := schema.get("pattern"), str):
        limits.append(_respelled(whole_match(pattern)))
    if "format" in schema:
        if (format := str(schema["format"])) not in _FORMATS:
            raise SchemaError("this model's call syntax cannot hold that format")
        limits.append(_FORMATS[format])
    # Behind a tag, only the reply would show that no string fits.
    own = {keyword: schema[keyword] for keyword in _KEYWORDS if keyword in schema}
    if own:
        check_as_json(own | {"type": "string"})
    return [f"/{limit}/" for limit in limits]


def _respelled(pattern: str) -> str:
    return re.sub(r"\\.|/|\n", lambda found: _SPELLINGS.get(found[0], found[0]), pattern)


def whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string; a terminal must match all of it."""
    options = []
    for pieces in _alternatives(_PATTERN_PIECE.findall(pattern)):
        if _is_one_group(pieces):
            options += _alternatives(pieces[1:-1])
        else:
            options.append(pieces)
    return "|".join(map(_padded, options))


def _padded(pieces: list[str]) -> str:
    starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    core = "".join(pieces[starts : len(pieces) - ends])
    return f"{'' if starts else _ANY}(?:{core}){'' if ends else _ANY}"


def _depths(pieces: list[str]) -> list[int]:
    """How many groups are open after each piece."""
    return list(accumulate(piece.startswith("(") - (piece == ")") for piece in pieces))


def _alternatives(pieces: list[str]) -> list[list[str]]:
    options: list[list[str]] = [[]]
    for piece, depth in zip(pieces, _depths(pieces), strict=True):
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    return options


def _is_one_group(pieces: list[str]) -> bool:
    """Of the plain kind, without flags or a name."""
    is_closed = pieces[-1:] == [")"] and all(_depths(pieces)[:-1])
    return is_closed and pieces[1:2] != ["?"]
