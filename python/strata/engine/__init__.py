"""Scheduling, and moving state. It decides only how fast a prompt is served.

Thread: its own, the only one that touches the llama.cpp context.
May import: llama, store and monitor.
"""

from strata.engine.engine import Engine
from strata.engine.job import Driver, Job, Reuse
from strata.engine.setup.fit import fitted

__all__ = ["Driver", "Engine", "Job", "Reuse", "fitted"]
