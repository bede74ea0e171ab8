"""What can be done to a sequence's state: checkpoint, cut, truncate, fork, restore, take back.

Positions here are llama.cpp's, which after an image may be below a token's index.

The context has one spare sequence, which is empty between calls. Segments pass through it, because
llama.cpp saves and loads only whole sequences. A draft head's state follows the model's.

    | 0 .. sequences - 1 | spare | shadows |

A recurrent state must be kept as it was before a pass with a draft. A shadow sequence does that
without a copy, but the state then moves to another cell at each pass, and llama.cpp builds its
graph anew. On a GPU that costs more than a copy within the device, so there one is made.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from strata.engine.drafts.head import Head
from strata.engine.state.head_state import head_trailer, split
from strata.errors import EngineError
from strata.llama.batch import ImageSpan, Span
from strata.llama.context import Context
from strata.llama.model import MemoryKind, Model
from strata.llama.weights import Weights
from strata.store import Blob, Layout, Segment
from strata.tokens import Logits

# Segments are cut no longer than this, so that loading part of one needs only so many spare cells.
SEGMENT_TOKENS = 2048


def needs_shadows(weights: Weights) -> bool:
    return weights.is_hybrid or weights.is_recurrent


class Memory:
    def __init__(self, model: Model, context: Context, *, whole: bool) -> None:
        self.context, self.kind = context, model.memory_kind
        self.window_tokens = model.weights.window_tokens
        # A window needs its batch in one piece, and llama.cpp cuts a hybrid's at each length.
        self.needs_even_batches = self.window_tokens > 0 and needs_shadows(model.weights)
        self.draft_tokens = context.options.extra_rows
        self.replays_drafts = self.draft_tokens > 0 and needs_shadows(model.weights)
        # How many replies of one pass can have a draft that needs a replay.
        self.replay_count = context.options.shadows or context.options.state_copies
        self.sequences = self._spare = context.options.sequences - 1 - context.options.shadows
        self._copy_of: dict[int, Blob] = {}
        self._shadow_of: dict[int, int] = {}
        # llama.cpp applies a rollback in the next pass, and would not hand it on to a shadow.
        self._rolled_back: set[int] = set()
        self.head: Head | None = None
        # The most that it drafts for a reply, and whether it always does, and nothing else does.
        self.head_tokens, self.head_alone = 0, False
        self.layout = Layout.WHOLE
        # Of a typical one, once the start-up check has seen some.
        self.checkpoint_bytes = 0
        # Whether attention runs on the CPU alone, which is where its costs have been measured.
        self.is_on_host = not (model.weights.gpu_layers and context.options.kv_offload)
        self._no_state: Blob | None = None
        if self.kind is MemoryKind.HYBRID and (self.replays_drafts or not whole):
            self._no_state = context.get_state(self._spare, partial=True)
        self._tiny_window: Blob | None = None
        # Of a segment, about.
        self.token_bytes = 0
        if not whole:
            self._probe()
        for sequence in range(context.options.state_copies):
            # So that a device without room for the copies fails now.
            context.decode([Span(sequence, 0, np.zeros(1, np.int32), outputs=1)])
            context.get_state(sequence, partial=True, on_device=True)
            context.remove(sequence)
        # A fork shares its prefix but needs a window of its own, and windows have a cache apart
        # which is no larger than the context.
        windows = self.window_tokens * context.options.sequences + context.options.batch_tokens
        windows_fit = self._tiny_window is None or windows <= context.options.cells
        self.can_fork = self.layout is not Layout.WHOLE and windows_fit

    def _probe(self) -> None:
        """Learn whether any state cannot roll back, and save what it takes to strip that off."""
        context, spare = self.context, self._spare
        empty = context.get_state(spare, partial=True)
        context.decode([Span(spare, 0, np.zeros(1, np.int32), outputs=1)])
        partial = context.get_state(spare, partial=True)
        whole_bytes = len(context.get_state(spare, partial=False))
        # Asked for that part, a cache that has none gives nothing, or else everything.
        is_plain = len(partial) in (len(empty), whole_bytes)
        self.token_bytes = whole_bytes - len(empty if is_plain else partial)
        context.remove(spare)
        self.layout = Layout.SEGMENTS if is_plain else Layout.SEGMENTS_AND_CHECKPOINTS
        if self.window_tokens and not is_plain:
            self._tiny_window = partial

    def use_head(self, head: Head, tokens: int, *, alone: bool) -> None:
        self.head, self.head_tokens, self.head_alone = head, tokens, alone
        self.context.keep_hidden_rows()

    @property
    def fault(self) -> str | None:
        """Of a device, in either context."""
        return self.context.fault or (self.head.context.fault if self.head else None)

    def close(self) -> None:
        if self.head:
            self.head.close()
        self.context.close()

    def evaluate(self, spans: Sequence[Span]) -> list[Logits]:
        rows = self.context.decode(spans)
        if self._rolled_back:
            self._rolled_back.difference_update(span.sequence for span in spans)
        if self.head:
            self.head.note(spans, self.context.hidden_rows(0, sum(len(s.tokens) for s in spans)))
        return rows

    def evaluate_image(self, span: ImageSpan) -> None:
        self.context.decode_image(span)
        if self.head:
            self.head.note_image(span, self.context.hidden_rows(0, len(span.cells)))

    def checkpoint(self, sequence: int, end: int) -> Blob:
        """The state that cannot be rolled back; all of it where there are no segments."""
        partial = self.layout is not Layout.WHOLE
        of_head = self._of_head(sequence, end if partial else 0, end)
        return self.context.get_state(sequence, partial=partial, then=of_head)

    def cut(self, sequence: int, start: int, end: int) -> Blob:
        """The attention state of `[start, end)`."""
        try:
            self.context.share(sequence, self._spare, start, end)
            self._keep_only_segments(self._spare)
            of_head = self._of_head(sequence, start, end)
            return self.context.get_state(self._spare, partial=False, then=of_head)
        finally:
            self.context.remove(self._spare)

    def shorten(self, blob: Blob, end: int) -> Blob:
        """A segment without its cells from `end` on. The head's part is left out."""
        own, _ = split(blob, None)
        try:
            self.context.set_state(self._spare, own, partial=False)
            self._remove(self._spare, end)
            return self.context.get_state(self._spare, partial=False)
        finally:
            self.context.remove(self._spare)

    def truncate(self, sequence: int, position: int) -> None:
        """Keep the segments below `position`. Only a checkpoint makes the sequence whole again."""
        self._truncate(sequence, position)
        if self.head:
            self.head.truncate(sequence, position)

    def _truncate(self, sequence: int, position: int) -> None:
        if position:
            self._strip_recurrent_state(sequence)
        self._remove(sequence, position)

    def _remove(self, sequence: int, position: int) -> None:
        if not self.context.remove(sequence, position):
            raise EngineError(f"llama.cpp could not cut a sequence back to {position} tokens")

    def fork(self, source: int, target: int, position: int) -> None:
        """Give an empty `target` the segments below `position`, without a copy."""
        self.context.share(source, target, 0, position)
        # The source may go on before the target has its checkpoint, and must then reuse the cells
        # that have left its window. llama.cpp reuses none that is shared.
        self._keep_only_segments(target)
        if self.head:
            self.head.fork(source, target, position)

    def restore(self, sequence: int, segments: Iterable[Segment], checkpoint: Blob | None) -> None:
        """Stack segments on those that the sequence has, and finish with the checkpoint."""
        fingerprint = self.head.fingerprint if self.head else None
        for segment in segments:
            own, of_head = split(segment.blob, fingerprint)
            try:
                self.context.set_state(self._spare, own, partial=False)
                self.context.share(self._spare, sequence, segment.start, segment.end)
            finally:
                self.context.remove(self._spare)
            if self.head and of_head is not None:
                self.head.restore(sequence, segment.start, segment.end, of_head)
        if checkpoint is not None:
            own, of_head = split(checkpoint, fingerprint)
            self.context.set_state(sequence, own, partial=self.layout is not Layout.WHOLE)
            if self.head and of_head is not None:
                self.head.restore(sequence, 0, None, of_head)

    def rollback_room(self, pending_tokens: int) -> int:
        """How long a draft after so many tokens can be, and need no replay."""
        return max(self.context.rollback_tokens + 1 - pending_tokens, 0)

    def may_replay(self, sequence: int) -> bool:
        return bool(self.context.options.state_copies) or sequence not in self._rolled_back

    def before_draft(self, sequence: int, pass_tokens: int) -> None:
        """Before a pass with a draft. `after_draft` must follow."""
        if not self.replays_drafts or pass_tokens <= self.context.rollback_tokens + 1:
            return
        if self.context.options.state_copies:
            self._copy_of[sequence] = self.context.get_state(sequence, partial=True, on_device=True)
        else:
            self._shadow_of[sequence] = shadow = self._spare + 1 + len(self._shadow_of)
            # An empty range shares the recurrent state alone, which the pass then copies.
            self.context.share(sequence, shadow, 0, 0)

    def take_back(self, sequence: int, start: int, wanted: int) -> int:
        """Undo a pass that began at `start`, as far back as `wanted`. Gives where it now ends."""
        if sequence in self._copy_of:
            self.context.set_state(sequence, self._copy_of[sequence], partial=True, on_device=True)
            self._remove(sequence, wanted := start)
        elif sequence in self._shadow_of:
            self._truncate(sequence, 0 if self.kind is MemoryKind.RECURRENT else start)
            self.context.share(self._shadow_of[sequence], sequence, 0, 0)
            wanted = start
        else:
            self._remove(sequence, wanted)
            self._rolled_back.add(sequence)
        if self.head:
            self.head.truncate(sequence, wanted)
        return wanted

    def after_draft(self, sequence: int) -> None:
        self._copy_of.pop(sequence, None)
        if sequence in self._shadow_of:
            self.context.remove(self._shadow_of.pop(sequence))

    def _of_head(self, sequence: int, start: int, end: int) -> Blob | None:
        head = self.head
        return head_trailer(head.cut(sequence, start, end), head.fingerprint) if head else None

    def _keep_only_segments(self, sequence: int) -> None:
        # Loading an empty window clears nothing, so one of a single token takes its place.
        if self._tiny_window is not None:
            self.context.set_state(sequence, self._tiny_window, partial=True)
        self._strip_recurrent_state(sequence)

    def _strip_recurrent_state(self, sequence: int) -> None:
        if self._no_state is not None:
            self.context.set_state(sequence, self._no_state, partial=True)
