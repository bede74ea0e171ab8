"""From what the user calls a model to a GGUF file on this machine.

Thread: the main one, before the server starts.
May import: llama, to quantise.
"""

from strata.models.find import DEFAULT_MODEL, FALLBACK_MODEL, FoundModel, resolve

__all__ = ["DEFAULT_MODEL", "FALLBACK_MODEL", "FoundModel", "resolve"]
