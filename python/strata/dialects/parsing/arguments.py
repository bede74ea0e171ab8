"""The JSON of one call's arguments, as the readers of every syntax write it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from strata.dialects.parsing.scanner import MalformedError, Reading, Write
from strata.dialects.schema import Schema, declared_keys, kinds, required_keys, schema_at
from strata.events import RepairKind

Note = Callable[[RepairKind], object]
# Where an object's values stand in what was written, by key.
Members = dict[str, tuple[int, int]]

quote = json.JSONEncoder(ensure_ascii=False).encode


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return quote(text)[1:-1]


class Arguments:
    """What is written goes out at once, and cannot be taken back, unless it is captured."""

    def __init__(self, write: Write, note: Note, *, is_constrained: bool = False) -> None:
        # The tool's, once its name is known.
        self.parameters: Schema = {}
        # Then nothing more may be asked of the model than the call's own text.
        self.is_constrained = is_constrained
        self.members: Members = {}
        # The keys that lead to the value being read.
        self.path: list[str | None] = []
        # A value holds the syntax's own tags. They stay there if all else is well.
        self.holds_tags = False
        # The tags that close its strings, where those are written as they are.
        self.value_ends: set[str] = set()
        self._has_mended_tags = False
        self._write, self._note = write, note
        self._parts: list[str] = []
        self._captures = 0

    @cached_property
    def declared(self) -> set[str]:
        return declared_keys(self.parameters)

    @cached_property
    def required(self) -> set[str]:
        return required_keys(self.parameters)

    @property
    def schema(self) -> Schema:
        return schema_at(self.parameters, self.path)

    @property
    def kinds(self) -> frozenset[str]:
        return kinds(self.schema, self.parameters)

    def awaits(self, key: str) -> bool:
        """Whether this is one of the tool's own keys, and has not come yet."""
        return key in self.declared and key not in self.members and self.path[:1] != [key]

    def write(self, text: str) -> None:
        self._parts.append(text)
        if not self._captures:
            self._write(text)

    def note(self, kind: RepairKind) -> None:
        self._has_mended_tags |= kind in ("missing_tag", "extra_tag")
        self._note(kind)

    def captured(self, reading: Reading[object]) -> Reading[str]:
        """What a reader writes, which then goes nowhere else."""
        start = len(self._parts)
        self._captures += 1
        try:
            yield from reading
            return "".join(self._parts[start:])
        finally:
            self._captures -= 1
            del self._parts[start:]

    @contextmanager
    def inside(self, key: str | None) -> Iterator[None]:
        self.path.append(key)
        try:
            yield
        finally:
            self.path.pop()

    def member(
        self, members: Members, key: str, text_before: str, value: Reading[None]
    ) -> Reading[None]:
        """Write `text_before`, which spells the key, and the value. A repeat must say the same."""
        with self.inside(key):
            if key in members:
                first = "".join(self._parts[slice(*members[key])])
                if _meaning((yield from self.captured(value))) != _meaning(first):
                    raise MalformedError("conflicting_values")
                self.note("repeated_key")
                return
            self.write(text_before)
            start = len(self._parts)
            yield from value
            members[key] = start, len(self._parts)

    def check_tags(self) -> None:
        """Tags in a value, mended tags and a missing argument: any two leave room for doubt."""
        doubts = self.holds_tags + self._has_mended_tags
        if doubts and doubts + bool(self.required - self.members.keys()) > 1:
            raise MalformedError("ambiguous")


def _meaning(text: str) -> object:
    # Python refuses to read an integer of thousands of digits.
    return json.loads(text, parse_int=str, parse_float=str)
