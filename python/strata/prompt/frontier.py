"""The record of one generated turn, and whether a client's copy is still that turn."""

from collections.abc import Mapping
from datetime import date
from hashlib import blake2b
from typing import Self

import msgspec
from msgspec import Struct

from strata._core import Record
from strata.prompt.arguments import canonical, same_arguments
from strata.request import Message, Tool, ToolCall
from strata.template.arguments import parse_arguments
from strata.template.format import ThinkingState


class Payload(Struct, frozen=True, gc=False):
    """A record's payload. It is stored (docs/storage.md): add fields only with a default.

    prompt                            reply
    [............ generation prompt ][ thinking </think> text, calls ] end token, left out
                                     ^ reply_start      ^ thinking_end
    """

    reply_start: int
    thinking_end: int
    thinking: ThinkingState
    # False for a turn that was cut off, whose tokens hold more or less than the client got.
    whole: bool
    reasoning: str
    texts: tuple[str, ...]
    calls: tuple[ToolCall, ...]
    # The ids that the model itself wrote for its calls, in the families that write any.
    call_labels: tuple[str, ...]
    opening: str
    tools_key: str
    today: date
    digest: bytes
    # Of the last note on the answer's form that its tokens hold, if they hold any.
    note_digest: bytes = b""
    # Of the vocabulary and the template that its tokens belong to.
    format_key: bytes = b""


_decode_payload = msgspec.msgpack.Decoder(Payload).decode


class Frontier(Struct, frozen=True, gc=False):
    id: str
    parent: str | None
    turn: Payload

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls(record.id, record.parent, _decode_payload(record.payload))

    def as_message(self, source: str = "") -> Message:
        """The turn as the model knows it, which is by its own ids if it gave each call one."""
        turn, calls = self.turn, self.turn.calls
        if any(turn.call_labels) and len(set(turn.call_labels) - {""}) == len(calls):
            pairs = zip(turn.call_labels, calls, strict=True)
            calls = tuple(ToolCall(label, call.name, call.arguments) for label, call in pairs)
        return Message("assistant", "".join(turn.texts), turn.reasoning, calls, source=source)

    def is_named_by(self, message: Message) -> bool:
        return self.id in message.turn_ids or self.shares_a_call_id(message)

    def shares_a_call_id(self, message: Message) -> bool:
        return not {c.id for c in self.turn.calls}.isdisjoint(c.id for c in message.calls)

    def is_contradicted_by(self, message: Message) -> bool:
        """Whether the client rewrote the reasoning. Clients send it back as it was, or drop it."""
        sent, sampled = message.reasoning, self.turn.reasoning
        is_cited_summary = message.is_summarised and message.cites_reasoning
        # Where the model wrote none, there is nothing to rewrite, and a client may fill the field.
        if not (sent and sampled) or sent == sampled or is_cited_summary:
            return False
        sent, sampled = "".join(sent.split()), "".join(sampled.split())
        # A client that disconnected has only the start of it.
        return sent not in ("", sampled) and (self.turn.whole or not sampled.startswith(sent))

    def looks_like(self, message: Message, tools: Mapping[str, Tool]) -> bool:
        """Whether the visible content is the same, apart from what clients do to any turn."""
        if len(self.turn.calls) != len(message.calls):
            return False
        for sampled, replayed in zip(self.turn.calls, message.calls, strict=True):
            schema = tools[sampled.name].parameters if sampled.name in tools else {}
            if sampled.name != replayed.name or not same_arguments(
                sampled.arguments, replayed.arguments, schema
            ):
                return False
        # Text from between the calls comes back in one piece, with any white space at the seams.
        rest = message.text
        for text in map(str.strip, self.turn.texts):
            rest = rest.lstrip()
            if not rest.startswith(text):
                return False
            rest = rest[len(text) :]
        return not rest.strip()


def read_ahead_id(turn_id: str) -> str:
    """Of the record, with no payload, that has the tokens which were read ahead after a turn."""
    return f"{turn_id}/ahead"


def digest(*parts: bytes) -> bytes:
    """Every part but the last must have a fixed length, or end itself."""
    return blake2b(b"".join(parts), digest_size=16).digest()


def turn_digest(text: str, calls: tuple[ToolCall, ...]) -> bytes:
    """Of an assistant turn's visible content."""
    values = [(call.name, canonical(parse_arguments(call.arguments))) for call in calls]
    return digest(b"assistant", msgspec.json.encode((text.strip(), values), order="sorted"))
