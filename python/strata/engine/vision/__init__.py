"""Encoding images with the model's projector, and the cache of what was encoded."""
