"""Logits to tokens to events: sampling, constraints, continuations and stop strings.

Thread: a decoder is made on a worker, and then belongs to the engine's.
May import: dialects.
"""

from strata.decoding.decoder import ReplyDecoder
from strata.decoding.factory import DecoderFactory
from strata.decoding.output import Sampled

__all__ = ["DecoderFactory", "ReplyDecoder", "Sampled"]
