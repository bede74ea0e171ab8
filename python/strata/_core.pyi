"""The Rust core. Token arrays must be contiguous. Callers lock around each object."""

from collections.abc import Sequence
from typing import ClassVar, final

import numpy as np
from numpy.typing import NDArray

from strata.tokens import Logits, Tokens

@final
class Budget:
    RAM_BYTES: ClassVar[Budget]
    DISK_BYTES: ClassVar[Budget]
    CHECKPOINTS: ClassVar[Budget]

@final
class StateIndex:
    """The trie and the eviction order. An item is the id, never 0, of a segment or checkpoint."""

    def __new__(cls, segments: bool, checkpoints: bool) -> StateIndex: ...
    def total(self, budget: Budget) -> int: ...
    def find(self, scope: bytes, tokens: Tokens) -> tuple[int, int, int | None]:
        """How many are held, the deepest position that can be restored, and its checkpoint."""

    def spans(self, scope: bytes, tokens: Tokens, start: int) -> list[tuple[int, int, int]]:
        """The segments under the held part of `tokens[start:]`, in order, each with its range."""

    def placement(self, item: int) -> tuple[bool, int, int | None, int, Tokens] | None:
        """`is_checkpoint`, `kinds`, `base`, `start` and `tokens`, as in a file's header."""

    def tokens(self, item: int) -> Tokens | None:
        """From the root to the item's end."""

    def add_segment(self, scope: bytes, tokens: Tokens, start: int) -> int | None:
        """None if it would leave a gap or add nothing."""

    def add_checkpoint(self, scope: bytes, tokens: Tokens, kinds: int) -> int | None:
        """None if its segments are missing or a checkpoint is there."""

    def set_ram_bytes(self, item: int, size_bytes: int | None) -> None: ...
    def set_disk_bytes(self, item: int, size_bytes: int | None) -> None: ...
    def remove(self, item: int) -> list[int]:
        """Remove and return the item and all that rests on it."""

    def cut(self, scope: bytes, tokens: Tokens) -> tuple[list[int], int | None]:
        """Remove every path that begins with `tokens`. Gives what went, and a shortened segment."""

    def unsaved_tokens(self, item: int) -> int:
        """How many tokens up to the item's end a restart would lose."""

    def touch(self, item: int) -> None: ...
    def mark(self, item: int, kinds: int) -> None: ...
    def settle_forks(self) -> None:
        """Say that no fork made so far replaces the branches beside it."""

    def pin(self, scope: bytes, tokens: Tokens) -> int: ...
    def unpin(self, pin: int) -> None: ...
    def victim(self, budget: Budget, incoming: int | None) -> int | None:
        """The next to go. `incoming` and its segments count as pinned."""

    def is_durable(self, item: int) -> bool:
        """Whether it is worth a file."""

    def unsaved_for(self, item: int) -> list[int]:
        """The files to write, in order, so that the item outlives a restart."""

    def unsaved(self) -> list[int]:
        """The same for all durable state, most valued first."""

    def unsaved_and_next_to_go(self, size_bytes: int) -> list[int]:
        """The same for the durable state among the next bytes that RAM would let go."""

    def superseded(self) -> list[int]:
        """Checkpoints that have a file and no longer deserve one."""

@final
class Record:
    """One generated turn."""

    @property
    def id(self) -> str: ...
    @property
    def history(self) -> bytes: ...
    @property
    def parent(self) -> str | None: ...
    @property
    def payload(self) -> bytes: ...

@final
class RecordIndex:
    def shared_with(self, id: str, tokens: Tokens) -> int:
        """How many leading `tokens` a child of that record need not hold."""

    def shared_with_others(self, id: str) -> int:
        """How many of the record's leading tokens another of its scope has too."""

    def insert(
        self,
        id: str,
        scope: bytes,
        history: bytes,
        parent: str | None,
        shared: int,
        own: Tokens,
        aliases: list[str],
        payload: bytes,
    ) -> bool:
        """False if the id is taken, or the record leans on tokens that no parent has."""

    def under(self, history: bytes) -> list[Record]: ...
    def named(self, scope: bytes, name: str) -> Record | None: ...
    def tokens(self, id: str, start: int) -> Tokens | None: ...
    def ids(self) -> list[str]:
        """Oldest first."""
    def children(self, id: str) -> int: ...
    def remove(self, id: str) -> bool:
        """False if there is no such record, or it has children."""
    def export(
        self, id: str
    ) -> tuple[bytes, bytes, str | None, int, Tokens, list[str], bytes] | None:
        """What `insert` was given after the id."""
    def shrink_to(self, bound_bytes: int) -> list[str]:
        """Evict leaves, least recently used first, and return their ids."""

@final
class Forest:
    """An LRU in which a parent outlives its children."""

    def size_bytes(self) -> int: ...
    def insert(self, parent: int | None, size_bytes: int) -> int: ...
    def touch(self, key: int) -> None: ...
    def resize(self, key: int, size_bytes: int) -> None: ...
    def is_leaf(self, key: int) -> bool: ...
    def oldest_leaf(self) -> int | None: ...
    def remove(self, key: int) -> None: ...

def json_shape(text: bytes) -> tuple[int, int]:
    """How deep the JSON is nested, and how many values its arrays and objects hold."""

@final
class DraftedReply: ...

@final
class Drafter:
    """Guesses at how replies go on, from one scope's text. `rust/drafts/mod.rs` has the rules."""

    def __new__(cls, generation_tokens: int, ends: Sequence[int]) -> Drafter: ...
    @property
    def size_bytes(self) -> int: ...
    def begin(self, prompt: Tokens, escaped: Tokens, is_alone: bool) -> DraftedReply: ...
    def propose(
        self, reply: DraftedReply, forced: Sequence[int], most: int
    ) -> tuple[list[int], list[float]]:
        """Tokens, and for each the chance that it and all before it are right."""
    def extend(self, reply: DraftedReply, tokens: Tokens) -> None: ...
    def keep(self, reply: DraftedReply, conversation: Tokens) -> None: ...

@final
class Cut:
    """Which tokens are candidates. `rust/sampling/mod.rs` has the rules."""

    @staticmethod
    def best(count: int) -> Cut: ...
    @staticmethod
    def within(distance: float) -> Cut: ...
    @staticmethod
    def nucleus(top_p: float, min_p: float) -> Cut: ...

@final
class Picker:
    """Applies one reply's biases and penalties to a row of logits, and picks the candidates."""

    def __new__(
        cls,
        biases: dict[int, float],
        last_tokens: int,
        repeat: float,
        frequency: float,
        presence: float,
    ) -> Picker: ...
    def accept(self, token: int) -> None: ...
    def pick(self, logits: Logits, cut: Cut, into: NDArray[np.uint32]) -> int:
        """Write them as `llama_token_data`, and say how many. It releases the GIL."""
