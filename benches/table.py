"""The table of docs/performance.md: Strata beside each peer's best setting, with the spread."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benches import writing
from benches.results import OWN, Figure, Results
from benches.speed import IDLE
from benches.workloads import WORKLOADS

_HEADER = ("Measure", "Strata", "Peer", "Peer's setting", "Strata's speed over the peer's")
_PLACE = re.compile(r"(?<=<!-- make bench -->\n).*?(?=<!-- end -->)", re.S)
_PEERS = ("llama-server", "strata-no-drafts")


@dataclass(frozen=True)
class Series:
    """One server's laps of one measure."""

    server: str
    values: dict[int, float]
    is_time: bool
    shown: str

    @property
    def speed(self) -> Figure:
        laps = {lap: 1 / value if self.is_time else value for lap, value in self.values.items()}
        return Figure("speed", self.server, laps)


def as_table(results: Results) -> str:
    rows = [row for name, series in _measures(results) for row in _compared(name, series)]
    lines = [_HEADER, ("---", "--:", "--:", "---", "--:"), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) if rows else ""


def write_table(results: Results, page: Path) -> None:
    setup = results.setup
    machine = "; ".join(setup[key] for key in ("processor", "memory", "system", "versions"))
    failures = "".join(f"- Not measured: `{line.replace('`', '')}`\n" for line in results.failures)
    text = f"\n{as_table(results)}\nMeasured on {machine}.\n{failures}\n"
    page.write_text(_PLACE.sub(lambda _: text, page.read_text()))


def _measures(results: Results) -> Iterator[tuple[str, list[Series]]]:
    for tokens, name in dict.fromkeys((r.context_tokens, r.workload) for r in results.rows):
        series = []
        for row in results.rows:
            if (row.context_tokens, row.workload) == (tokens, name):
                read = "" if row.read_tokens is None else f"{row.read_tokens:,.0f} read, "
                seconds = dict(enumerate(sample.first_token_seconds for sample in row.samples))
                series.append(
                    Series(row.server, seconds, True, f"{read}{row.median_seconds:.2f} s")
                )
        yield f"First token at {tokens:,}: {WORKLOADS[name].title}", series
    for name in dict.fromkeys(figure.name for figure in results.figures):
        title, _, unit = name.partition(", in ")
        unit = unit or {writing.ROUND: "s", IDLE: "times"}.get(name, "tokens/s")
        is_time, decimals = unit != "tokens/s", {"ms": 3, "s": 2, "%": 0}.get(unit, 1)
        figures = [figure for figure in results.figures if figure.name == name]
        yield (
            title,
            [Series(f.server, f.laps, is_time, f"{f.value:,.{decimals}f} {unit}") for f in figures],
        )


def _compared(name: str, series: Sequence[Series]) -> Iterator[tuple[str, ...]]:
    own = next((one for one in series if one.server in OWN), None)
    if len(series) == 1 and name.startswith("`"):
        yield name, series[0].shown, "", "", ""
    for peer in _PEERS:
        settings = [one for one in series if one.server.startswith(peer)]
        if own and (paired := [one for one in settings if own.speed.ratios(one.speed)]):
            # Not by its own median, which a failed lap would shift.
            best = min(paired, key=lambda one: own.speed.over(one.speed))
            spread = own.speed.spread_over(best.speed)
            yield name, own.shown, best.shown, f"`{best.server}`", spread
