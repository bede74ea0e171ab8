"""Where llama.cpp put its buffers. Its API tells that only in C++ types, so this reads its log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from strata.llama.devices import HOST, Gpu
from strata.settings import MIB

_BUFFER = re.compile(r": (\S+) (.+) buffer size = ([\d.]+) MiB")
_EXPERT_CACHE = re.compile(r": (\S+) (MoE cache) size = ([\d.]+) MiB")
_LAZY = re.compile(r"\(size = (\d+) MiB\) lazy read enabled")
_STATE_LAYER = re.compile(r"layer (\d+): dev = ")
_STATE_SIZE = re.compile(r": size = ([\d.]+) MiB \( ?\d+ cells")


@dataclass
class Usage:
    """Of one device. State is the KV cache and any recurrent state."""

    weights_bytes: int = 0
    state_bytes: int = 0
    compute_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.state_bytes + self.compute_bytes

    def __str__(self) -> str:
        sizes = self.weights_bytes, self.state_bytes, self.compute_bytes
        weights, state, compute = (f"{size / MIB:,.0f} MiB" for size in sizes)
        return f"weights {weights}, KV {state}, compute {compute}"


def usage_by_device(lines: Iterable[str], gpus: Sequence[Gpu]) -> dict[str, Usage]:
    usage: defaultdict[str, Usage] = defaultdict(Usage)
    matches = (_BUFFER.search(line) or _EXPERT_CACHE.search(line) for line in lines)
    for buffer, purpose, mib in (found.groups() for found in matches if found):
        device, size = usage[_device_of(buffer, gpus)], round(float(mib) * MIB)
        if purpose in ("model", "LoRA", "MoE cache"):
            device.weights_bytes += size
        elif purpose in ("KV", "RS") or purpose.endswith("state"):
            device.state_bytes += size
        else:
            device.compute_bytes += size
    return dict(usage)


def mapped_bytes(lines: Sequence[str]) -> int:
    """Without the tables of which llama.cpp reads only the rows that it needs."""
    found = filter(None, map(_BUFFER.search, lines))
    mapped = sum(float(one[3]) for one in found if one[1] == f"{HOST}_Mapped")
    lazy = sum(int(one[1]) for one in map(_LAZY.search, lines) if one)
    return round(MIB * max(mapped - lazy, 0))


def state_by_layer(lines: Iterable[str]) -> Counter[int]:
    """In bytes, also after a dry run. Each cache names its layers, and then its size."""
    sizes: Counter[int] = Counter()
    layers: list[int] = []
    for line in lines:
        if found := _STATE_LAYER.search(line):
            layers.append(int(found[1]))
        elif layers and (found := _STATE_SIZE.search(line)):
            sizes.update(dict.fromkeys(layers, round(float(found[1]) * MIB / len(layers))))
            layers = []
    return sizes


def _device_of(buffer: str, gpus: Sequence[Gpu]) -> str:
    if buffer.startswith((HOST, "AMX")) or buffer.endswith("_Host"):
        return HOST
    owners = (gpu.name for gpu in gpus if f"{buffer}_".startswith(f"{gpu.buffer_name}_"))
    return next(owners, buffer)
