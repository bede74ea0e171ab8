"""Turns what the parser finds into events, and keeps exactly what the client was given."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

from strata.decoding.stops import StopStrings
from strata.events import (
    CallDelta,
    CallEnd,
    CallStart,
    Event,
    ReasoningDelta,
    StopReason,
    TextDelta,
)
from strata.request import Request, ToolCall

_CALL_ID_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class Sampled:
    """A finished reply."""

    reason: StopReason
    stop_string: str | None
    # Every token of the reply, with those that Strata appended and the end token.
    ids: tuple[int, ...]
    # `len(ids)` without the end token.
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


class Output:
    def __init__(self, request: Request, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._id_prefix = request.call_id_prefix
        self._one_call = not request.tool_choice.parallel
        self._stops = StopStrings(request.stop)
        self._reasoning: list[str] = []
        self._runs: list[list[str]] = [[]]
        self._started: CallStart | None = None
        self._arguments: list[str] = []
        self._unsent: list[str] = []
        self._is_closed = False
        self.calls: list[ToolCall] = []
        self.call_labels: list[str] = []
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
        self._emit(ReasoningDelta(text))

    def add_text(self, text: str) -> None:
        self._close_if_call_broke()
        if self._is_open():
            self._show(self._stops.pass_on(text))
            self.stop_string = self._stops.found
            self._is_closed = self.stop_string is not None

    def start_call(self, name: str) -> None:
        self._close_if_call_broke()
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
            self._unsent.append(text)

    def end_call(self, label: str) -> None:
        if self._started and self._is_open():
            self.send_arguments()
            call = self._started
            self.calls.append(ToolCall(call.id, call.name, "".join(self._arguments)))
            self.call_labels.append(label)
            self._emit(CallEnd(call.index))
            self._is_closed = self._one_call

    def send_arguments(self) -> None:
        """The parser writes arguments in small parts; a token's worth makes one event."""
        if self._unsent and self._started:
            text, self._unsent = "".join(self._unsent), []
            self._arguments.append(text)
            self._emit(CallDelta(self._started.index, text))

    def end_text(self) -> None:
        self.send_arguments()
        self._show(self._stops.flush())

    def _show(self, text: str) -> None:
        if text:
            self.send_arguments()
            self._runs[-1].append(text)
            self._emit(TextDelta(text))

    def _close_if_call_broke(self) -> None:
        """Nothing may follow half a call: on every protocol, that would pass it off as whole."""
        self._is_closed |= self._started is not None and self._started.index == len(self.calls)

    def _is_open(self) -> bool:
        self.withheld |= self._is_closed
        return not self._is_closed
