"""Find the frontier behind each assistant turn of a conversation.

The conversation is hashed message by message, as a chain, and a frontier applies only under the
very hash that it was made under. Ids choose among look-alikes there; they never select state.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from strata.images.ids import hashable
from strata.prompt.frontier import Frontier, digest, turn_digest
from strata.request import Message, Tool, ToolCall
from strata.store.records.store import RecordStore
from strata.system.pacing import pace

# same: its history and content stand. edited: its history stands. moved: its content stands.
Relation = Literal["same", "edited", "moved"]


class KnownTurn(Struct, frozen=True, gc=False):
    index: int
    frontier: Frontier
    relation: Relation


@dataclass(slots=True)
class History:
    key: bytes
    # The conversation, with each known turn as it was sampled or with its reasoning back.
    messages: list[Message] = field(default_factory=list)
    # Of each message on its own.
    digests: list[bytes] = field(default_factory=list)
    known: list[KnownTurn] = field(default_factory=list)

    def last_turn(self) -> KnownTurn | None:
        """The last assistant turn, if it is known."""
        last = self.known[-1] if self.known else None
        later = self.messages[last.index + 1 :] if last else ()
        return None if any(message.role == "assistant" for message in later) else last

    def base(self) -> KnownTurn | None:
        """The newest turn whose tokens hold the history before it."""
        return next((turn for turn in reversed(self.known) if turn.relation != "moved"), None)

    def last_user_turn(self) -> int | None:
        """The last user message that is no reminder within an open tool loop."""
        found = None
        for index in range(len(self.messages) - 1, -1, -1):
            message = self.messages[index]
            if message.role == "user" and found is None:
                found = index
            elif message.role == "assistant":
                if found is not None and not message.calls:
                    break
                found = None
        return found


class Resolver:
    """For one request. `records` is None where frontiers are off."""

    def __init__(
        self,
        records: RecordStore | None,
        scope: bytes,
        messages: Sequence[Message],
        tools: Mapping[str, Tool],
        projector: bytes = b"",
    ) -> None:
        self._projector = projector
        self._records, self._scope, self._messages, self._tools = records, scope, messages, tools
        self._lineage: set[str] | None = None

    def resolve(self, root_key: bytes) -> History:
        history = History(root_key)
        # The last turn's calls as the model saw them, and their places by the client's ids.
        calls: tuple[ToolCall, ...] = ()
        places: dict[str, int] = {}
        for index, message in enumerate(self._messages):
            if not index % 64:
                pace()
            if message.role == "assistant":
                shown, link, own = self._resolve_turn(history, index)
                places = {call.id: place for place, call in enumerate(message.calls)}
                calls = shown.calls
            else:
                shown = message
                link = own = _message_digest(message, places, self._projector)
                place = places.get(message.call_id)
                if place is not None and calls[place].id != message.call_id:
                    shown = replace(message, call_id=calls[place].id)
            history.messages.append(shown)
            history.digests.append(own)
            history.key = digest(history.key, link)
        return history

    def named_by(self, message: Message) -> list[Frontier]:
        if self._records is None:
            return []
        names = (*message.turn_ids, *(call.id for call in message.calls))
        records = (self._records.named(self._scope, name) for name in names)
        return [Frontier.of(record) for record in records if record and record.payload]

    def cut_off_turn(self, key: bytes, prefill: Message) -> Frontier | None:
        """The turn after this history that a client asks to have continued."""
        cut = (c for c in self._under(key) if not c.turn.whole) if prefill.text else ()
        alike = (c for c in cut if c.looks_like(prefill, self._tools))
        return next((c for c in alike if not c.is_contradicted_by(prefill)), None)

    def _resolve_turn(self, history: History, index: int) -> tuple[Message, bytes, bytes]:
        """The turn to show, its link in the chain, and its digest."""
        message = self._messages[index]
        known = self._find(history.key, index)
        if known is None or known.frontier.is_contradicted_by(message):
            # The model sees the client's reasoning, so a change to that changes the history.
            own, reasoning = turn_digest(message.text, message.calls), message.reasoning.strip()
            link = digest(own, reasoning.encode()) if reasoning else own
            return message, link, link if known else own
        history.known.append(known)
        frontier = known.frontier
        if known.relation == "same":
            # Retries make look-alikes, which only the record's identity tells apart.
            return frontier.as_message(message.source), frontier.id.encode(), frontier.turn.digest
        link = turn_digest(message.text, message.calls)
        if known.relation == "moved":
            shown = frontier.as_message(message.source)
            # Stored reasoning may quote what the client has since removed from the history.
            if not message.cites_reasoning and message.reasoning.strip() != shown.reasoning.strip():
                shown = replace(shown, reasoning=message.reasoning)
            return shown, link, frontier.turn.digest
        return replace(message, reasoning=frontier.turn.reasoning), link, link

    def _find(self, key: bytes, index: int) -> KnownTurn | None:
        message = self._messages[index]
        candidates = self._under(key)
        if len(candidates) == 1 and candidates[0].looks_like(message, self._tools):
            return KnownTurn(index, candidates[0], "same")
        alike = [c for c in candidates if c.looks_like(message, self._tools)]
        named = [c for c in candidates if c.is_named_by(message)]
        # A turn that is named but differs was edited, whatever other turn it now looks like.
        if alike and (not named or any(c in alike for c in named)):
            return KnownTurn(index, self._choose(alike, key, index), "same")
        if named:
            return KnownTurn(index, named[0], "edited")
        for frontier in self.named_by(message):
            if frontier.looks_like(message, self._tools):
                return KnownTurn(index, frontier, "moved")
        related = [c for c in candidates if _may_be_edit_of(message, c)]
        return KnownTurn(index, self._choose(related, key, index), "edited") if related else None

    def _under(self, key: bytes) -> list[Frontier]:
        return list(map(Frontier.of, self._records.under(key))) if self._records else []

    def _choose(self, candidates: list[Frontier], key: bytes, index: int) -> Frontier:
        """Candidates come newest first, so the newest wins a tie."""
        message = self._messages[index]
        echoed = message.reasoning.strip()
        tests: tuple[Callable[[Frontier], bool], ...] = (
            lambda c: c.is_named_by(message),
            lambda c: bool(echoed) and c.turn.reasoning.strip() == echoed,
            lambda c: c.id in self._named_lineage(),
            lambda c: self._leads_on(c, key, index),
        )
        for test in tests:
            if len(candidates) > 1:
                candidates = list(filter(test, candidates)) or candidates
        return candidates[0]

    def _named_lineage(self) -> set[str]:
        """Every record that the request names, and their ancestors."""
        if self._lineage is None:
            self._lineage = set()
            pending = [f for message in self._messages for f in self.named_by(message)]
            while pending:
                frontier = pending.pop()
                if frontier.id not in self._lineage:
                    self._lineage.add(frontier.id)
                    if frontier.parent:
                        pending += self.named_by(Message("assistant", turn_ids=(frontier.parent,)))
        return self._lineage

    def _leads_on(self, candidate: Frontier, key: bytes, index: int) -> bool:
        """Whether the request's next turn was generated after this one. It needs no ids."""
        places = {call.id: place for place, call in enumerate(self._messages[index].calls)}
        key = digest(key, candidate.id.encode())
        for message in self._messages[index + 1 :]:
            if message.role == "assistant":
                return any(c.looks_like(message, self._tools) for c in self._under(key))
            key = digest(key, _message_digest(message, places, self._projector))
        return False


def _message_digest(message: Message, call_places: Mapping[str, int], projector: bytes) -> bytes:
    """A result counts by its call's place, since clients rename ids."""
    label = f"{message.role} {call_places.get(message.call_id, '')}\0"
    return digest(label.encode(), hashable(message.text, projector))


def _may_be_edit_of(message: Message, frontier: Frontier) -> bool:
    """With no id to go by: the same reasoning, or a turn that was an answer or cut off."""
    if echoed := message.reasoning.strip():
        return frontier.turn.reasoning.strip().startswith(echoed)
    return not frontier.turn.whole or not (message.calls or frontier.turn.calls)
