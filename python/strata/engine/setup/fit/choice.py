"""The choice itself: a pure function of a model's shape, the free memory and the user's flags.

What is given up first:
1. Context, down to the floor, if everything then fits on the GPUs.
2. Experts go to RAM, from the first layer on. Few of them are read for a token.
3. Context, down to the floor.
4. Whole layers go to RAM.
5. Context below the floor, where RAM is short too.
6. The weights in RAM are paged in from their file.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from strata.engine.setup.fit.shape import NeededMemory, Placement, Shape, estimate, in_proportion
from strata.errors import StartupError
from strata.llama.devices import HOST
from strata.llama.usage import Usage
from strata.settings import MIB

STEP_TOKENS = 4096


@dataclass(frozen=True)
class FreeMemory:
    """Free memory, less the margins."""

    gpu_bytes: Mapping[str, int]
    host_bytes: int
    swap_bytes: int = 0
    # GPUs whose memory is the host's.
    sharing: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Requested:
    """None leaves the choice open."""

    floor_tokens: int = 32768
    gpu_layers: int | None = None
    host_expert_layers: int | None = None
    shares: Sequence[float] | None = None
    may_page: bool = True


@dataclass(frozen=True)
class Fit:
    context_tokens: int
    placement: Placement
    usage: Mapping[str, Usage]
    # What the user's own flags ask of a GPU may be more than it has.
    overfills_gpu: bool = False
    pages_weights: bool = False


def fit(shape: Shape, free_memory: FreeMemory, requested: Requested) -> Fit:
    """The context is between the shape's shortest and longest. Raises if nothing can run."""
    least, most = shape.shortest.context_tokens, shape.longest.context_tokens
    floor = min(max(requested.floor_tokens, least), most)
    lengths = {floor, most, *range(least, most, STEP_TOKENS)}
    fits = [
        _best_for_gpus(shape, shape.needed(tokens), free_memory, requested) for tokens in lengths
    ]

    def loss(one: Fit) -> tuple[int, ...]:
        placement, tokens = one.placement, one.context_tokens
        if one.overfills_gpu:
            # The least may still fit within the margin.
            return 1, tokens
        shortfall = max(floor - tokens, 0)
        has_moved = placement.host_expert_layers > 0
        return 0, shortfall, -placement.gpu_layers, has_moved, -tokens

    fits.sort(key=loss)
    for one in fits:
        if sum(_in_ram(one, free_memory)) <= free_memory.host_bytes:
            return one
    # RAM that a longer context takes would be read from the disk for every token.
    paged = [one for one in fits if one.context_tokens <= floor]
    for spare_bytes in (
        free_memory.host_bytes // 2,
        free_memory.host_bytes,
        free_memory.host_bytes + free_memory.swap_bytes,
    ):
        for one in paged:
            weights_bytes, other_bytes = _in_ram(one, free_memory)
            if other_bytes + weights_bytes * (not requested.may_page) <= spare_bytes:
                return Fit(one.context_tokens, one.placement, one.usage, one.overfills_gpu, True)
    smallest = min(fits, key=lambda one: one.context_tokens)
    raise StartupError(
        f"the model does not fit: {shortage(smallest, free_memory)}; --fit off tries all the same"
    )


def is_worse(one: Fit, other: Fit, floor_tokens: int) -> bool:
    """Whether it gives up more than context above the floor."""
    return (
        one.overfills_gpu > other.overfills_gpu
        or one.pages_weights > other.pages_weights
        or one.context_tokens < min(other.context_tokens, floor_tokens)
        or one.placement.gpu_layers < other.placement.gpu_layers
        or one.placement.host_expert_layers > other.placement.host_expert_layers
    )


def shortage(one: Fit, free_memory: FreeMemory) -> str:
    free = {**free_memory.gpu_bytes, HOST: free_memory.host_bytes}
    needed = {name: usage.total_bytes for name, usage in one.usage.items()}
    needed[HOST] = sum(_in_ram(one, free_memory))
    parts = (
        f"{needed[name] / MIB:,.0f} MiB of {'RAM' if name == HOST else name} "
        f"({max(size, 0) / MIB:,.0f} MiB are free)"
        for name, size in free.items()
        if needed.get(name)
    )
    return f"with a context of {one.context_tokens:,} tokens it needs {' and '.join(parts)}"


def _in_ram(one: Fit, free_memory: FreeMemory) -> tuple[int, int]:
    """The bytes of weights, and those of all else."""
    parts = [
        usage for name, usage in one.usage.items() if name == HOST or name in free_memory.sharing
    ]
    weights_bytes = sum(usage.weights_bytes for usage in parts)
    return weights_bytes, sum(usage.total_bytes for usage in parts) - weights_bytes


def _best_for_gpus(
    shape: Shape, needed: NeededMemory, free_memory: FreeMemory, requested: Requested
) -> Fit:
    for gpu_layers, host_expert_layers in _retreats(shape, free_memory, requested):
        for counts in _splits(
            shape, needed, free_memory, requested, gpu_layers, host_expert_layers
        ):
            split = dict(zip(free_memory.gpu_bytes, counts, strict=True))
            placement = Placement(split, host_expert_layers)
            usage = estimate(shape, needed, placement)
            free = free_memory.gpu_bytes.items()
            if all(usage[name].total_bytes <= size for name, size in free if name in usage):
                return Fit(needed.context_tokens, placement, usage)
    return Fit(needed.context_tokens, placement, usage, overfills_gpu=True)


def _retreats(
    shape: Shape, free_memory: FreeMemory, requested: Requested
) -> Iterator[tuple[int, int]]:
    """Layers on the GPUs and layers with their experts in RAM, the fastest first."""
    total = len(shape.layers)
    if not free_memory.gpu_bytes or requested.gpu_layers == 0:
        yield 0, 0
        return
    with_experts = [index + 1 for index, layer in enumerate(shape.layers) if layer.expert_bytes]
    moved = (
        [0, *with_experts]
        if requested.host_expert_layers is None
        else [requested.host_expert_layers]
    )
    layers = (
        range(total, -1, -1) if requested.gpu_layers is None else [min(requested.gpu_layers, total)]
    )
    yield from ((layers[0], count) for count in moved)
    yield from ((count, moved[-1]) for count in layers[1:])


def _splits(
    shape: Shape,
    needed: NeededMemory,
    free_memory: FreeMemory,
    requested: Requested,
    layers: int,
    host_expert_layers: int,
) -> Iterator[list[int]]:
    free = [max(size, 1) for size in free_memory.gpu_bytes.values()]
    yield in_proportion(layers, requested.shares or free)
    if requested.shares or len(free) < 2:
        return
    # Layers differ in size, most of all where some have lost their experts. Fill from the end.
    counts, gpu = [0] * len(free), len(free) - 1
    left = [
        size - needed.gpu_compute_bytes - shape.pinned_bytes.get(name, 0)
        for name, size in free_memory.gpu_bytes.items()
    ]
    for index in reversed(range(len(shape.layers) - layers, len(shape.layers))):
        layer = shape.layers[index]
        size = layer.weights_bytes + layer.expert_bytes * (index >= host_expert_layers)
        size += needed.state_bytes[index] * (not shape.state_is_on_host)
        while gpu and size > left[gpu]:
            gpu -= 1
        left[gpu] -= size
        counts[gpu] += 1
    yield counts
