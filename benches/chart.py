"""A tool round's time to first token against the context's length."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benches.plan import CHARTED
from benches.results import Results, Row


def draw(results: Results, path: Path) -> bool:
    """False if the run had no workload to chart."""
    rows = [row for row in results.rows if row.workload in CHARTED]
    workloads = list(dict.fromkeys(row.workload for row in rows))
    if not workloads:
        return False
    servers = list(dict.fromkeys(row.server for row in rows))
    figure = Figure(figsize=(2.5 + 4 * len(workloads), 4), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    legend: dict[str, Any] = {}
    for panel, workload in zip(panels, workloads, strict=True):
        _panel(panel, [row for row in rows if row.workload == workload], servers)
        legend |= {line.get_label(): line for line in panel.lines}
    panels[0].set_ylabel("time to first token, ms (median)")
    figure.legend(legend.values(), legend, loc="outside right upper", frameon=False)
    # Text stays text and ids stay the same, so that the file is small and diffs well.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "strata"}):
        figure.savefig(path, metadata={"Date": None})
    return True


def _panel(panel: Axes, rows: Sequence[Row], servers: Sequence[str]) -> None:
    def plot(points: dict[int, float], label: str, style: str) -> None:
        if lengths := sorted(points):
            panel.plot(lengths, [points[length] * 1000 for length in lengths], style, label=label)

    for number, server in enumerate(servers):
        own = {row.context_tokens: row.median_seconds for row in rows if row.server == server}
        plot(own, server, f"C{number % 10}o-")
    plot({row.context_tokens: row.limit.seconds for row in rows if row.limit}, "limit", "k_--")
    panel.set(title=rows[0].workload, xlabel="context, tokens", xscale="log", yscale="log")
    panel.set_xticks(sorted({row.context_tokens for row in rows}))
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_formatter(NullFormatter())
    panel.grid(alpha=0.3)
