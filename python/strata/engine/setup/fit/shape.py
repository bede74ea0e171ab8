"""A model as fitting sees it, and what a placement of it takes on each device."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from strata.llama.devices import HOST
from strata.llama.usage import Usage


@dataclass(frozen=True)
class Layer:
    # Without its experts.
    weights_bytes: int = 0
    expert_bytes: int = 0


@dataclass(frozen=True)
class NeededMemory:
    """What a context takes. Its compute buffers are those of the placement that was measured."""

    context_tokens: int
    # For each layer.
    state_bytes: tuple[int, ...]
    gpu_compute_bytes: int
    host_compute_bytes: int


@dataclass(frozen=True)
class Shape:
    # The last is the output.
    layers: tuple[Layer, ...]
    # Weights that stay on a device whatever is chosen, such as the input's embeddings.
    pinned_bytes: Mapping[str, int]
    # By rising length. Memory is taken to grow evenly between them, and beyond the last.
    measured: tuple[NeededMemory, ...]
    # The contexts to choose from.
    least_tokens: int
    most_tokens: int
    state_is_on_host: bool = False
    # `--override-tensor` keeps some in RAM.
    pins_experts: bool = False

    def needed(self, context_tokens: int) -> NeededMemory:
        lengths = [one.context_tokens for one in self.measured]
        index = min(bisect_left(lengths, context_tokens), len(lengths) - 1)
        low, high = self.measured[max(index - 1, 0)], self.measured[index]
        span = max(high.context_tokens - low.context_tokens, 1)

        def between(least: int, most: int) -> int:
            return least + (most - least) * (context_tokens - low.context_tokens) // span

        return NeededMemory(
            context_tokens,
            tuple(map(between, low.state_bytes, high.state_bytes)),
            between(low.gpu_compute_bytes, high.gpu_compute_bytes),
            between(low.host_compute_bytes, high.host_compute_bytes),
        )


@dataclass(frozen=True)
class Placement:
    """As llama.cpp lays them out:

    | the host's layers | the first GPU's | ... | the last GPU's, with the output |
    | experts in RAM          |
    """

    # How many layers each GPU takes.
    split: Mapping[str, int]
    host_expert_layers: int = 0
    expert_cache_bytes: int = 0

    @property
    def gpu_layers(self) -> int:
        return sum(self.split.values())


def in_proportion(layers: int, shares: Sequence[float]) -> list[int]:
    """How llama.cpp deals layers out for `--tensor-split`."""
    ends = [end / sum(shares) for end in accumulate(shares)]
    owners = [bisect_right(ends, layer / layers) for layer in range(layers)]
    return [owners.count(index) for index in range(len(shares))]


def estimate(shape: Shape, needed: NeededMemory, placement: Placement) -> dict[str, Usage]:
    usage: defaultdict[str, Usage] = defaultdict(Usage)
    for name, size in shape.pinned_bytes.items():
        usage[name if placement.gpu_layers else HOST].weights_bytes += size
    owners = _owners(shape, placement)
    for index, (layer, owner) in enumerate(zip(shape.layers, owners, strict=True)):
        experts_owner = HOST if index < placement.host_expert_layers else owner
        usage[owner].weights_bytes += layer.weights_bytes
        usage[experts_owner].weights_bytes += layer.expert_bytes
        usage[HOST if shape.state_is_on_host else owner].state_bytes += needed.state_bytes[index]
    for name, count in placement.split.items():
        if count:
            usage[name].compute_bytes = needed.gpu_compute_bytes
    for name, share in cache_shares(shape, placement).items():
        usage[name].weights_bytes += int(placement.expert_cache_bytes * share)
    usage[HOST].compute_bytes = needed.host_compute_bytes
    return dict(usage)


def cache_shares(shape: Shape, placement: Placement) -> dict[str, float]:
    """The GPUs whose layers have experts in RAM share the cache as they do the layers."""
    owners = _owners(shape, placement)
    sharing = set(owners[: placement.host_expert_layers or None]) - {HOST}
    total = sum(placement.split[name] for name in sharing)
    return {name: placement.split[name] / total for name in sharing}


def _owners(shape: Shape, placement: Placement) -> list[str]:
    owners = [name for name, count in placement.split.items() for _ in range(count)]
    return [HOST] * (len(shape.layers) - len(owners)) + owners
