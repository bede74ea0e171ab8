"""Reads a run of tool calls."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from strata.dialects.dialect import JSON, Calls, Tagged
from strata.dialects.parsing.inline import InlineReader, to_json
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner
from strata.dialects.parsing.tagged import TaggedReader
from strata.dialects.schema import Schema

_NAME_KEY = '"name"'
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')


class CallSink(Protocol):
    def start_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self, label: str) -> None:
        """`label` is the id or number that the model gave the call, if any."""


@dataclass
class LastCall:
    """A sink for calls that are only being checked."""

    name: str = ""
    arguments: list[str] = field(default_factory=list)
    label: str = ""

    def start_call(self, name: str) -> None:
        self.name, self.arguments = name, []

    def add_arguments(self, text: str) -> None:
        self.arguments.append(text)

    def end_call(self, label: str) -> None:
        self.label = label


class CallReader:
    """A call starts only with its first argument text: until then, it may yet be prose."""

    def __init__(
        self, scan: Scanner, syntax: Calls, tools: Mapping[str, Schema], sink: CallSink
    ) -> None:
        self._scan = scan
        self._syntax = syntax
        self._tools = tools
        self._sink = sink
        self._name = ""
        # Part of the current call has gone to the sink.
        self.started = False

    def run(self) -> Reading[None]:
        """Read from an opener through its closer."""
        scan, syntax = self._scan, self._syntax
        scan.take(len(syntax.opener))
        while True:
            yield from self._call()
            if (yield from scan.skip(syntax.closer)) or syntax.separator is None:
                return
            if (yield from scan.at_end()):
                return
            yield from scan.skip(syntax.separator)

    def _call(self) -> Reading[None]:
        self._name, self.started = "", False
        label = yield from (self._object() if self._syntax.is_object else self._headed())
        self.started = False
        self._sink.end_call(label)

    def _write(self, text: str) -> None:
        if not self.started:
            self.started = True
            self._sink.start_call(self._name)
        self._sink.add_arguments(text)

    def _headed(self) -> Reading[str]:
        scan, syntax = self._scan, self._syntax
        head = yield from scan.skip(syntax.head, *syntax.other_heads)
        if head is None:
            raise MalformedError
        self._name = head.slots["name"]
        if isinstance(syntax.arguments, Tagged):
            reader = TaggedReader(scan, syntax, syntax.arguments, self._write)
            yield from reader.arguments(self._tools.get(self._name, {}))
        else:
            yield from InlineReader(scan, syntax.arguments, self._write).arguments()
        yield from scan.skip(syntax.tail)
        return head.slots.get("id") or head.slots.get("index", "")

    def _object(self) -> Reading[str]:
        scan = self._scan
        if not (yield from scan.skip("{")):
            raise MalformedError
        members: dict[str, str] = {}
        while True:
            key = yield from self._whole_value()
            if not (yield from scan.skip(":")):
                raise MalformedError
            if (
                key in _ARGUMENT_KEYS
                and self._name
                and not self.started
                and (yield from scan.sees("{"))
            ):
                yield from InlineReader(scan, JSON, self._write).arguments()
            else:
                members[key] = yield from self._whole_value()
                if key == _NAME_KEY and not self.started:
                    self._name = self._checked_name(members[key])
            if not (yield from scan.skip(",")):
                break
        closed = yield from scan.skip("}")
        if not self.started:
            if not self._name or not (closed or (yield from scan.at_end())):
                raise MalformedError
            self._write(self._late_arguments(members))
        return _string(members.get('"id"', ""))

    def _whole_value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._scan.space()
        yield from InlineReader(self._scan, JSON, parts.append).value()
        return "".join(parts)

    def _checked_name(self, value: str) -> str:
        name = _string(value)
        # With no opener, only a tool's name tells a call from an answer in JSON.
        if not name or not (self._syntax.opener or name in self._tools):
            raise MalformedError
        return name

    def _late_arguments(self, members: dict[str, str]) -> str:
        """Arguments that came before the name, as a string of JSON, or not at all."""
        given = [members[key] for key in _ARGUMENT_KEYS if key in members]
        if not given and members.keys() == {_NAME_KEY} and self._syntax.opener:
            return "{}"
        arguments = to_json(_string(given[0]) or given[0]) if given else None
        if arguments is None or not arguments.startswith("{"):
            raise MalformedError
        return arguments


def _string(value: str) -> str:
    """What a JSON string says; empty for any other value."""
    return str(json.loads(value)) if value.startswith('"') else ""
