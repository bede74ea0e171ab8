"""Choosing the context, and what goes on which device, from the memory that is free.

Thread: the main one, before the model is loaded.
May import: llama, the budgets for state, and the engine's choice of a context's options.
"""

from strata.engine.setup.fit.apply import fitted

__all__ = ["fitted"]
