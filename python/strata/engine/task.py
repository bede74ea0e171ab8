"""A job, with the engine's notes on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strata.engine.drafts.acceptance import HeadAcceptance
from strata.engine.drafts.sources import Source
from strata.engine.job import Job
from strata.engine.state.checkpoints import Stops
from strata.engine.state.sequences import LiveSequence
from strata.engine.vision.encoding import ImageEncoding
from strata.errors import EngineError
from strata.images.ids import Slices
from strata.store import CheckpointKind, Pin
from strata.tokens import Tokens


class Task:
    """What outlasts parking: the tokens so far, and what the driver has been told."""

    def __init__(self, job: Job, context_tokens: int) -> None:
        self.job = job
        # Only ever appended to, so sequences can keep views of it.
        self._buffer = np.empty(context_tokens, np.int32)
        self.tokens: Tokens = self._buffer[:0]
        # Where it first began to read; None until its driver has heard that it started.
        self.began_at: int | None = None
        self.progress = 0
        self.is_replying = False
        # Its place in the order of arrival, and whether a later task was let past it.
        self.arrival = 0
        self.was_overtaken = False
        # How far it had come when it was last parked.
        self.parked_at = 0
        self.source: Source | None = None
        self.head_acceptance = HeadAcceptance()
        self.append(job.prompt)
        self.slices, self.encoding = Slices(job.prompt), ImageEncoding(job)

    @property
    def room_tokens(self) -> int:
        """How many more could be evaluated. A reply's last token never is."""
        end, most = len(self._buffer), self.job.max_reply_tokens
        if most is not None:
            end = min(end, len(self.job.prompt) + most - 1)
        return end - len(self.tokens)

    def append(self, tokens: Sequence[int] | Tokens) -> None:
        start, end = len(self.tokens), len(self.tokens) + len(tokens)
        if end > len(self._buffer):
            raise EngineError(f"the reply outgrew the context of {len(self._buffer)} tokens")
        self._buffer[start:end] = tokens
        self.tokens = self._buffer[:end]


@dataclass(eq=False)
class Run:
    """A task while it has a sequence."""

    task: Task
    sequence: LiveSequence
    stops: Stops
    pin: Pin
    # The last batch that it took part in, so that long reads can take turns.
    last_batch: int = 0
    # How far it had come before a wrong draft took it back.
    reached: int = 0

    @property
    def position(self) -> int:
        return len(self.sequence.tokens)

    @property
    def pending_tokens(self) -> int:
        return len(self.task.tokens) - self.position

    @property
    def next_stop(self) -> int:
        return self.stops.next(self.task.slices.text_end(self.position, len(self.task.tokens)))

    @property
    def image(self) -> range | None:
        """The slice that it has come to, or is in."""
        return self.task.slices.at(self.position)

    @property
    def tip_kind(self) -> CheckpointKind:
        """What a checkpoint stands for if the run stops where it is."""
        if self.task.is_replying:
            return CheckpointKind.REPLY_END
        # A read-ahead goes as far as the user message that it expects.
        return CheckpointKind.PROMPT_END if self.pending_tokens else CheckpointKind.USER_START
