"""A stand-in for the engine, whose blobs say which tokens they were made from."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from strata.settings import Settings
from strata.store import CheckpointKind, Layout, Segment, StateStore
from strata.store.state.file import DamagedFileError

SCOPE = b"scope"
CELL_BYTES = 512
CHECKPOINT_BYTES = 64 * 1024


def settings_in(folder, **changes):
    chosen = {"cache_dir": Path(folder) / "cache", "cache_ram_mib": 8192} | changes
    return Settings(**{"model": Path("model.gguf")} | chosen)


def files_in(folder):
    return sorted(Path(folder).glob("cache/state/*/*"))


def text(seed, length):
    return np.random.default_rng(seed).integers(1, 50_000, length, dtype=np.int32)


def join(*parts):
    return np.concatenate(parts)


def add_record(store, id, tokens, **fields):
    defaults = {"history": b"h" * 16, "parent": None, "aliases": (), "payload": b""}
    store.add(id=id, scope=SCOPE, tokens=tokens, **defaults | fields)


def cells(tokens):
    """One number for each position, which depends on the tokens up to it."""
    return np.cumsum(tokens.astype(np.int64) * np.arange(1, len(tokens) + 1))


def segment_of(tokens, start):
    rows = np.zeros((len(tokens) - start, CELL_BYTES // 8), np.int64)
    rows[:, 0] = np.arange(start, len(tokens))
    rows[:, -1] = cells(tokens)[start:]
    return rows.view(np.uint8).ravel()


def checkpoint_of(tokens):
    digest = xxh3_64_intdigest(tokens.tobytes())
    return np.full(CHECKPOINT_BYTES // 8, digest, np.uint64).view(np.uint8)


def logits_of(tokens):
    return tokens[-8:].astype(np.float32)


@dataclass
class Loaded:
    segments: list = field(default_factory=list)
    checkpoint: np.ndarray | None = None
    logits: np.ndarray | None = None


def load(store, tokens, start=0, scope=SCOPE):
    """All the pieces of a restore. None if any is lost."""
    restore, loaded = store.restore(scope, tokens, start), Loaded()
    if restore is None:
        return None
    while not restore.is_done:
        try:
            piece = restore.take(None)
        except (DamagedFileError, FileNotFoundError):
            return None
        if isinstance(piece, Segment):
            loaded.segments.append(piece)
        else:
            loaded.checkpoint, loaded.logits = piece.blob, piece.logits
    return loaded


@dataclass
class FakeEngine:
    """Checks every restore, and the budgets after every addition."""

    store: StateStore
    layout: Layout
    # A model beside others may be over them until those have made room.
    checks_budgets: bool = True

    def load(self, tokens, position, start=0):
        return load(self.store, tokens[:position], start)

    def restore(self, tokens):
        """The position from which `tokens` would be read."""
        while position := self.store.match(SCOPE, tokens).position:
            if restore := self.load(tokens, position):
                self._check(restore, tokens[:position])
                break
        return position

    def save(self, tokens, kind):
        if self.layout is not Layout.WHOLE:
            held = self.store.match(SCOPE, tokens).held_tokens
            self.store.add_segment(SCOPE, tokens, held, segment_of(tokens, held))
        if self.layout is not Layout.SEGMENTS and not self.store.mark(SCOPE, tokens, kind):
            logits = logits_of(tokens) if kind is CheckpointKind.PROMPT_END else None
            self.store.add_checkpoint(SCOPE, tokens, checkpoint_of(tokens), kind, logits)
        if self.checks_budgets:
            stats = self.store.stats()
            assert stats.ram_bytes <= stats.ram_budget_bytes
            assert stats.disk_bytes <= stats.disk_budget_bytes

    def serve(self, prompt, reply, marks):
        """One request. Returns the tokens that were cached."""
        with self.store.pin(SCOPE, prompt):
            cached = self.restore(prompt)
            held = self.store.match(SCOPE, prompt).held_tokens
            stops = [*marks, (len(prompt), CheckpointKind.PROMPT_END)]
            if cached < held < len(prompt):
                stops.append((held, CheckpointKind.BRANCH))
            for position, kind in sorted(stops, key=lambda stop: stop[0]):
                if position >= cached:
                    self.save(prompt[:position], kind)
                else:
                    self.store.mark(SCOPE, prompt[:position], kind)
            self.save(join(prompt, reply), CheckpointKind.REPLY_END)
        return cached

    def has_checkpoint(self, tokens):
        return self.store.match(SCOPE, tokens).position == len(tokens)

    def _check(self, restore, tokens):
        if self.layout is not Layout.SEGMENTS:
            assert np.array_equal(restore.checkpoint, checkpoint_of(tokens))
        if restore.logits is not None:
            assert np.array_equal(restore.logits, logits_of(tokens))
        if self.layout is not Layout.WHOLE:
            restored = []
            for segment in restore.segments:
                rows = segment.blob.view(np.int64).reshape(-1, CELL_BYTES // 8)
                restored.append(
                    rows[(segment.start <= rows[:, 0]) & (rows[:, 0] < segment.end), -1]
                )
            assert np.array_equal(join(*restored), cells(tokens))


@dataclass
class Chat:
    """A conversation: system text, then user turns and tool rounds."""

    seed: int
    system: np.ndarray = field(default_factory=lambda: text(0, 200))

    def __post_init__(self):
        self.tokens = self.prompt = self.system
        self.user_start = len(self.system)
        self._first_reply_start = None
        self._pieces = 0

    def user_turn(self, engine, *, drop_reasoning=False):
        """Returns the tokens read beyond the new ones, as `tool_round` does."""
        if drop_reasoning and self._first_reply_start:
            # The template rewrites the last loop from just before its generation prompt's end.
            self.tokens = join(self.tokens[: self._first_reply_start - 2], self._new(12))
        self.user_start = len(self.tokens)
        extra = self._request(engine, join(text(1, 3), self._new(20)))
        self._first_reply_start = len(self.prompt)
        return extra

    def tool_round(self, engine):
        return self._request(engine, self._new(20))

    def _request(self, engine, new):
        known = len(self.tokens)
        self.prompt, reply = join(self.tokens, new), self._new(30)
        self.tokens = join(self.prompt, reply)
        marks = [
            (len(self.system), CheckpointKind.SYSTEM_END),
            (self.user_start, CheckpointKind.USER_START),
        ]
        return max(known - engine.serve(self.prompt, reply, marks), 0)

    def _new(self, length):
        self._pieces += 1
        return text((self.seed, self._pieces), length)
