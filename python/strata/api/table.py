"""Look-ups in table.toml, and the refusals that follow from it."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from strata.api.limits import MAX_OMISSIONS
from strata.errors import InvalidRequestError

Treatment = Literal["read", "shown", "noted", "dropped", "ignored", "refused"]

ENTRY = re.compile(r"([^\s{]+)(?:\{([^}]*)\})?")
# What these hold is looked up entry by entry, as each is read.
_LISTS = ("messages", "input", "content", "tools", "tool_calls")


class Row(Struct, frozen=True, forbid_unknown_fields=True):
    treatment: Treatment
    why: str = ""
    all: str = ""
    chat: str = ""
    responses: str = ""
    messages: str = ""
    completions: str = ""
    infill: str = ""

    def names(self, protocol: str) -> Iterator[str]:
        for start, ends in ENTRY.findall(f"{self.all} {getattr(self, protocol)}"):
            yield from (start + end for end in ends.split() or [""])


ROWS = msgspec.toml.decode(
    files(__package__).joinpath("table.toml").read_bytes(), type=dict[str, list[Row]]
)["rows"]


class Table:
    """The rows as they apply to one protocol, or to `all`."""

    def __init__(self, protocol: str) -> None:
        self.rows: dict[str, Row] = {}
        # The values with which a field is neither refused nor dropped.
        self._defaults: dict[str, set[str]] = {}
        for row in ROWS:
            for name in row.names(protocol):
                field, _, default = name.partition("!=")
                self.rows[field] = row
                if default:
                    self._defaults.setdefault(field, set()).add(default)
        self._patterns = [name for name in self.rows if "*" in name]
        fields = (name.partition("=")[0] for name in self._names("refused", "dropped"))
        self._checked = [f for f in dict.fromkeys(fields) if f.partition(".")[0] not in _LISTS]

    def row(self, name: str) -> Row | None:
        matches = (self.rows[pattern] for pattern in self._patterns if fnmatchcase(name, pattern))
        return self.rows.get(name) or next(matches, None)

    def types(self, key: str) -> frozenset[str]:
        """Those under this key that the protocol's own structs take."""
        start, names = f"{key}.type=", self._names("read", "noted")
        return frozenset(name.removeprefix(start) for name in names if name.startswith(start))

    def admit(self, field: str, value: str) -> Row | None:
        """Refuse this value, or give its row. None if the table lacks it."""
        row = self.row(f"{field}={value}")
        if row and row.treatment == "refused":
            raise _refusal(f"{field} {value!r:.60}", field, row)
        return row

    def admit_fields(self, body: Mapping[str, Raw]) -> dict[str, str]:
        """Refuse one of a body's fields, or give those that are dropped, each with the reason."""
        unlisted = [f for f in body if f not in self.rows and bytes(body[f]) != b"null"]
        dropped = {
            f: "Strata does not know it" for f in unlisted[:MAX_OMISSIONS] if not self.row(f)
        }
        for field in self._checked:
            if (value := _value_of(field, body)) is None:
                continue
            row = self.rows.get(field)
            if reason := self.why_dropped(field, value):
                dropped[field] = reason
            elif row is None or row.treatment != "refused":
                for entry in set(_entries(value)):
                    self.admit(field, entry)
            elif not self._is_default(field, value):
                what = f"{field} {value!r:.60}" if field in self._defaults else field
                raise _refusal(what, field, row)
        return dropped

    def why_dropped(self, field: str, value: object) -> str | None:
        row = self.rows.get(field)
        if row is None or row.treatment != "dropped" or value is None:
            return None
        # An empty object turns a feature on, as with `web_search_options`.
        return row.why if value == {} or not self._is_default(field, value) else None

    def _is_default(self, field: str, value: object) -> bool:
        if field in self._defaults:
            return ";".join(_entries(value)) in self._defaults[field]
        return not value

    def _names(self, *treatments: Treatment) -> list[str]:
        return [name for name, row in self.rows.items() if row.treatment in treatments]


def _value_of(field: str, body: Mapping[str, Raw]) -> Any:
    outer, _, inner = field.partition(".")
    value = msgspec.json.decode(body[outer]) if outer in body else None
    if inner:
        return value.get(inner) if isinstance(value, dict) else None
    return value


def _entries(value: object) -> list[str]:
    """As the table spells them."""
    entries = value if isinstance(value, list) else [value]
    return [f"{entry:g}" if isinstance(entry, float) else str(entry) for entry in entries]


def _refusal(what: str, field: str, row: Row) -> InvalidRequestError:
    return InvalidRequestError(f"{what} is not supported: {row.why}", field)


COMMON = Table("all")
CHAT, RESPONSES, MESSAGES = Table("chat"), Table("responses"), Table("messages")
