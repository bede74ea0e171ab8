"""A job while it runs."""

from contextlib import ExitStack
from dataclasses import dataclass

from strata.engine.job import Job
from strata.engine.state.cache import Start
from strata.engine.state.checkpoints import Stops
from strata.engine.state.loader import Loader
from strata.engine.state.sequences import LiveSequence
from strata.store import CheckpointKind


@dataclass(eq=False, slots=True)
class Slot:
    """A job and its sequence."""

    job: Job
    sequence: LiveSequence
    stops: Stops
    pin: ExitStack[None]
    start: Start
    # Set while its state is still coming from the store. It takes part in no batch until then.
    loader: Loader | None
    # The last batch that it took part in, so that long prefills can take turns.
    last_batch: int = 0
    # How far it had come before a wrong draft took it back.
    reached: int = 0
    # Where it stood when its segments were last saved.
    saved_tokens: int = 0

    @property
    def position(self) -> int:
        return len(self.sequence.tokens)

    @property
    def pending_tokens(self) -> int:
        return len(self.job.tokens) - self.position

    @property
    def next_stop(self) -> int:
        return self.stops.next(self.job.slices.text_end(self.position, len(self.job.tokens)))

    @property
    def image(self) -> range | None:
        """The slice that it has come to, or is in."""
        return self.job.slices.at(self.position)

    @property
    def tip_kind(self) -> CheckpointKind:
        """What a checkpoint stands for if the slot stops where it is."""
        if self.job.is_replying:
            return CheckpointKind.REPLY_END
        # A read-ahead goes as far as the user message that it expects.
        return CheckpointKind.PROMPT_END if self.pending_tokens else CheckpointKind.USER_START
