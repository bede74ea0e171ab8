"""Restore, read the rest, sample, save: decides only how fast a prompt is served."""

from strata.engine.engine import Engine, EngineStats
from strata.engine.job import Driver, Job, Reuse, Step

__all__ = [
    "Driver",
    "Engine",
    "EngineStats",
    "Job",
    "Reuse",
    "Step",
]
