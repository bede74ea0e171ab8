"""Which servers there are, and which of them run which workload at which length."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from benches.servers import Launch, LlamaServer, PythonServer, RouterServer, Server, StrataServer
from benches.speed import GPU_SHAPES, PARTS, SHAPES, SPEED_TESTS
from benches.workloads import THINKING_BUDGET_TOKENS, WORKLOADS

SHORT_TOKENS = 4000
SPEED_CONTEXT_TOKENS = 2000

CHARTED = ("faithful", "reasoning-dropped")
_DROPPED, _BUDGET = ("reasoning-dropped",), ("budget-then-edit",)
_READING = (*CHARTED, "restart", "reminder")
_COPYING, _NOT_COPYING = ("round",), ("prose", "four-agents")
_NEW, _COLD, _LOOP = ([f"{shape}-{test}" for shape in SHAPES] for test in ("new", "cold", "loop"))
_ON_GPU = [f"{shape}-{test}" for shape in GPU_SHAPES for test in ("new", "loop")]
_WITH_HEAD = [name for name in _ON_GPU if "-head-" in name]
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
        "strata": Entrant(_strata(), (*_MAIN, "misses", *_NEW, *_COLD, *_LOOP), is_default=True),
        # Beside a GPU a core is free for preparing requests.
        "strata-core-spared": Entrant(
            lambda name, at: StrataServer(name, replace(at, threads=max(at.threads - 1, 1))),
            ("thin-preparing",),
            is_default=True,
        ),
        "strata-no-drafts": Entrant(
            _strata("--spec-type", "none"), (*_NOT_COPYING, "misses"), is_default=True
        ),
        "strata-router": Entrant(RouterServer, ("swap",), is_default=True),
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
            "llama-server": llama((*_READING, *_NEW, *_COLD)),
            "llama-server-alt": llama(
                (*CHARTED, *_COPYING, "prose", "thin-new", "thin-cold"), *off
            ),
            "llama-server-ngram-mod": llama(
                (*_COPYING, "thin-loop"), *off, "--spec-type", "ngram-mod"
            ),
            "llama-server-ngram-simple": llama(
                (*_COPYING, "thin-loop"), *off, "--spec-type", "ngram-simple"
            ),
            "llama-server-alt-bs": llama(("thin-new",), *off, "-bs"),
            "llama-server-alt-bs-ngram": llama(
                ("thin-loop",), *off, "-bs", "--spec-type", "ngram-mod"
            ),
            "llama-server-router": Entrant(
                partial(RouterServer, llama_server=path), ("swap",), True
            ),
            "llama-server-ub": llama(_COLD[1:], "-ub", "2048"),
            "llama-server-bs": llama(_ON_GPU, "-bs"),
            "llama-server-bs-ngram-mod": llama(_ON_GPU, "-bs", "--spec-type", "ngram-mod"),
            "llama-server-bs-ngram-simple": llama(_ON_GPU, "-bs", "--spec-type", "ngram-simple"),
            "llama-server-bs-mtp": llama(_WITH_HEAD, "-bs", "--spec-type", "ngram-mod,draft-mtp"),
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
    # What those choices are taken from.
    parts: Sequence[str] = PARTS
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
            if self.workloads
            or (SPEED_TESTS[name].part if name in SPEED_TESTS else "cache") in self.parts
        }
        return {name: servers for name, servers in pairs.items() if servers}

    def turns(self) -> int:
        workloads = self.servers_of(WORKLOADS).items()
        timed = len(self.contexts) * sum(len(s) * WORKLOADS[name].laps for name, s in workloads)
        tests = self.servers_of(SPEED_TESTS)
        return timed + sum(len(servers) * self.laps(test) for test, servers in tests.items())

    def laps(self, speed_test: str) -> int:
        """The servers take turns, except where a test needs one that holds nothing yet."""
        return 1 if speed_test == "idle" else self.rounds * SPEED_TESTS[speed_test].laps
