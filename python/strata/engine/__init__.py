"""Restore, read the rest, sample, save: decides only how fast a prompt is served."""

from strata.engine.engine import Engine, EngineStats
from strata.engine.job import Driver, Job, Reuse, Step
from strata.engine.model import Model
from strata.engine.sampler import Sampler
from strata.engine.vocabulary import load_vocabulary

__all__ = [
    "Driver",
    "Engine",
    "EngineStats",
    "Job",
    "Model",
    "Reuse",
    "Sampler",
    "Step",
    "load_vocabulary",
]
