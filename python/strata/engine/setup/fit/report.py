"""A fit, in words for the log."""

from strata.engine.setup.fit.choice import Fit, FreeMemory, in_ram
from strata.engine.setup.fit.shape import Shape
from strata.llama.devices import HOST
from strata.settings import MIB, Settings


def summary(chosen: Fit, shape: Shape, asked: Settings, placed: Settings) -> str:
    placement, parts = chosen.placement, [f"a context of {chosen.context_tokens:,} tokens"]
    if placed.parallel < asked.parallel:
        parts.append(f"--parallel {placed.parallel}, since the state of more does not fit")
    if placement.split:
        split = ", ".join(f"{count} on {name}" for name, count in placement.split.items())
        parts.append(f"of {len(shape.layers)} layers, {split}")
    moved = sum(bool(layer.expert_bytes) for layer in shape.layers[: placement.host_expert_layers])
    if moved:
        parts.append(f"the experts of {moved} layers in RAM")
    if placement.expert_cache_bytes:
        parts.append(f"{placement.expert_cache_bytes // MIB:,} MiB to cache experts")
    if placed.ubatch_size != asked.ubatch_size:
        parts.append(f"--ubatch-size {placed.ubatch_size}")
    return "; ".join(parts)


def shortage(one: Fit, free_memory: FreeMemory) -> str:
    free = {**free_memory.gpu_bytes, HOST: free_memory.host_bytes}
    needed = {name: usage.total_bytes for name, usage in one.usage.items()}
    needed[HOST] = sum(in_ram(one, free_memory))
    parts = (
        f"{needed[name] / MIB:,.0f} MiB of {'RAM' if name == HOST else name} "
        f"({max(size, 0) / MIB:,.0f} MiB are free)"
        for name, size in free.items()
        if needed.get(name)
    )
    return f"with a context of {one.context_tokens:,} tokens it needs {' and '.join(parts)}"
