"""The text that drafts come from: an index in the Rust core for each scope, bounded in bytes."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from strata._core import Drafter
from strata.settings import MIB
from strata.tokens import Tokens, packed

if TYPE_CHECKING:
    from strata.engine.job import Job

# A scope keeps between one and two times as many.
GENERATION_TOKENS = 1_000_000
# For all scopes, of which clients can make up any number.
MAX_BYTES = 256 * MIB
MAX_SCOPES = 256


class Source:
    """Proposes for one reply."""

    def __init__(self, drafter: Drafter, job: "Job") -> None:
        self._drafter, self._job = drafter, job
        is_alone = job.is_seeded or not job.save_state
        self._reply = drafter.begin(packed(job.prompt), packed(job.escaped), is_alone)
        self._known_tokens = len(job.prompt)

    def propose(
        self, tokens: Tokens, forced: Sequence[int], most: int
    ) -> tuple[list[int], list[float]]:
        """`tokens` are the prompt and the reply so far."""
        self._learn(tokens)
        return self._drafter.propose(self._reply, forced, most)

    def end(self, tokens: Tokens) -> None:
        if self._job.save_state:
            self._learn(tokens)
            self._drafter.keep(self._reply, tokens)

    def _learn(self, tokens: Tokens) -> None:
        self._drafter.extend(self._reply, tokens[self._known_tokens :])
        self._known_tokens = len(tokens)


class Sources:
    def __init__(self, end_tokens: Collection[int]) -> None:
        self._ends = list(end_tokens)
        # The least recently used comes first.
        self._drafters: dict[bytes, Drafter] = {}

    @property
    def size_bytes(self) -> int:
        return sum(drafter.size_bytes for drafter in self._drafters.values())

    def forget(self, scope: bytes) -> None:
        self._drafters.pop(scope, None)

    def begin(self, job: "Job") -> Source:
        drafters = self._drafters
        drafter = drafters.pop(job.scope, None) or Drafter(GENERATION_TOKENS, self._ends)
        drafters[job.scope] = drafter
        source = Source(drafter, job)
        while len(drafters) > MAX_SCOPES or (len(drafters) > 1 and self.size_bytes > MAX_BYTES):
            del drafters[next(iter(drafters))]
        return source
