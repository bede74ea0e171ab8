"""Does restored state give the logits of an uninterrupted run, on this model and hardware?"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from strata.engine.state.memory import Memory
from strata.errors import EngineError
from strata.llama.batch import Span
from strata.store import Blob, Layout, Segment
from strata.tokens import Logits, Tokens

# The same batches in the same cells give the same logits, and wrong state moves one by 0.04 or
# more.
TOLERANCE = 0.01
_TAIL_TOKENS = 4


@dataclass(frozen=True)
class Findings:
    # By the name of each trial, the largest difference in any logit.
    errors: dict[str, float]
    tolerance: float
    token_bytes: int
    checkpoint_bytes: int
    # In bytes a token.
    checkpoint_growth: int

    @property
    def failures(self) -> list[str]:
        # Written so that a NaN fails.
        return [name for name, error in self.errors.items() if not error <= self.tolerance]


def check_restores(memory: Memory, vocabulary_size: int, part_tokens: int) -> Findings:
    """Prefill two parts and a short tail, then reach the same logits in each way the engine does.

    |-- first --|-- second --|- tail -|
                ^ roll back  ^ restore, fork
    """
    total = 2 * part_tokens + _TAIL_TOKENS
    tokens = np.random.default_rng(0).integers(vocabulary_size, size=total, dtype=np.int32)
    first, second = part_tokens, 2 * part_tokens
    errors: dict[str, float] = {}
    segments: list[Segment] = []
    checkpoints: list[Blob | None] = []

    def compare(name: str, sequence: int, *ends: int) -> None:
        try:
            errors[name] = float(np.abs(_evaluate(memory, sequence, tokens, ends) - expected).max())
        except EngineError:
            # llama.cpp will not go on from state that ends in the wrong place.
            errors[name] = math.inf

    with _emptied(memory):
        for start, end in ((0, first), (first, second)):
            _evaluate(memory, 0, tokens, (start, end))
            if memory.layout is not Layout.WHOLE:
                segments.append(Segment(start, end, memory.cut(0, start, end)))
            has_checkpoints = memory.layout is not Layout.SEGMENTS
            checkpoints.append(memory.checkpoint(0, end) if has_checkpoints else None)
        expected = _evaluate(memory, 0, tokens, (second, total))

        memory.truncate(0, first if segments else 0)
        memory.restore(0, (), checkpoints[0])
        compare("roll back", 0, first, second, total)

        memory.truncate(0, 0)
        memory.restore(0, segments, checkpoints[1])
        compare("restore", 0, second, total)

        if memory.can_fork and memory.sequences > 1:
            memory.fork(0, 1, second)
            memory.truncate(0, 0)
            memory.restore(1, (), checkpoints[1])
            compare("fork", 1, second, total)

    tolerance, bounds = TOLERANCE, None
    if 0 < memory.window_tokens < total:
        # A restored window lies in other cells, so its sums are rounded in another order. Other
        # batches show how much that can matter here.
        bounds = 0, first // 3, total - 1, total
    elif max(errors.values()) > tolerance:
        # Even the same batches differ where the CPU and a GPU take turns at the experts.
        bounds = 0, first, second, total
    if bounds:
        with _emptied(memory):
            other = _evaluate(memory, 0, tokens, bounds)
        tolerance = max(tolerance, 2 * float(np.abs(other - expected).max()))

    sizes = [0 if checkpoint is None else len(checkpoint) for checkpoint in checkpoints]
    growth = len(segments[1].blob) if segments else sizes[1] - sizes[0]
    return Findings(
        errors, tolerance, growth // part_tokens, sizes[1], (sizes[1] - sizes[0]) // part_tokens
    )


def check_drafts(memory: Memory, vocabulary_size: int, part_tokens: int) -> float:
    """Evaluate a draft that is half right, take the rest back, and go on. Gives the error.

    |-- first --|- right -|- wrong -|
                          |- tail -|

    The same pass with other wrong tokens is rounded alike, and must leave the same state.
    """
    rollback = memory.context.rollback_tokens
    # One pass that llama.cpp can roll back, if any, and one that is too long for that.
    sizes = [rollback + 1] * bool(rollback) + [rollback + _TAIL_TOKENS]
    errors = [_take_back_error(memory, vocabulary_size, part_tokens, size) for size in sizes]
    return float(np.max(errors))


def _take_back_error(memory: Memory, vocabulary_size: int, part_tokens: int, size: int) -> float:
    random, half = np.random.default_rng(0), size // 2
    kept, total = part_tokens + size - half, part_tokens + size
    tokens = random.integers(vocabulary_size, size=total, dtype=np.int32)

    def after_a_wrong_draft() -> Logits:
        drafted = tokens.copy()
        drafted[kept:] = random.integers(vocabulary_size, size=half)
        with _emptied(memory):
            _evaluate(memory, 0, tokens, (0, part_tokens))
            memory.before_draft(0, size)
            try:
                _evaluate(memory, 0, drafted, (part_tokens, total))
                position = memory.take_back(0, part_tokens, kept)
            finally:
                memory.after_draft(0)
            return _evaluate(memory, 0, tokens, (position, total))

    try:
        if memory.replays_drafts and size > memory.context.rollback_tokens + 1:
            # It must also be the state that there would have been without a draft.
            with _emptied(memory):
                expected = _evaluate(memory, 0, tokens, (0, part_tokens, total))
        else:
            expected = after_a_wrong_draft()
        return float(np.abs(after_a_wrong_draft() - expected).max())
    except EngineError:
        return math.inf


@contextmanager
def _emptied(memory: Memory) -> Iterator[None]:
    try:
        yield
    finally:
        for sequence in range(memory.sequences):
            memory.truncate(sequence, 0)


def _evaluate(memory: Memory, sequence: int, tokens: Tokens, bounds: Sequence[int]) -> Logits:
    """Evaluate from the first bound to the last, starting a new batch at each."""
    position, row = bounds[0], None
    for bound in bounds[1:]:
        while position < bound:
            end = min(bound, position + memory.context.options.batch_tokens)
            [row] = memory.context.decode([Span(sequence, position, tokens[position:end], 1)])
            position = end
    if row is None:
        raise EngineError("the check evaluated no tokens")
    return row.copy()
