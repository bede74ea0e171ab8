"""Which servers there are, and which of them run which workload at which length."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benches.servers import Launch, LlamaServer, PythonServer, Server, StrataServer
from benches.speed import SPEED_TESTS
from benches.workloads import THINKING_BUDGET_TOKENS, WORKLOADS

SHORT_TOKENS = 4000
SPEED_CONTEXT_TOKENS = 2000

CHARTED = ("faithful", "reasoning-dropped")
_DROPPED, _BUDGET = ("reasoning-dropped",), ("budget-then-edit",)
_READING = (*CHARTED, "restart", "reminder")
_COPYING, _NOT_COPYING = ("round",), ("prose", "four-agents")
_MAIN = (*_READING, *_COPYING, *_NOT_COPYING)


@dataclass(frozen=True)
class Entrant:
    """A server, and the workloads that it runs unless the user names some.

    Generating replies takes most of a run, so each runs only what it shows something about.
    """

    make: Callable[[str, Launch], Server]
    workloads: Sequence[str]
    is_default: bool = False


def _strata(*flags: str, **env: str) -> Callable[[str, Launch], Server]:
    return lambda name, launch: StrataServer(name, launch, *flags, **env)


def local_entrants(llama_server: Path | None) -> dict[str, Entrant]:
    entrants = {
        "strata": Entrant(_strata(), (*_MAIN, "misses"), is_default=True),
        "strata-no-drafts": Entrant(
            _strata("--spec-type", "none"), (*_NOT_COPYING, "misses"), is_default=True
        ),
        "strata-no-frontiers": Entrant(_strata(STRATA_FRONTIERS="0"), _DROPPED),
        "strata-no-live-end": Entrant(_strata(STRATA_LIVE_CKPT_MIN="0"), _BUDGET),
        # The default minimum is above this workload's thinking, and would take no checkpoint.
        "strata-live-end": Entrant(
            _strata(STRATA_LIVE_CKPT_MIN=str(THINKING_BUDGET_TOKENS - 22)), _BUDGET
        ),
        "strata-flash": Entrant(_strata("--flash-attn", "on"), ("faithful", "raw")),
        "strata-no-reuse": Entrant(_strata("--prompt-cache", "0"), ("faithful",)),
        "llama-cpp-python": Entrant(PythonServer, CHARTED),
    }
    if path := llama_server:

        def llama(workloads: Sequence[str], *flags: str) -> Entrant:
            return Entrant(lambda name, at: LlamaServer(name, at, path, *flags), workloads, True)

        # On a CPU, flash attention is faster for long reads and slower for small batches.
        off = "--flash-attn", "off"
        entrants |= {
            "llama-server": llama(_READING),
            "llama-server-alt": llama((*CHARTED, *_COPYING, "prose"), *off),
            "llama-server-ngram-mod": llama(_COPYING, *off, "--spec-type", "ngram-mod"),
            "llama-server-ngram-simple": llama(_COPYING, *off, "--spec-type", "ngram-simple"),
        }
    return entrants


def remote_entrant(url: str, api_key: str | None, model: str) -> Entrant:
    return Entrant(lambda name, _: Server(name, url, api_key, model), _MAIN)


@dataclass(frozen=True, kw_only=True)
class Plan:
    # For the workloads, and for each kind of speed test. Each is fetched when first needed.
    models: Mapping[str, Callable[[], Path]]
    entrants: Mapping[str, Entrant]
    contexts: Sequence[int]
    # Run by every server at every length. Empty for each entrant's own choice.
    workloads: Sequence[str] = field(default_factory=tuple)
    rounds: int = 3
    threads: int = 1
    floor_tokens: int = 64
    pause_seconds: float = 30
    measure_limit: bool = False

    def servers_of(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each of these workloads or speed tests that any server runs."""
        pairs = {
            name: [s for s, e in self.entrants.items() if name in (self.workloads or e.workloads)]
            for name in names
        }
        return {name: servers for name, servers in pairs.items() if servers}

    def turns(self) -> int:
        timed = len(self.contexts) * sum(map(len, self.servers_of(WORKLOADS).values()))
        tests = self.servers_of(SPEED_TESTS)
        return timed + sum(len(servers) * self.laps(test) for test, servers in tests.items())

    def laps(self, speed_test: str) -> int:
        """The servers take turns, except where a test needs one that holds nothing yet."""
        return 1 if speed_test == "idle" else self.rounds * SPEED_TESTS[speed_test].laps
