"""What a protocol supplies to answer a request."""

import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from strata.api.failures import Failure
from strata.api.fields import CommonFields
from strata.events import CallEnd, CallStart, Delta, Event, Finished, TextDelta, TokenLogprobs
from strata.request import Request

Json = dict[str, Any]


class Opening(msgspec.Struct):
    """What is known of a reply before its first event."""

    turn_id: str
    model_name: str
    may_think: bool
    created: int = msgspec.field(default_factory=lambda: int(time.time()))
    # Those that the router has sent, while the model was loading.
    heartbeats: int = 0


class Writer(ABC):
    """Turns one reply's events into stream frames, and adds them up to the unstreamed reply."""

    def __init__(self, fields: CommonFields, request: Request) -> None:
        self.request, self._asked_model = request, fields.model
        self.streaming = bool(fields.stream)
        self.hides_reasoning = fields.hides_reasoning
        self.return_token_ids = bool(fields.return_token_ids)
        # The whole reply, once `Finished` has been written.
        self.result: Json | None = None
        self.call_is_open = False
        self.texts: list[str] = []
        self._frames: list[bytes] = []

    def open(self, opening: Opening) -> None:
        """Comes before all else."""
        self.opening, self.turn_id = opening, opening.turn_id
        # Echoed as asked for: Claude Code drops all thinking that another model seems to have made.
        self.model = self._asked_model or opening.model_name
        self.begin()
        for _ in range(opening.heartbeats):
            self.heartbeat()

    def begin(self) -> None:
        """Send what opens the stream, before the model has produced anything."""
        self.heartbeat()

    @abstractmethod
    def heartbeat(self) -> None:
        """Send an event without content. A real one, since agents ignore comments and pings."""

    @abstractmethod
    def delta(self, delta: Delta) -> None: ...

    @abstractmethod
    def finish(self, finished: Finished) -> Json:
        """Send what ends the stream, and return the unstreamed reply."""

    def fail(self, failure: Failure) -> None:
        """End a stream whose status line has already gone out."""
        self.send(failure.for_openai())

    def resume(self, first_frames: bytes, last_frames: bytes) -> None:
        """Take over a stream that another writer has sent, up to those frames."""
        self._frames.clear()

    def logprobs(self, token: TokenLogprobs) -> None:
        """Only protocols that ask for log-probabilities get them."""
        raise NotImplementedError

    async def settle(self) -> None:  # noqa: B027
        """Do what must be done before the client learns that the reply is over."""

    def write(self, event: Event) -> None:
        if isinstance(event, Finished):
            self.result = self.finish(event)
        elif isinstance(event, TokenLogprobs):
            self.logprobs(event)
        else:
            if isinstance(event, CallStart | CallEnd):
                self.call_is_open = isinstance(event, CallStart)
            elif isinstance(event, TextDelta):
                self.texts.append(event.text)
            self.delta(event)

    def was_cut(self, finished: Finished) -> bool:
        """Whether to report a length stop. Half a call is one, whatever ended it."""
        return self.call_is_open or finished.reason in ("length", "cancelled")

    def token_ids(self, finished: Finished) -> Json:
        if not self.return_token_ids:
            return {}
        return {"prompt_token_ids": finished.prompt_ids.tolist(), "token_ids": finished.reply_ids}

    def send(self, payload: Json | msgspec.Raw, event: str | None = None) -> None:
        if self.streaming:
            name = f"event: {event}\n".encode() if event else b""
            self._frames.append(b"%bdata: %b\n\n" % (name, msgspec.json.encode(payload)))

    def take_frames(self) -> bytes:
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames
