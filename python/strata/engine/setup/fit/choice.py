"""The choice itself: a pure function of a model's shape, the free memory and the user's flags.

What is given up first:
1. Context, down to what is ample.
2. Experts go to RAM, from the first layer on. Few of them are read for a token.
3. Context, down to the floor.
4. Whole layers go to RAM.
5. Context below the floor, where RAM is short too.
6. The weights in RAM are paged in from their file.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from strata.engine.setup.fit.shape import (
    NeededMemory,
    Placement,
    Shape,
    cache_shares,
    estimate,
    in_proportion,
)
from strata.llama.devices import HOST
from strata.llama.usage import Usage
from strata.settings import MIB

STEP_TOKENS = 4096
AMPLE_TOKENS = 65536
# Below this, Claude Code compacts from its first turn.
FLOOR_TOKENS = 49152
# These three are judged from how llama.cpp's cache of experts works, and were not measured.
# It adds a lookup to every layer, which a few layers on the CPU do not outweigh.
_LEAST_MOVED_SHARE = 1 / 4
# A miss is an upload, which is slower than the CPU, so most must be hits.
_LEAST_CACHED_SHARE = 1 / 8
# All experts are then pinned, and the system cannot take that RAM back.
_MOST_PINNED_SHARE = 3 / 4

# The layers on the GPUs, and those with their experts in RAM.
_Retreat = tuple[int, int]


@dataclass(frozen=True)
class FreeMemory:
    """Free memory, less the margins."""

    gpu_bytes: Mapping[str, int]
    host_bytes: int
    swap_bytes: int = 0
    # GPUs whose memory is the host's.
    sharing: frozenset[str] = frozenset()
    # They all fetch weights from RAM over a link of their own.
    uploads: bool = False


@dataclass(frozen=True)
class Requested:
    """None leaves the choice open."""

    ample_tokens: int = AMPLE_TOKENS
    floor_tokens: int = FLOOR_TOKENS
    gpu_layers: int | None = None
    host_expert_layers: int | None = None
    expert_cache_bytes: int | None = 0
    shares: Sequence[float] | None = None
    may_page: bool = True


class Shortage(IntEnum):
    NONE = 0
    # The weights in RAM are paged in from their file.
    PAGES = 1
    RAM = 2


@dataclass(frozen=True)
class Fit:
    context_tokens: int
    placement: Placement
    usage: Mapping[str, Usage]
    # What the user's own flags ask of a GPU may be more than it has.
    overfills_gpu: bool = False
    shortage: Shortage = Shortage.NONE

    @property
    def trouble(self) -> tuple[Shortage, bool]:
        return self.shortage, self.overfills_gpu


def fit(shape: Shape, free_memory: FreeMemory, requested: Requested) -> Fit:
    least = shape.least_tokens
    ample, floor = (
        min(max(tokens, least), shape.most_tokens)
        for tokens in (requested.ample_tokens, requested.floor_tokens)
    )
    search = _Search(shape, free_memory, requested)
    retreats = list(search.retreats())
    if longer := search.longest(ample, retreats[0]):
        return longer
    lengths = {floor, ample, *range(least, ample, STEP_TOKENS)}
    fits = [search.best_for_gpus(tokens, retreats) for tokens in lengths]
    # If all overfill a GPU, the shortest may still fit within the margin.
    fits.sort(
        key=lambda one: (1, one.context_tokens) if one.overfills_gpu else loss(one, requested)
    )
    for one in fits:
        if sum(in_ram(one, free_memory)) <= free_memory.host_bytes:
            return search.with_expert_cache(one) or one
    # RAM that a longer context takes would be read from the disk for every token.
    paged = [one for one in fits if one.context_tokens <= floor]
    for spare_bytes in (
        free_memory.host_bytes // 2,
        free_memory.host_bytes,
        free_memory.host_bytes + free_memory.swap_bytes,
    ):
        for one in paged:
            weights_bytes, other_bytes = in_ram(one, free_memory)
            if other_bytes + weights_bytes * (not requested.may_page) <= spare_bytes:
                return replace(one, shortage=Shortage.PAGES)
    return replace(min(fits, key=lambda one: one.context_tokens), shortage=Shortage.RAM)


def loss(one: Fit, requested: Requested) -> tuple[int, ...]:
    """The lower the better. Context beyond what is ample does not count, nor how many experts."""
    return (
        one.overfills_gpu,
        -min(one.context_tokens, requested.floor_tokens),
        -one.placement.gpu_layers,
        -min(one.context_tokens, requested.ample_tokens),
        one.placement.host_expert_layers > 0,
    )


def in_ram(one: Fit, free_memory: FreeMemory) -> tuple[int, int]:
    """The bytes of weights, and those of all else."""
    parts = [
        usage for name, usage in one.usage.items() if name == HOST or name in free_memory.sharing
    ]
    weights_bytes = sum(usage.weights_bytes for usage in parts)
    return weights_bytes, sum(usage.total_bytes for usage in parts) - weights_bytes


@dataclass(frozen=True)
class _Search:
    shape: Shape
    free: FreeMemory
    requested: Requested

    def retreats(self) -> Iterator[_Retreat]:
        """The fastest first."""
        total, asked = len(self.shape.layers), self.requested
        if not self.free.gpu_bytes or asked.gpu_layers == 0:
            yield 0, 0
            return
        moved = [0, *(n for n, layer in enumerate(self.shape.layers, 1) if layer.expert_bytes)]
        if asked.host_expert_layers is not None:
            moved = [asked.host_expert_layers]
        most = total if asked.gpu_layers is None else min(asked.gpu_layers, total)
        yield from ((most, count) for count in moved)
        if asked.gpu_layers is None:
            yield from ((count, moved[-1]) for count in reversed(range(total)))

    def longest(self, ample: int, retreat: _Retreat) -> Fit | None:
        """With more than ample context. It leaves as much RAM as it takes, for saved state."""

        def is_too_long(tokens: int) -> bool:
            weights_bytes, other_bytes = in_ram(one := self._placed(tokens, retreat), self.free)
            return one.overfills_gpu or weights_bytes + 2 * other_bytes > self.free.host_bytes

        most = self.shape.most_tokens
        lengths = [*range(ample + STEP_TOKENS, most, STEP_TOKENS), most]
        count = bisect_left(lengths, True, key=is_too_long)
        return self._placed(lengths[count - 1], retreat) if count else None

    def best_for_gpus(self, tokens: int, retreats: Sequence[_Retreat]) -> Fit:
        def fits(retreat: _Retreat) -> bool:
            return not self._placed(tokens, retreat).overfills_gpu

        # The first has no cache of experts, so it may take less than the next.
        last = 0 if fits(retreats[0]) else len(retreats) - 1
        return self._placed(tokens, retreats[bisect_left(retreats, True, hi=last, key=fits)])

    def with_expert_cache(self, one: Fit) -> Fit | None:
        """All experts in RAM, and the room that some had on the GPUs for whichever are in use."""
        shape, tokens = self.shape, one.context_tokens
        sizes = [layer.expert_bytes for layer in shape.layers]
        moved_bytes = sum(sizes[: one.placement.host_expert_layers])
        is_open = self.requested.expert_cache_bytes is None
        if not is_open or moved_bytes <= _LEAST_MOVED_SHARE * sum(sizes):
            return None
        bare = self._placed(tokens, (len(sizes), len(sizes) - 1))
        room = min(
            (self.free.gpu_bytes[name] - bare.usage[name].total_bytes) / share
            for name, share in cache_shares(shape, bare.placement).items()
        )
        is_short = sum(in_ram(bare, self.free)) > _MOST_PINNED_SHARE * self.free.host_bytes
        is_small = room < _LEAST_CACHED_SHARE * sum(sizes)
        if is_short or is_small or one.placement.gpu_layers < len(sizes):
            return None
        placement = replace(bare.placement, expert_cache_bytes=int(room) // MIB * MIB)
        return Fit(tokens, placement, estimate(shape, shape.needed(tokens), placement))

    def _placed(self, tokens: int, retreat: _Retreat) -> Fit:
        gpu_layers, host_expert_layers = retreat
        needed, free = self.shape.needed(tokens), self.free.gpu_bytes
        has_cache = gpu_layers and (host_expert_layers or self.shape.pins_experts)
        cache_bytes = (self.requested.expert_cache_bytes or 0) if has_cache else 0
        for counts in self._splits(needed, *retreat):
            split = dict(zip(free, counts, strict=True))
            placement = Placement(split, host_expert_layers, cache_bytes)
            usage = estimate(self.shape, needed, placement)
            if all(usage[name].total_bytes <= free[name] for name in free if name in usage):
                return Fit(tokens, placement, usage)
        return Fit(tokens, placement, usage, overfills_gpu=True)

    def _splits(self, needed: NeededMemory, layers: int, moved: int) -> Iterator[list[int]]:
        shape, free, shares = self.shape, self.free.gpu_bytes, self.requested.shares
        yield in_proportion(layers, shares or [max(size, 1) for size in free.values()])
        if shares or len(free) < 2:
            return
        # Layers differ in size, most of all where some have lost their experts. Fill from the end.
        counts, gpu = [0] * len(free), len(free) - 1
        left = [
            size - needed.gpu_compute_bytes - shape.pinned_bytes.get(name, 0)
            for name, size in free.items()
        ]
        for index in reversed(range(len(shape.layers) - layers, len(shape.layers))):
            layer = shape.layers[index]
            size = layer.weights_bytes + layer.expert_bytes * (index >= moved)
            size += needed.state_bytes[index] * (not shape.state_is_on_host)
            while gpu and size > left[gpu]:
                gpu -= 1
            left[gpu] -= size
            counts[gpu] += 1
        yield counts
