"""A run's results as Markdown tables and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from benches.results import Results, Row
from benches.table import as_table
from benches.targets import judge

_COLUMNS = (
    *("workload", "server", "read", "floor", "ahead", "median ms", "p95 ms"),
    *("limit ms", "x limit", "peak MiB", "written MiB"),
)


def as_json(results: Results) -> str:
    document = asdict(results) | {"targets": [asdict(verdict) for verdict in judge(results)]}
    for row, entry in zip(results.rows, document["rows"], strict=True):
        for name in ("read_tokens", "floor_tokens", "median_seconds", "p95_seconds"):
            entry[name] = getattr(row, name)
    for figure, entry in zip(results.figures, document["figures"], strict=True):
        entry["value"] = figure.value
    return json.dumps(document, indent=1) + "\n"


def as_markdown(results: Results) -> str:
    sections = {"Setup": "\n".join(f"- {key}: {value}" for key, value in results.setup.items())}
    for tokens in dict.fromkeys(row.context_tokens for row in results.rows):
        rows = [_cells(row) for row in results.rows if row.context_tokens == tokens]
        sections[f"Time to first token at {tokens:,} tokens"] = _table(_COLUMNS, rows)
    figures = sorted(results.figures, key=lambda figure: figure.name)
    sections["Speed"] = _table(
        ("measure", "server", "value"), [(f.name, f.server, f"{f.value:,.2f}") for f in figures]
    )
    sections["Side by side"] = as_table(results).rstrip()
    sections["Targets"] = _table(
        ("measure", "target", "ratio", "met"),
        [(v.subject, v.target, f"{v.ratio:.2f}", "yes" if v.met else "NO") for v in judge(results)],
    )
    sections["Not measured"] = "\n".join(f"- {failure}" for failure in results.failures)
    return _sections(sections)


def commands_as_markdown(results: Results) -> str:
    return _sections(
        {
            f"Servers for {stage}": "\n".join(f"- {name}: `{line}`" for name, line in lines.items())
            for stage, lines in results.commands.items()
        }
    )


def _sections(sections: dict[str, str]) -> str:
    return "".join(f"## {title}\n\n{body}\n\n" for title, body in sections.items() if body)


def _cells(row: Row) -> Sequence[str]:
    limit = row.limit
    return (
        row.workload,
        row.server,
        *(_number(tokens) for tokens in (row.read_tokens, row.floor_tokens, row.read_ahead_tokens)),
        *(_number(seconds, 0.001) for seconds in (row.median_seconds, row.p95_seconds)),
        f"{_number(limit.seconds, 0.001)} (fa {limit.flash})" if limit else "-",
        f"{row.median_seconds / limit.seconds:.2f}" if limit else "-",
        _number(row.peak_memory_bytes, 2**20),
        _number(row.written_bytes, 2**20, decimals=1),
    )


def _number(value: float | None, unit: float = 1, decimals: int = 0) -> str:
    return "-" if value is None else f"{value / unit:,.{decimals}f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Two columns of names and then figures, padded so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if i < 2 else ":") for i, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (f"{cell:{'<' if i < 2 else '>'}{widths[i]}}" for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows])) if rows else ""
