"""Telling a job's driver how far it is, and taking its next tokens."""

from strata.engine.job import Reuse
from strata.engine.passes import Outcome, Passes
from strata.engine.slot import Slot
from strata.engine.state.checkpoints import CheckpointPolicy
from strata.store import CheckpointKind
from strata.tokens import Logits, Step


def announce_start(slot: Slot) -> None:
    job, start = slot.job, slot.start
    job.restorable_tokens = job.failed_restore = None
    if job.began_at is None:
        job.began_at = job.progress = start.position
        job.driver.started(Reuse(start.position, start.held_tokens))
    elif start.position < job.preempted_at:
        job.driver.resumed(job.preempted_at - start.position)


def drive(outcome: Outcome, passes: Passes, policy: CheckpointPolicy) -> bool:
    """Give the driver the rows of a pass, for as long as it samples the draft. False at its end."""
    slot = outcome.slot
    job = slot.job
    if not job.is_replying and slot.position > job.progress:
        job.progress = slot.position
        job.driver.progressed(slot.position)
    if outcome.row is None:
        return slot.pending_tokens > 0
    if not job.is_replying and policy.takes_checkpoints(job):
        slot.stops.add(slot.position, CheckpointKind.PROMPT_END)
    job.is_replying = True
    step = _advance(slot, outcome.row, policy)
    for token, row in outcome.draft:
        # A checkpoint needs the state at its own position, so a draft stops short of one.
        if list(step.tokens) != [token] or slot.stops:
            break
        passes.accept(outcome)
        step = _advance(slot, row, policy)
    if outcome.draft:
        job.driver.drafted(len(outcome.draft), outcome.accepted)
    return len(step.tokens) > 0


def _advance(slot: Slot, row: Logits, policy: CheckpointPolicy) -> Step:
    step = slot.job.driver.advance(row)
    slot.job.append(step.tokens)
    if step.checkpoint_after is not None and policy.takes_checkpoints(slot.job):
        slot.stops.add(slot.position + step.checkpoint_after, CheckpointKind.THINKING_END)
    return step
