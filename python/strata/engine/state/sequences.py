"""The sequences that are live in llama.cpp, and the cells that they take up.

Invariants, between batches:
- A sequence's state in llama.cpp is that of exactly its `tokens`. While it is being restored, it
  lacks its checkpoint.
- A busy sequence belongs to one running job. An idle one is kept in case its conversation goes
  on, and may be dropped at any time.
- No more than `capacity_tokens` cells are in use.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from strata.engine.state.cells import CellMap, Cells
from strata.engine.state.memory import Memory
from strata.images.ids import Slices
from strata.llama.model import MemoryKind
from strata.tokens import Tokens, common_prefix

# llama.cpp rounds the span of attention up to this, so less waste makes no difference.
_PADDING_CELLS = 256
_TOLERATED_WASTE = 0.04
# Moving a cell takes about as long as this many tokens take to attend to it.
_MOVE_COST = 16
_NO_TOKENS: Tokens = np.empty(0, np.int32)
_NO_SLICES = Slices(_NO_TOKENS)


@dataclass(eq=False)
class LiveSequence:
    id: int
    # The cell of each position, as far as `tokens` goes.
    cell_at: Cells
    scope: bytes = b""
    tokens: Tokens = field(default_factory=_NO_TOKENS.copy)
    # Those of the prompt that it last served.
    slices: Slices = _NO_SLICES
    busy: bool = False
    # Whether the store could bring it back, when it became idle.
    stored: bool = False

    @property
    def cells(self) -> Cells:
        return self.cell_at[: len(self.tokens)]

    @property
    def highest_cell(self) -> int:
        return int(self.cells.max(initial=0))


@dataclass(frozen=True)
class Overlap:
    """A live sequence that starts with the same `tokens` tokens as a prompt."""

    sequence: LiveSequence
    tokens: int


class LiveSequences:
    def __init__(self, memory: Memory, context_tokens: int, *, may_move: bool) -> None:
        self._memory = memory
        has_cells = memory.kind is not MemoryKind.RECURRENT
        self._may_move = may_move and has_cells and memory.is_on_host
        self.capacity_tokens = context_tokens * (1 if has_cells else memory.sequences)
        self._map = CellMap(self.capacity_tokens)
        # The least recently used comes first.
        self._sequences = [
            LiveSequence(id, np.empty(context_tokens, np.intp)) for id in range(memory.sequences)
        ]
        self._idle_cells: int | None = None
        self._wasted_work = 0

    @property
    def padding_cells(self) -> int:
        """How many more tokens fit before the span of attention grows."""
        return -self._map.used % _PADDING_CELLS

    @property
    def used_cells(self) -> int:
        return self._map.used

    @property
    def free_cells(self) -> int:
        return self.capacity_tokens - self._map.used

    def overlaps(self, scope: bytes, tokens: Tokens, slices: Slices) -> list[Overlap]:
        own = [each for each in self._sequences if each.scope == scope and len(each.tokens)]
        found = (Overlap(s, slices.edge_before(common_prefix(s.tokens, tokens))) for s in own)
        return [overlap for overlap in found if overlap.tokens]

    def busy_cells(self, base: Overlap | None = None) -> int:
        """How many cells the running jobs hold, with those of a prefix that one more would keep."""
        groups = [sequence.cells for sequence in self._sequences if sequence.busy]
        if base:
            groups.append(base.sequence.cells[: base.tokens])
        return self._map.count_distinct(groups)

    def take(self, scope: bytes, slices: Slices, base: Overlap | None) -> LiveSequence:
        """A busy sequence with the segments of `base`. One cut short still needs a checkpoint."""
        source = base.sequence if base else None
        # What the store holds comes back with one copy, which is less than a CPU's single batch
        # would spend on attending across it.
        if self._memory.is_on_host:
            self._drop_stored(spare=source)
        others = [other for other in self._idle() if other is not source]
        others.sort(key=lambda other: len(other.tokens) > 0)
        if base and not base.sequence.busy and not (others and self._is_worth_keeping(base)):
            sequence = base.sequence
            self.truncate(sequence, base.tokens)
        else:
            sequence = others[0]
            self.clear(sequence)
            if base:
                self._fork(base, sequence)
        sequence.scope, sequence.slices, sequence.busy = scope, slices, True
        self._idle_cells = None
        return sequence

    def extend(self, sequence: LiveSequence, tokens: Tokens) -> None:
        """Note that llama.cpp has evaluated or loaded the sequence as far as `tokens`."""
        start, end = len(sequence.tokens), len(tokens)
        if end == start + 1:
            sequence.cell_at[start] = self._map.allocate_one()
        elif end > start:
            sequence.cell_at[start:end] = self._map.allocate(end - start)
        sequence.tokens = tokens

    def take_back(self, sequence: LiveSequence, start: int, slices: Slices) -> None:
        """Undo the draft that llama.cpp has beyond `tokens`. It may go back as far as `start`."""
        shift = start - slices.position_of(start)
        end = self._memory.take_back(sequence.id, start - shift, len(sequence.tokens) - shift)
        self._release_cells(sequence, end + shift)

    def release(self, sequence: LiveSequence, *, stored: bool) -> None:
        sequence.busy, sequence.stored = False, stored
        self._sequences.remove(sequence)
        self._sequences.append(sequence)
        self._idle_cells = None

    def clear(self, sequence: LiveSequence) -> None:
        if sequence.busy or len(sequence.tokens):
            self._memory.truncate(sequence.id, 0)
            self._release_cells(sequence, 0)
        # A view would keep the whole of its job's tokens in RAM.
        sequence.busy, sequence.tokens = False, _NO_TOKENS

    def clear_all(self) -> None:
        for sequence in self._sequences:
            # Even one that seems empty, in case a failure came between llama.cpp and this record.
            sequence.busy = True
            self.clear(sequence)

    def forget(self, scope: bytes, tokens: Tokens) -> None:
        """Drop the idle sequences that begin with `tokens`."""
        for sequence in self._idle():
            if sequence.scope == scope and common_prefix(sequence.tokens, tokens) == len(tokens):
                self.clear(sequence)

    def make_room(self, tokens: int) -> bool:
        """Drop idle sequences until so many more cells are free, if that is enough."""
        while self._map.used + tokens > self.capacity_tokens:
            victims = [sequence for sequence in self._idle() if len(sequence.tokens)]
            if not victims:
                return False
            self.clear(max(victims, key=lambda victim: victim.stored))
        return True

    def tidy(self, batch_tokens: int) -> bool:
        """Before a batch: shorten the span of attention, once the waste has cost as much.

        Waiting that long is never more than twice as dear as knowing the future, and it spares
        the sequence of an agent whose next round is about to arrive. Says whether the time has
        come, and so whether to move those that are `too_high`.
        """
        if not self._may_move:
            return False
        if self._idle_cells is None:
            has_idle = any(len(sequence.tokens) for sequence in self._idle())
            self._idle_cells = self._map.used - self.busy_cells() if has_idle else 0
        needed = self._map.used - self._idle_cells
        if self._map.span <= _tolerated(needed):
            self._wasted_work = 0
            return False
        self._wasted_work += (self._map.span - needed) * batch_tokens
        if self._wasted_work < _MOVE_COST * needed:
            return False
        self._wasted_work = 0
        self._drop_stored()
        return True

    def too_high(self, movable: Collection[LiveSequence]) -> list[LiveSequence]:
        """Only those above all that stay. Another might share their cells again, without end."""
        staying = (each.highest_cell for each in self._sequences if each not in movable)
        highest = max([_tolerated(self._map.used), *staying])
        return [sequence for sequence in movable if sequence.highest_cell > highest]

    def _is_worth_keeping(self, base: Overlap) -> bool:
        """Whether cutting it back would lose most of the only copy of a conversation."""
        sequence = base.sequence
        is_loss = not sequence.stored and 2 * base.tokens < len(sequence.tokens)
        return is_loss and self._memory.can_fork

    def _fork(self, base: Overlap, target: LiveSequence) -> None:
        position = base.sequence.slices.position_of(base.tokens)
        self._memory.fork(base.sequence.id, target.id, position)
        target.tokens = base.sequence.tokens[: base.tokens]
        target.cells[:] = base.sequence.cells[: base.tokens]
        self._map.share(target.cells)

    def truncate(self, sequence: LiveSequence, position: int) -> None:
        if position < len(sequence.tokens):
            self._memory.truncate(sequence.id, sequence.slices.position_of(position))
            self._release_cells(sequence, position)

    def _release_cells(self, sequence: LiveSequence, position: int) -> None:
        if position == len(sequence.tokens) > 0:
            return
        self._map.release(sequence.cells[position:])
        sequence.tokens = sequence.tokens[:position]
        self._idle_cells = None

    def _drop_stored(self, spare: LiveSequence | None = None) -> None:
        for sequence in self._idle():
            if sequence.stored and sequence is not spare:
                self.clear(sequence)

    def _idle(self) -> list[LiveSequence]:
        return [sequence for sequence in self._sequences if not sequence.busy]


def _tolerated(cells: int) -> float:
    return cells + max(_PADDING_CELLS, cells * _TOLERATED_WASTE)
