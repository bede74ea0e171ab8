"""Turns what the parser finds into events, and keeps exactly what the client was given."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from strata.decoding.stops import LineStops, StopStrings
from strata.events import (
    BrokenCall,
    CallDelta,
    CallEnd,
    CallStart,
    Event,
    ReasoningDelta,
    Repair,
    StopReason,
    TextDelta,
    Unenforced,
)
from strata.request import Request, ToolCall

_CALL_ID_BYTES = 8
_MAX_SLIPS = 64
_MAX_UNENFORCED = 256


@dataclass(frozen=True, kw_only=True)
class Sampled:
    """A finished reply."""

    reason: StopReason
    stop_string: str | None
    # Every token of the reply, with those that Strata appended and the end token.
    ids: tuple[int, ...]
    # `len(ids)` without the tokens that end the turn.
    body_tokens: int
    # `ids[:reasoning_tokens]` is the thinking: through its closing marker if it was closed, and
    # otherwise up to the cut or to a call begun inside it.
    reasoning_tokens: int
    reasoning_closed: bool
    reasoning: str
    # The visible runs between calls, and the complete calls, exactly as emitted.
    texts: tuple[str, ...]
    calls: tuple[ToolCall, ...]
    # The id or number that the model itself wrote for each call; empty where it wrote none.
    call_labels: tuple[str, ...] = ()
    # Ended by the model with nothing half-written or withheld: `ids` stand for `texts` and `calls`.
    whole: bool
    repairs: tuple[Repair, ...] = ()
    broken_calls: tuple[BrokenCall, ...] = ()
    unenforced: tuple[Unenforced, ...] = ()


class Output:
    def __init__(
        self, request: Request, emit: Callable[[Event], None], unenforced: list[Unenforced]
    ) -> None:
        self._emit = emit
        self.unenforced = unenforced[:_MAX_UNENFORCED]
        self._id_prefix = request.call_id_prefix
        self._one_call = not request.tool_choice.parallel
        self._stops = StopStrings(request.stop) if any(request.stop) else None
        self._lines = request.line_limits and LineStops(request.line_limits)
        self._reasoning: list[str] = []
        self._runs: list[list[str]] = [[]]
        self._started: CallStart | None = None
        self._arguments: list[str] = []
        self._unsent: list[str] = []
        self._unsent_kind: type[ReasoningDelta | TextDelta | CallDelta] = TextDelta
        self.repairs: list[Repair] = []
        self.broken_calls: list[BrokenCall] = []
        self._is_closed = False
        self.calls: list[ToolCall] = []
        self.call_labels: list[str] = []
        # Once a call is written: what the model must still write to end its run.
        self.unclosed: str | None = None
        self.stop_string: str | None = None
        # The model wrote something after the reply was over.
        self.withheld = False

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple("".join(run) for run in self._runs if run)

    def add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)
        self._queue(ReasoningDelta, text)

    @property
    def has_stopped(self) -> bool:
        return self.stop_string is not None or bool(self._lines and self._lines.has_stopped)

    def add_text(self, text: str) -> None:
        if self._lines:
            text = "" if self._lines.has_stopped else self._lines.pass_on(text)
        if self._stops is None and not self._is_closed:
            self._show(text)
        elif self._is_open() and self._stops:
            self._show(self._stops.pass_on(text))
            self.stop_string = self._stops.found
            self._is_closed = self.stop_string is not None

    def start_call(self, name: str) -> None:
        self._is_closed |= self._one_call and bool(self.calls)
        if self._is_open():
            self.end_text()
            self._runs.append([])
            index = self._started.index + 1 if self._started else 0
            self._started = CallStart(
                index, self._id_prefix + secrets.token_hex(_CALL_ID_BYTES), name
            )
            self._arguments = []
            self._emit(self._started)

    def add_arguments(self, text: str) -> None:
        if text and self._is_open():
            self._arguments.append(text)
            self._queue(CallDelta, text)

    def finish_arguments(self, unclosed: str) -> None:
        self.unclosed = unclosed

    def end_call(self, label: str) -> None:
        if self._started and self._is_open():
            self.flush()
            call = self._started
            self.calls.append(ToolCall(call.id, call.name, "".join(self._arguments)))
            self.call_labels.append(label)
            self._emit(CallEnd(call.index))

    def add_slip(self, slip: Repair | BrokenCall) -> None:
        if isinstance(slip, BrokenCall):
            self.broken_calls = [*self.broken_calls, slip][:_MAX_SLIPS]
        elif self.repairs[-1:] != [slip]:
            self.repairs = [*self.repairs, slip][:_MAX_SLIPS]

    def add_unenforced(self, reason: str) -> None:
        """From the call that is being written on, the reply is not held to its grammar."""
        assert self._started
        self.unenforced.append(Unenforced(self._started.name, "", reason))

    @property
    def is_in_a_call(self) -> bool:
        return self._started is not None and self._started.index == len(self.calls)

    @property
    def is_blank(self) -> bool:
        """Whether the client has been given nothing but reasoning and white space."""
        return self._started is None and not "".join(self._runs[0]).strip()

    def flush(self) -> None:
        """The parser writes in small parts; a token's worth makes one event."""
        if not self._unsent:
            return
        text, self._unsent = "".join(self._unsent), []
        if self._unsent_kind is ReasoningDelta:
            self._emit(ReasoningDelta(text))
        elif self._unsent_kind is TextDelta:
            self._emit(TextDelta(text))
        elif self._started:
            self._emit(CallDelta(self._started.index, text))

    def end_text(self) -> None:
        if self._stops:
            self._show(self._stops.flush())
        self.flush()

    def _show(self, text: str) -> None:
        if text:
            self._runs[-1].append(text)
            self._queue(TextDelta, text)

    def _queue(self, kind: type[ReasoningDelta | TextDelta | CallDelta], text: str) -> None:
        if kind is not self._unsent_kind:
            self.flush()
            self._unsent_kind = kind
        self._unsent.append(text)

    def _is_open(self) -> bool:
        self.withheld |= self._is_closed
        return not self._is_closed
