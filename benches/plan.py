"""Which servers there are, and which of them run which workload at which length."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benches.servers import Launch, LlamaServer, PythonServer, Server, StrataServer
from benches.speed import SPEED_TESTS
from benches.workloads import THINKING_BUDGET_TOKENS, WORKLOADS

SHORT_TOKENS = 4000
LONG_TOKENS = 16000
SPEED_CONTEXT_TOKENS = 2000

CHARTED = ("faithful", "reasoning-dropped")
_FAITHFUL, _DROPPED, _BUDGET = ("faithful",), ("reasoning-dropped",), ("budget-then-edit",)
_ALL = tuple(WORKLOADS)
_APPENDING = tuple(name for name, workload in WORKLOADS.items() if workload.appends)


@dataclass(frozen=True)
class Entrant:
    """A server, and the workloads that it runs unless the user names some.

    Generating replies takes most of a run, so each runs only what it shows something about.
    """

    make: Callable[[str, Launch], Server]
    short: Sequence[str] = ()
    medium: Sequence[str] = ()
    long: Sequence[str] = ()
    speed: Sequence[str] = ()

    def workloads(self, context_tokens: int) -> Sequence[str]:
        if context_tokens <= SHORT_TOKENS:
            return self.short
        return self.medium if context_tokens < LONG_TOKENS else self.long


def _strata(*flags: str, **env: str) -> Callable[[str, Launch], Server]:
    return lambda name, launch: StrataServer(name, launch, *flags, **env)


def _main(make: Callable[[str, Launch], Server], long: Sequence[str] = CHARTED) -> Entrant:
    return Entrant(make, CHARTED, _ALL, long, tuple(SPEED_TESTS))


def local_entrants(llama_server: Path | None) -> dict[str, Entrant]:
    entrants = {
        "strata": _main(_strata(), _APPENDING),
        "strata-no-frontiers": Entrant(_strata(STRATA_FRONTIERS="0"), _DROPPED, _DROPPED),
        "strata-no-live-end": Entrant(_strata(STRATA_LIVE_CKPT_MIN="0"), medium=_BUDGET),
        # The default minimum is above this workload's thinking, and would take no checkpoint.
        "strata-live-end": Entrant(
            _strata(STRATA_LIVE_CKPT_MIN=str(THINKING_BUDGET_TOKENS - 22)), medium=_BUDGET
        ),
        "strata-flash": Entrant(_strata("--flash-attn", "on"), medium=_FAITHFUL, speed=("raw",)),
        "strata-no-reuse": Entrant(_strata("--prompt-cache", "0"), short=_FAITHFUL),
        "llama-cpp-python": Entrant(PythonServer, CHARTED, CHARTED),
    }
    if path := llama_server:
        entrants["llama-server"] = _main(
            lambda name, launch: LlamaServer(name, launch, path, launch.flash)
        )
        # The setting that is faster for a full batch can be the slower for small ones, and
        # llama-server splits its batches in its own way. So the other runs where that may tell.
        entrants["llama-server-alt"] = Entrant(
            lambda name, at: LlamaServer(name, at, path, "off" if at.flash == "on" else "on"),
            short=_FAITHFUL,
            medium=CHARTED,
            long=_FAITHFUL,
            speed=("parallel", "raw"),
        )
    return entrants


def remote_entrant(url: str, api_key: str | None, model: str) -> Entrant:
    return _main(lambda name, _: Server(name, url, api_key, model))


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: Path
    raw_model: Path
    entrants: Mapping[str, Entrant]
    contexts: Sequence[int]
    # Run by every server at every length. Empty for each entrant's own choice.
    workloads: Sequence[str] = field(default_factory=tuple)
    rounds: int = 3
    threads: int = 1
    floor_tokens: int = 64
    pause_seconds: float = 30
    measure_limit: bool = True

    def at(self, context_tokens: int) -> dict[str, list[str]]:
        """The servers of each workload at this length."""
        return self._pairs(_ALL, lambda entrant: entrant.workloads(context_tokens))

    def speed_tests(self) -> dict[str, list[str]]:
        return self._pairs(tuple(SPEED_TESTS), lambda entrant: entrant.speed)

    def turns(self) -> int:
        timed = sum(len(servers) for at in map(self.at, self.contexts) for servers in at.values())
        return timed + sum(len(s) * self.laps(test) for test, s in self.speed_tests().items())

    def laps(self, speed_test: str) -> int:
        """The servers take turns, except where a test needs one that holds nothing yet."""
        return 1 if speed_test == "idle" else self.rounds

    def _pairs(
        self, names: Sequence[str], own: Callable[[Entrant], Sequence[str]]
    ) -> dict[str, list[str]]:
        pairs = {
            name: [
                s
                for s, entrant in self.entrants.items()
                if name in (self.workloads or own(entrant))
            ]
            for name in names
        }
        return {name: servers for name, servers in pairs.items() if servers}
