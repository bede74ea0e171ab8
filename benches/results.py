"""What a run measured."""

from dataclasses import dataclass, field
from statistics import fmean, median

import numpy as np

from benches.limit import Limit

# Strata with no flag set, on one model or on several.
OWN = ("strata", "strata-router")
# What one lap of a speed test gives, by the name of the measure.
Figures = dict[str, float]


@dataclass(frozen=True)
class Sample:
    held_tokens: int
    floor_tokens: int
    read_tokens: int | None
    first_token_seconds: float


@dataclass
class Row:
    """One workload on one server at one context length."""

    context_tokens: int
    workload: str
    server: str
    samples: list[Sample] = field(default_factory=list)
    read_ahead_tokens: float | None = None
    peak_memory_bytes: int | None = None
    written_bytes: int | None = None
    limit: Limit | None = None

    @property
    def median_seconds(self) -> float:
        return median(sample.first_token_seconds for sample in self.samples)

    @property
    def p95_seconds(self) -> float:
        return float(np.percentile([sample.first_token_seconds for sample in self.samples], 95))

    @property
    def floor_tokens(self) -> float:
        return fmean(sample.floor_tokens for sample in self.samples)

    @property
    def read_tokens(self) -> float | None:
        counts = [sample.read_tokens for sample in self.samples if sample.read_tokens is not None]
        return fmean(counts) if counts else None


@dataclass(frozen=True)
class Figure:
    name: str
    server: str
    # By lap. One that failed is missing.
    laps: dict[int, float]

    @property
    def value(self) -> float:
        return median(self.laps.values())

    def ratios(self, other: "Figure") -> list[float]:
        """Lap by lap, since each has a text of its own and a machine's speed drifts."""
        return [self.laps[lap] / other.laps[lap] for lap in self.laps.keys() & other.laps.keys()]

    def over(self, other: "Figure") -> float:
        return median(self.ratios(other) or [float("nan")])

    def spread_over(self, other: "Figure") -> str:
        ratios = self.ratios(other)
        return f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


@dataclass
class Results:
    setup: dict[str, str]
    # Each server's command, under the name of the stage that started it.
    commands: dict[str, dict[str, str]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
