"""One piece of work for the engine, which knows tokens and nothing of conversations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from strata.engine.drafts.acceptance import HeadAcceptance
from strata.engine.drafts.sources import Source
from strata.engine.vision.cache import RequestImages
from strata.engine.vision.encoding import ImageEncoding
from strata.errors import EngineError, StrataError
from strata.images.ids import Slices
from strata.tokens import Logits, Step, Tokens


@dataclass(frozen=True, slots=True)
class Reuse:
    """What a job did not have to prefill."""

    cached_tokens: int
    # The prefix whose state was held. Beyond `cached_tokens` it lacked a checkpoint.
    held_tokens: int


class Driver(Protocol):
    """The owner of a job. Every method is called on the engine's thread."""

    # Once it has ended: whether the client will be back with the results.
    made_calls: bool

    def started(self, reuse: Reuse) -> None:
        """The job has left the queue. Called once, even if it is preempted and resumed later."""

    def resumed(self, lost_tokens: int) -> None:
        """After being preempted, it has to evaluate so many tokens again."""

    def progressed(self, position: int) -> None:
        """The prompt has been prefilled up to `position`."""

    def encoding(self, is_waiting: bool) -> None:
        """It has come to an image that must be encoded first, or that has now been."""

    def advance(self, logits: Logits) -> Step:
        """Choose what follows the tokens so far. `logits` is valid only during the call."""

    def forced(self) -> Sequence[int]:
        """Tokens that are bound to come next, such as those that a grammar leaves no choice of."""

    def drafted(self, tokens: int, accepted: int) -> None:
        """A pass had a draft, whose first `accepted` tokens were then sampled."""

    def ended(self, error: StrataError | None) -> None:
        """Called exactly once: at the reply's end, after a cancellation, or on a failure."""


@dataclass(eq=False)
class Job:
    scope: bytes
    prompt: Tokens
    driver: Driver
    # Checkpoint positions that the conversation's shape suggests.
    system_end: int | None = None
    last_user_start: int | None = None
    image_starts: Sequence[int] = ()
    # It goes on from an earlier reply.
    is_round: bool = False
    # Gives the rows for the stand-in ids in the prompt.
    images: RequestImages | None = None
    save_state: bool = True
    # No draft goes beyond it.
    max_reply_tokens: int | None = None
    # Its drafts follow a fixed rule, so that its batches, and their rounding, repeat.
    is_seeded: bool = False
    # New text of the prompt as the reply would quote it, where that is in other tokens.
    escaped: Tokens = field(default_factory=lambda: np.empty(0, np.int32))
    # Only prefill the prompt, while nothing else wants the model; `advance` is never called.
    read_ahead: bool = False
    # Set from any thread, through `Engine.cancel`.
    cancelled: bool = False

    def enter(self, context_tokens: int) -> None:
        """Start the engine's own notes on it, which outlast a preemption."""
        # Only ever appended to, so sequences can keep views of it.
        self._buffer = np.empty(context_tokens, np.int32)
        # The prompt, and the reply so far.
        self.tokens: Tokens = self._buffer[:0]
        # Where its prefill first began; None until its driver has heard that it started.
        self.began_at: int | None = None
        self.progress = 0
        self.is_replying = False
        # Its place in the order of arrival, and whether a later job was let past it.
        self.arrival = 0
        self.was_overtaken = False
        # How far it had come when it was last preempted.
        self.preempted_at = 0
        # The position whose restore last failed, and how much is tried after a second failure.
        self.failed_restore: int | None = None
        self.restorable_tokens: int | None = None
        self.has_ended = False
        self.source: Source | None = None
        self.head_acceptance = HeadAcceptance()
        self.append(self.prompt)
        self.slices, self.encoding = Slices(self.prompt), ImageEncoding(self)

    @property
    def room_tokens(self) -> int:
        """How many more could be evaluated. A reply's last token never is."""
        end, most = len(self._buffer), self.max_reply_tokens
        if most is not None:
            end = min(end, len(self.prompt) + most - 1)
        return end - len(self.tokens)

    def append(self, tokens: Sequence[int] | Tokens) -> None:
        start, end = len(self.tokens), len(self.tokens) + len(tokens)
        if end > len(self._buffer):
            raise EngineError(f"the reply outgrew the context of {len(self._buffer)} tokens")
        self._buffer[start:end] = tokens
        self.tokens = self._buffer[:end]
