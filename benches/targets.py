"""Strata's performance targets, each against what one run measured."""

from collections.abc import Iterator
from dataclasses import dataclass

from benches import short_passes as short
from benches.plan import SHORT_TOKENS
from benches.results import OWN, Results, Row
from benches.speed import DECODE, IDLE, PARALLEL, PREFILL
from benches.workloads import WORKLOADS
from benches.writing import FOUR_AGENTS, MISSES, PROSE, READ, REWRITE, ROUND

# Of its settings, the better result counts.
RIVAL = "llama-server"
NEAR_RATIO, NEAR_SECONDS = 1.15, 0.005
TIMES_FASTER = {
    "faithful": 1,
    "reasoning-dropped": 3,
    "keys-sorted": 3,
    "reminder": 10,
    "next-turn-paused": 10,
    "restart": 10,
    "swap": 5,
}
_THIN = "`thin`, "
_NEW_TEXTS = [_THIN + n + k for n in (short.NEW_TEXT, short.FOUR) for k in ("", short.TOP_K_0)]
_TIMES = {ROUND: 1.4, _THIN + short.ROUND: 1.5}
SPEED_SHARE = {PREFILL: 0.95, DECODE: 0.95, PARALLEL: 0.9, REWRITE: 1.5, PROSE: 0.97, READ: 0.97}
SPEED_SHARE |= _TIMES | dict.fromkeys(_NEW_TEXTS, 1.0)
MOST = {IDLE: 1.1} | {
    name + short.OWN_TIME: 0.4 if short.FOUR in name else 0.15 for name in _NEW_TEXTS
}
LEAST = {_THIN + short.PREPARING: 80}
# With drafts, against none.
DRAFTS_SHARE = 0.97


@dataclass(frozen=True)
class Verdict:
    subject: str
    target: str
    ratio: float
    met: bool


def judge(results: Results) -> list[Verdict]:
    # At a short context there is too little to read again for the ratios to mean much.
    rows = [r for r in results.rows if r.server in OWN and r.context_tokens > SHORT_TOKENS]
    return [
        *(
            _near(row, "the limit", row.limit.seconds)
            for row in rows
            if row.limit and WORKLOADS[row.workload].appends
        ),
        *(verdict for row in rows for verdict in _against_rival(results, row)),
        *_speeds(results),
    ]


def _subject(row: Row) -> str:
    return f"{row.workload}, {row.context_tokens:,} tokens"


def _near(row: Row, what: str, seconds: float) -> Verdict:
    target = f"at most {NEAR_RATIO} x {what} + {NEAR_SECONDS * 1000:.0f} ms"
    met = row.median_seconds <= NEAR_RATIO * seconds + NEAR_SECONDS
    return Verdict(_subject(row), target, row.median_seconds / seconds, met)


def _against_rival(results: Results, row: Row) -> Iterator[Verdict]:
    rivals = [
        other.median_seconds
        for other in results.rows
        if other.server.startswith(RIVAL) and _subject(other) == _subject(row)
    ]
    if rivals and (times := TIMES_FASTER.get(row.workload)):
        ratio = min(rivals) / row.median_seconds
        yield Verdict(_subject(row), f"{times} x faster than llama-server", ratio, ratio >= times)


def _speeds(results: Results) -> Iterator[Verdict]:
    for own in (figure for figure in results.figures if figure.server.startswith("strata")):
        others = {f.server: f for f in results.figures if f.name == own.name}
        rivals = [figure for server, figure in others.items() if server.startswith(RIVAL)]
        if most := MOST.get(own.name):
            yield Verdict(own.name, f"at most {most}", own.value, own.value <= most)
        if least := LEAST.get(own.name):
            yield Verdict(own.name, f"at least {least}", own.value, own.value >= least)
        if own.server != "strata":
            continue
        if own.name in (PROSE, FOUR_AGENTS, MISSES) and "strata-no-drafts" in others:
            ratio = own.over(others["strata-no-drafts"])
            target = f"at least {DRAFTS_SHARE} x its own without drafts"
            yield Verdict(own.name, target, ratio, ratio >= DRAFTS_SHARE)
        if rivals and (share := SPEED_SHARE.get(own.name)):
            ratio = min(f.over(own) if own.name in _TIMES else own.over(f) for f in rivals)
            yield Verdict(
                own.name, f"at least {share} x llama-server's speed", ratio, ratio >= share
            )
