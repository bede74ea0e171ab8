"""Speculation: tokens that a reply is likely to go on with are evaluated in the same pass.

The sampler sees the same rows, in the same order, as without them. It goes on while its sample
equals the draft, and the rest is taken back.
"""
