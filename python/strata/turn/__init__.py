"""What happens to each row of logits: sampling, constraints, continuations and stop strings."""

from strata.turn.factory import TurnFactory
from strata.turn.transcript import Sampled
from strata.turn.turn import Turn

__all__ = ["Sampled", "Turn", "TurnFactory"]
