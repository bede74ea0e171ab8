"""Logits to tokens to events: sampling, constraints, continuations and stop strings.

Thread: a turn is made on a worker, and then belongs to the engine's.
May import: dialects.
"""

from strata.decoding.factory import TurnFactory
from strata.decoding.output import Sampled
from strata.decoding.turn import Turn

__all__ = ["Sampled", "Turn", "TurnFactory"]
