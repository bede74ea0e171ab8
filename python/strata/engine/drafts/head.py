"""The model's own draft head (MTP): a second context, whose sequences mirror the model's.

The head's cell for a token is computed from that token and the model's hidden row before it.
Cells are computed late, when a draft or a copy needs them, so a silent head costs little:

    | in the head's context | backlog: tokens, each with the row before it | the last row |

Nothing here can change a reply. What is missing or fails makes drafts worse, and no more.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from strata.errors import EngineError
from strata.llama.batch import Hidden, ImageSpan, Span
from strata.llama.context import Context
from strata.llama.weights import Weights
from strata.store import Blob

log = logging.getLogger(__name__)

# A longer one is not put in front of a draft, whose time is measured.
_SHORT_BACKLOG = 16


@dataclass
class _Backlog:
    # One more than the tokens.
    rows: list[Hidden]
    start: int = 0
    tokens: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Head:
    """The last sequence of its context is spare."""

    def __init__(
        self, weights: Weights, context: Context, fingerprint: bytes, *, is_apart: bool
    ) -> None:
        """`is_apart` if the weights are its own, and not the model's."""
        self.is_apart = is_apart
        self.weights, self.context, self.fingerprint = weights, context, fingerprint
        self._spare = context.options.sequences - 1
        self._no_row: Hidden = np.zeros(weights.hidden_width, np.float32)
        self._backlogs = [_Backlog([self._no_row]) for _ in range(self._spare)]

    @property
    def log_lines(self) -> list[str]:
        return (self.weights.log_lines if self.is_apart else []) + self.context.log_lines

    def close(self) -> None:
        self.context.close()
        if self.is_apart:
            self.weights.close()

    def note(self, spans: Sequence[Span], hidden: Hidden) -> None:
        """The model has evaluated these. Their drafts may still be taken back."""
        for sequence in {span.sequence for span in spans}:
            if len(self._backlogs[sequence].tokens) >= self.context.options.computed_tokens:
                self.catch_up(sequence)
        # Each is copied alone, since a view would keep its whole batch alive.
        rows = map(np.copy, hidden)
        for span in spans:
            backlog = self._backlog_at(span.sequence, span.start)
            backlog.tokens += span.tokens.tolist()
            backlog.rows += (next(rows) for _ in span.tokens)

    def note_image(self, span: ImageSpan, hidden: Hidden) -> None:
        self.catch_up(span.sequence)
        backlog = self._backlogs[span.sequence]
        states = np.vstack([backlog.rows[-1], hidden[:-1]])
        backlog.rows = [hidden[-1].copy()]
        if span.part.rows.shape[1] == self.weights.hidden_width:
            with self._at_worst_forgetting(span.sequence):
                self._bridge(span.sequence, span.start + span.cells.start)
                self.context.decode_image(replace(span, states=states))

    def catch_up(self, sequence: int, *, unless_short: bool = False) -> None:
        backlog, most = self._backlogs[sequence], self.context.options.batch_tokens
        if len(backlog.tokens) > _SHORT_BACKLOG * unless_short:
            with self._at_worst_forgetting(sequence):
                while backlog.tokens:
                    self.context.decode([self._take(sequence, min(len(backlog.tokens), most))])

    def draft(self, newest: Mapping[int, int], depth: int) -> dict[int, list[int]]:
        """For each sequence, what follows its newest token, which the model has yet to evaluate."""
        drafts: dict[int, list[int]] = {sequence: [] for sequence in newest}
        with self._at_worst_forgetting(*newest):
            try:
                self._extend(drafts, newest, depth)
            finally:
                for sequence in newest:
                    self.context.remove(sequence, self._backlogs[sequence].start)
        return drafts

    def _extend(self, drafts: dict[int, list[int]], newest: Mapping[int, int], depth: int) -> None:
        # The backlog goes first, in a batch of its own. Architectures differ in whether a head's
        # hidden rows are those of all tokens or only of those with logits; so all must have them.
        behind = {id: len(self._backlogs[id].tokens) for id in newest}
        if sum(behind.values()) > self.context.options.batch_tokens:
            for sequence in newest:
                self.catch_up(sequence)
        elif spans := [self._take(id, count) for id, count in behind.items() if count]:
            self.context.decode(spans)
        spans = []
        for sequence, token in newest.items():
            backlog = self._backlogs[sequence]
            self._bridge(sequence, backlog.end)
            spans.append(_step(sequence, backlog.end, token, backlog.rows[-1]))
        for _ in range(depth):
            following = []
            rows = zip(spans, self.context.decode(spans), strict=True)
            for index, (span, logits) in enumerate(rows):
                drafts[span.sequence].append(token := int(logits.argmax()))
                [state] = self.context.hidden_rows(index, 1).copy()
                following.append(_step(span.sequence, span.start + 1, token, state))
            spans = following

    def truncate(self, sequence: int, position: int) -> None:
        backlog = self._backlogs[sequence]
        if position and backlog.start <= position <= backlog.end:
            kept = position - backlog.start
            del backlog.tokens[kept:], backlog.rows[kept + 1 :]
            return
        self.context.remove(sequence, position)
        self._backlogs[sequence] = _Backlog([self._no_row], position)

    def fork(self, source: int, target: int, position: int) -> None:
        self.catch_up(source)
        self.context.share(source, target, 0, position)
        backlog = self._backlogs[source]
        row = backlog.rows[-1] if backlog.end == position else self._no_row
        self._backlogs[target] = _Backlog([row], position)

    def cut(self, sequence: int, start: int, end: int) -> Blob:
        """The model's row before `end`, and then the cells of `[start, end)`, which may be none."""
        self.catch_up(sequence)
        backlog, cells = self._backlogs[sequence], np.empty(0, np.uint8)
        if start < end:
            with self._at_worst_forgetting(sequence):
                try:
                    self.context.share(sequence, self._spare, start, end)
                    cells = self.context.get_state(self._spare, partial=False)
                finally:
                    self.context.remove(self._spare)
        row = backlog.rows[-1] if backlog.end == end else self._no_row
        return np.concatenate([np.array([end], np.int32).view(np.uint8), row.view(np.uint8), cells])

    def restore(self, sequence: int, start: int, end: int | None, blob: Blob) -> None:
        """Stack what `cut` gave, or its part up to `end`, on what the sequence has."""
        cut_at, row_end = int(blob[:4].view(np.int32)[0]), 4 + self._no_row.nbytes
        end = cut_at if end is None else end
        self.catch_up(sequence)
        if len(blob) > row_end:
            with self._at_worst_forgetting(sequence):
                try:
                    self.context.set_state(self._spare, blob[row_end:], partial=False)
                    self.context.share(self._spare, sequence, start, end)
                finally:
                    self.context.remove(self._spare)
        row = blob[4:row_end].copy().view(np.float32) if cut_at == end else self._no_row
        self._backlogs[sequence] = _Backlog([row], end)

    def _backlog_at(self, sequence: int, position: int) -> _Backlog:
        """An image leaves a gap, and so does state that was saved without the head."""
        backlog = self._backlogs[sequence]
        if backlog.end != position:
            self.catch_up(sequence)
            backlog = self._backlogs[sequence]
            backlog.start = position
        return backlog

    def _take(self, sequence: int, count: int) -> Span:
        """The first tokens of its backlog, which the caller evaluates."""
        backlog = self._backlogs[sequence]
        self._bridge(sequence, backlog.start)
        states = np.array(backlog.rows[:count], np.float32).reshape(count, len(self._no_row))
        span = Span(sequence, backlog.start, np.array(backlog.tokens[:count], np.int32), 0, states)
        del backlog.tokens[:count], backlog.rows[:count]
        backlog.start += count
        return span

    def _bridge(self, sequence: int, position: int) -> None:
        """Without M-RoPE llama.cpp takes no gap in a sequence, except at its start."""
        if not self.weights.has_mrope and self.context.last_position(sequence) != position - 1:
            self.context.remove(sequence)

    @contextmanager
    def _at_worst_forgetting(self, *sequences: int) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            log.warning("the draft head starts afresh: %s", error)
            for sequence in sequences:
                backlog = self._backlogs[sequence]
                self.context.remove(sequence)
                self._backlogs[sequence] = _Backlog(backlog.rows[-1:], backlog.end)


def _step(sequence: int, position: int, token: int, state: Hidden) -> Span:
    return Span(sequence, position, np.array([token], np.int32), 1, state[np.newaxis])
