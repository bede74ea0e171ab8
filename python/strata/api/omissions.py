"""What a request had that cannot count, and cannot be refused either.

Agents send hosted tools and hints by default, and a part stays in a history for good. So the
request is served, and its reply names these in `strata.omitted`.
"""

import logging

from msgspec import Struct
from msgspec.structs import astuple

from strata.api.limits import MAX_OMISSIONS
from strata.api.table import Table
from strata.request import Omission, OmissionKind

log = logging.getLogger(__name__)


class Omissions:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._found: dict[Omission, None] = {}

    def add(self, kind: OmissionKind, name: str, reason: str) -> None:
        self._found[Omission(kind, name[:100], reason)] = None
        # The newest are kept, since earlier replies have named those of the history.
        if len(self._found) > MAX_OMISSIONS:
            del self._found[next(iter(self._found))]

    def add_field(self, field: str, value: object) -> None:
        if reason := self.table.why_dropped(field, value):
            self.add("field", field, reason)

    def add_fields(self, key: str, entry: Struct) -> None:
        """Of a message, part or tool, which stands under that key."""
        for name, value in zip(entry.__struct_encode_fields__, astuple(entry), strict=True):
            if value:
                self.add_field(f"{key}.{name}", value)

    def logged(self) -> tuple[Omission, ...]:
        # Not the fields, which an agent sends each time, nor a file's name, which is the user's.
        lost = (o for o in self._found if o.kind != "field")
        if words := {o.name if o.kind == "tool" else f"{o.kind} ({o.reason})" for o in lost}:
            log.warning("left out, or a note stands in: %r", sorted(words)[:10])
        return tuple(self._found)
