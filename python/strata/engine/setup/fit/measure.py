"""A model's shape, from its files' headers and llama.cpp's dry runs."""

import re
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import replace

from strata.engine.setup.fit.shape import Layer, NeededMemory, Shape
from strata.engine.setup.head_file import open_head
from strata.engine.setup.options import context_options
from strata.errors import StartupError
from strata.llama.context import Context
from strata.llama.devices import HOST
from strata.llama.files import tensor_sizes
from strata.llama.projector import Projector
from strata.llama.usage import Usage, state_by_layer, usage_by_device
from strata.llama.weights import EXPERTS, Weights, tensor_rules
from strata.settings import Settings

_BLOCK = re.compile(r"blk\.(\d+)\.")
_INPUT = re.compile(r"_embd\.weight$|^token_types")
# llama.cpp leaves this table in its file if it is larger, and reads only the rows that it needs.
_LAZY, _LAZY_BYTES = "per_layer_token_embd.weight", 4 * 2**30
# Sliding windows stop growing below the first. A dry run's cells take RAM, so the last bounds it.
_MEASURED_TOKENS = (32768, 2**20)


def measure(weights: Weights, settings: Settings, least: int, most: int) -> Shape:
    """`weights` is a dry run."""
    sizes = tensor_sizes(settings.model)
    can_map = "mmap" in settings.load_mode or all(gpu.can_map for gpu in weights.gpus)
    if can_map and sizes.get(_LAZY, 0) > _LAZY_BYTES:
        del sizes[_LAZY]
    rules, pins_experts = tensor_rules(settings), False
    tensors: defaultdict[int, dict[str, int]] = defaultdict(dict)
    pinned: Counter[str] = Counter()
    output = weights.layers - 1
    # With tied embeddings, the output's GPU needs a copy of them.
    if "output.weight" not in sizes and weights.gpus:
        tensors[output]["output.weight"] = sizes.get("token_embd.weight", 0)
    for name, size in sizes.items():
        block = _BLOCK.match(name)
        if block and int(block[1]) >= weights.loaded_blocks:
            continue
        if ruled := [gpu for pattern, gpu in rules if re.search(pattern, name)]:
            pinned[ruled[0].name if ruled[0] else HOST] += size
            pins_experts |= not ruled[0] and bool(re.search(EXPERTS, name))
        elif _INPUT.search(name):
            pinned[HOST] += size
        else:
            tensors[int(block[1]) if block else output][name] = size
    if (head := settings.spec_draft_model) and head != settings.model:
        for name, size in tensor_sizes(head).items():
            if _INPUT.search(name):
                pinned[HOST] += size
            else:
                tensors[output][f"head {name}".replace("_exps", "")] = size
    if settings.mmproj:
        # One that cannot be loaded is reported with the real load.
        with suppress(StartupError), closing(Projector(weights, settings)) as projector:
            device, usage = projector.usage()
            pinned[device] += usage.total_bytes
    bend, limit = _MEASURED_TOKENS
    lengths = {min(least, limit), min(most, limit)}
    if least < bend < most or most > limit:
        lengths.add(bend)
    without_cache = replace(settings, moe_cache_mib=0)
    return Shape(
        tuple(_layer(tensors[index]) for index in range(weights.layers)),
        pinned,
        tuple(_needed(weights, without_cache, tokens) for tokens in sorted(lengths)),
        least,
        most,
        state_is_on_host=not settings.kv_offload,
        pins_experts=pins_experts,
    )


def _layer(sizes: dict[str, int]) -> Layer:
    expert_bytes = sum(size for name, size in sizes.items() if re.search(EXPERTS, name))
    return Layer(sum(sizes.values()) - expert_bytes, expert_bytes)


def _needed(weights: Weights, settings: Settings, tokens: int) -> NeededMemory:
    with closing(Context(weights, context_options(weights, settings, tokens))) as context:
        state, lines = state_by_layer(context.log_lines), context.log_lines
        if head := open_head(weights, settings, context.options):
            state[weights.layers - 1] += state_by_layer(head.context.log_lines).total()
            lines = lines + head.context.log_lines
            head.close()
    usage = usage_by_device(lines, weights.gpus)
    host = usage.pop(HOST, Usage())
    return NeededMemory(
        tokens,
        tuple(state[index] for index in range(weights.layers)),
        gpu_compute_bytes=max((gpu.compute_bytes for gpu in usage.values()), default=0),
        host_compute_bytes=host.compute_bytes,
    )
