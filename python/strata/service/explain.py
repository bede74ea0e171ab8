"""Why a request prefilled more than its new messages.

[ cached | held, no checkpoint | evicted | changed | floor ]
                                         ^ known: the model has seen everything before this
"""

import json
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date

from cachetools import LRUCache
from msgspec.structs import replace

from strata.engine.job import Reuse
from strata.events import Cause, Miss, Report
from strata.monitor.lines import clipped
from strata.prompt import Frontier, Prompt, PromptInputs
from strata.prompt.frontier import digest
from strata.request import Message
from strata.settings import MIB
from strata.tokens import Tokens, common_prefix

# Role markers and seams account for this many tokens, and need no explanation.
_SLACK_TOKENS = 8
# A prompt that shares less with every known one, and is no variant of one, is simply new.
_RELATED_TOKENS = 64
_CONVERSATIONS = 1024
_OUTLINES_BYTES = 64 * MIB
# A digest or a short name, with its place in a list or a table.
_ENTRY_BYTES = 200
_ROLES = {
    "system": "system text",
    "user": "user message",
    "assistant": "assistant turn",
    "tool": "tool result",
}


@dataclass(frozen=True, slots=True)
class _Outline:
    """A conversation up to a generated turn, as digests."""

    turn_id: str
    scope: bytes
    options: dict[str, bytes]
    style_key: bytes
    tools: dict[str, bytes]
    tools_key: str
    today: date
    messages: list[bytes]

    def size_bytes(self) -> int:
        names = sum(map(len, (*self.options, *self.tools)))
        entries = len(self.options) + len(self.tools) + len(self.messages)
        # So that there are never too many to look through.
        return max(names + _ENTRY_BYTES * entries, _OUTLINES_BYTES // _CONVERSATIONS)


@dataclass(frozen=True, slots=True)
class Expectation:
    """What is known of a prompt before the engine says what it holds."""

    match: str
    prompt_tokens: int
    # None where everything that the model has not seen is new.
    floor_tokens: int | None = None
    known_tokens: int = 0
    change: Miss | None = None

    def report(self, reuse: Reuse, reuse_off: bool, read_ahead_tokens: int) -> Report:
        cached = reuse.cached_tokens
        known = max(self.known_tokens, reuse.held_tokens, cached)
        floor = self.floor_tokens
        old = known if floor is None else max(self.prompt_tokens - floor, cached)
        known = min(known, old)
        held = min(max(reuse.held_tokens, cached), known)
        misses = []
        if self.change is not None:
            misses = [replace(self.change, tokens=old - known)]
        else:
            old = known
        if reuse_off:
            misses.append(Miss("reuse_off", known - cached, "reuse of state is turned off"))
        else:
            misses += [
                Miss("evicted", known - held, f"the state from token {held} on was not kept"),
                Miss(
                    "no_checkpoint",
                    held - cached,
                    f"no checkpoint at token {held}; the nearest before it was at {cached}",
                ),
            ]
        if old - cached <= _SLACK_TOKENS:
            old, misses = cached, []
        return Report(
            match=self.match,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=cached,
            new_tokens=self.prompt_tokens - old,
            reread_tokens=old - cached,
            read_ahead_tokens=read_ahead_tokens,
            misses=tuple(miss for miss in misses if miss.tokens),
        )


class Explainer:
    """Compares a prompt with the conversations served lately. It never affects a prompt."""

    def __init__(self, inputs: PromptInputs, with_text: bool) -> None:
        self._inputs, self._with_text = inputs, with_text
        self._outlines: LRUCache[str, _Outline] = LRUCache(_OUTLINES_BYTES, _Outline.size_bytes)
        self._lock = threading.Lock()

    def note(self, prompt: Prompt, turn: Frontier) -> None:
        style = prompt.frame.style
        digests = [*prompt.history.digests, turn.turn.digest]
        outline = _Outline(
            turn.id,
            prompt.scope,
            _digests(style.options),
            style.key,
            prompt.tool_digests,
            prompt.tools_key,
            prompt.frame.today,
            digests,
        )
        with self._lock:
            # The longer outline says all that its parent's did, unless the parent was edited.
            parent = self._outlines.get(turn.parent or "")
            if parent is not None and digests[: len(parent.messages)] == parent.messages:
                del self._outlines[parent.turn_id]
            if outline.size_bytes() <= _OUTLINES_BYTES:
                self._outlines[turn.id] = outline

    def forget(self, turn_id: str) -> None:
        with self._lock:
            self._outlines.pop(turn_id, None)

    def expect(self, prompt: Prompt) -> Expectation:
        history, ids = prompt.history, prompt.ids
        total = len(ids.tokens)
        last = history.last_turn()
        if last and last.relation == "same" and last.frontier.turn.whole and ids.continued_tokens:
            return Expectation(prompt.match, total, known_tokens=ids.continued_tokens)

        nearest = self._nearest(prompt)
        turns = history.base(), *history.known[-1:]
        relatives = (nearest.turn_id if nearest else None, *(k.frontier.id for k in turns if k))
        known = max([ids.continued_tokens, *(self._shared(ids.tokens, r) for r in relatives if r)])
        floor = self._floor(prompt, nearest, known)
        if floor is None:
            return Expectation(prompt.match, total, known_tokens=known)
        cause, where, detail = _cause(prompt, nearest)
        if nearest and nearest.today != prompt.frame.today and self._inputs.format.prints_date:
            cause, where, detail = "changed", "date", "the date that the template prints changed"
        if cause == "changed" and self._is_at_an_image(ids.tokens, known, filter(None, relatives)):
            detail += ": an image was added, removed or replaced"
        around = ids.tokens[max(known - 8, 0) : known + 24].tolist()
        text = b"".join(map(self._inputs.vocabulary.piece, around)).decode(errors="replace")
        change = Miss(cause, 0, detail, where, text if self._with_text else None)
        return Expectation(prompt.match, total, floor, known, change)

    def _nearest(self, prompt: Prompt) -> _Outline | None:
        with self._lock:
            outlines = [o for o in self._outlines.values() if o.scope == prompt.scope]
        digests = set(prompt.history.digests)
        named = {turn.frontier.id for turn in prompt.history.known}

        def closeness(outline: _Outline) -> tuple[bool, int, int]:
            tools = len(outline.tools.items() & prompt.tool_digests.items())
            return outline.turn_id in named, len(digests.intersection(outline.messages)), tools

        return max(reversed(outlines), key=closeness, default=None)

    def _shared(self, tokens: Tokens, turn_id: str) -> int:
        recorded = self._inputs.records.tokens(turn_id)
        return 0 if recorded is None else common_prefix(tokens, recorded)

    def _is_at_an_image(self, tokens: Tokens, known: int, turn_ids: Iterable[str]) -> bool:
        recorded = (ids for ids in map(self._inputs.records.tokens, turn_ids) if ids is not None)
        versions = [old for old in recorded if common_prefix(tokens, old) == known]
        return any((ids[known : known + _SLACK_TOKENS] < 0).any() for ids in (tokens, *versions))

    def _floor(self, prompt: Prompt, nearest: _Outline | None, known: int) -> int | None:
        """The tokens after the last turn that was served before, or of the last user message."""
        history, ids = prompt.history, prompt.ids
        seen = set(nearest.messages) if nearest else set()
        turns = [turn.index for turn in history.known] + [
            index
            for index, message in enumerate(history.messages)
            if message.role == "assistant" and history.digests[index] in seen
        ]
        if turns:
            tail = self._inputs.format.tail(history.messages, max(turns), prompt.frame)
            if tail is not None:
                encode = self._inputs.format.tokenizer.encode
                return len(encode(tail, mid_text=True, images=prompt.image_source).tokens)
        related = nearest and (
            known >= _RELATED_TOKENS
            or _is_variant(prompt, nearest)
            or self._top_ends_alike(prompt, nearest)
        )
        if related and ids.last_user_start is not None:
            return len(ids.tokens) - ids.last_user_start
        return None

    def _top_ends_alike(self, prompt: Prompt, other: _Outline) -> bool:
        """A switch or a date near the start leaves the rest of the system text as it was."""
        top = prompt.ids.tokens[: prompt.ids.system_end or 0]
        recorded = self._inputs.records.tokens(other.turn_id)
        if len(top) < _RELATED_TOKENS or recorded is None:
            return False
        return top[-_RELATED_TOKENS:].tobytes() in recorded.tobytes()


def _digests(options: Mapping[str, object]) -> dict[str, bytes]:
    return {name: digest(json.dumps(v, sort_keys=True).encode()) for name, v in options.items()}


def _is_variant(prompt: Prompt, other: _Outline) -> bool:
    """A title request has the user's message too, but neither the tools nor the system text."""
    digests = prompt.history.digests
    same_top = other.tools == prompt.tool_digests or other.messages[:1] == digests[:1]
    return same_top and not set(other.messages).isdisjoint(digests)


def _cause(prompt: Prompt, nearest: _Outline | None) -> tuple[Cause, str | None, str]:
    history = prompt.history
    base = history.base()
    # Everything through an unedited base turn is as it was, whatever the outline says.
    settled = base.index + (base.relation == "same") if base else 0
    if base is not None and base.relation == "edited":
        return _changed(history.messages[base.index])
    if nearest is not None and base is None:
        style = prompt.frame.style
        if nearest.style_key != style.key:
            return "changed", *_difference("option", nearest.options, _digests(style.options))
        if nearest.tools != prompt.tool_digests:
            return "changed", *_difference("tool", nearest.tools, prompt.tool_digests)
        if nearest.tools_key != prompt.tools_key:
            return "changed", "tools", "the order of a tool's properties changed"
    last_turn = max(
        (i for i, m in enumerate(history.messages) if m.role == "assistant"), default=-1
    )
    if base is not None and base.index == last_turn:
        if prompt.frame.style.rewrites_history and not prompt.ids.continued_tokens:
            return "old_reasoning", None, "the template dropped old reasoning at a new user turn"
        where = history.messages[base.index].source
        return "changed", where, f"{where}, assistant turn, is written as the client has it"
    if nearest is not None:
        for index, pair in enumerate(zip(history.digests, nearest.messages, strict=False)):
            if index >= settled and pair[0] != pair[1]:
                return _changed(history.messages[index])
    where = history.messages[min(settled, len(history.messages) - 1)].source
    return "changed", where, f"the history differs at or after {where}"


def _changed(message: Message) -> tuple[Cause, str, str]:
    return "changed", message.source, f"{message.source}, {_ROLES[message.role]}, changed"


def _difference(kind: str, old: Mapping[str, object], new: Mapping[str, object]) -> tuple[str, str]:
    name = next((key for key in (*old, *new) if old.get(key) != new.get(key)), "")
    what = "removed" if name not in new else "added" if name not in old else "changed"
    where = f"{kind}s[{clipped(name)}]"
    return where, f"{where}, {kind}, {what}"
