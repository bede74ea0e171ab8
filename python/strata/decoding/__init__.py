"""What happens to each row of logits: sampling, constraints, continuations and stop strings."""

from strata.decoding.factory import TurnFactory
from strata.decoding.output import Sampled
from strata.decoding.turn import Turn

__all__ = ["Sampled", "Turn", "TurnFactory"]
