"""From what the user calls a model to a GGUF file on this machine."""

from strata.models.find import DEFAULT_MODEL, FALLBACK_MODEL, FoundModel, resolve

__all__ = ["DEFAULT_MODEL", "FALLBACK_MODEL", "FoundModel", "resolve"]
