"""The cache's defaults, which follow the free memory and the size of a checkpoint."""

from dataclasses import replace

from strata.settings import MIB, Settings

# Checkpoints are spaced for a conversation of at most this length, since few fill a longer context.
TYPICAL_TOKENS = 65536
_LEAST_RAM_MIB = 256
_LEAST_SPACING_TOKENS = 2048


def sized(
    settings: Settings, free_bytes: int, checkpoint_bytes: int, context_tokens: int
) -> Settings:
    """`free_bytes` is what the model and its context have left."""
    ram_mib = settings.cache_ram_mib
    if ram_mib is None:
        ram_mib = free_bytes // 2 // MIB
    # Those of one conversation may take a quarter of the cache.
    context_tokens = min(context_tokens, TYPICAL_TOKENS)
    needed = 4 * context_tokens * checkpoint_bytes // (max(ram_mib, _LEAST_RAM_MIB) * MIB)
    needed = min(needed, context_tokens // 2)
    spacing = max(-(-needed // _LEAST_SPACING_TOKENS), 1) * _LEAST_SPACING_TOKENS
    every = settings.checkpoint_every or spacing
    return replace(settings, cache_ram_mib=ram_mib, checkpoint_every=every)
