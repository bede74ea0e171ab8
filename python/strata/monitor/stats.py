"""The figures that the engine and the store keep themselves."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheUsage:
    """Of all models together."""

    ram_bytes: int
    ram_budget_bytes: int
    disk_bytes: int
    disk_budget_bytes: int


@dataclass(frozen=True, slots=True)
class StoreStats(CacheUsage):
    written_bytes: int
    segments: int
    checkpoints: int
    # Segments and checkpoints given up for a budget. A move to disk does not count.
    evictions: int


@dataclass(frozen=True)
class EngineStats:
    """Read-aheads count as neither queued nor running."""

    queued: int
    running: int
    store: StoreStats
    passes: int = 0
    # Those in which llama.cpp reused its graph.
    reused_passes: int = 0
    decode_passes: int = 0
    # Strata's own time between decode passes.
    own_seconds: float = 0.0
