"""Fills in what the user's flags leave open, and says what was chosen."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from strata.engine.setup.fit.choice import (
    STEP_TOKENS,
    Fit,
    FreeMemory,
    Requested,
    fit,
    is_worse,
    shortage,
)
from strata.engine.setup.fit.measure import measure
from strata.engine.setup.fit.shape import Shape
from strata.engine.setup.head_file import find_head
from strata.errors import StartupError
from strata.llama.devices import Gpu, chosen_gpus
from strata.llama.files import read_header
from strata.llama.model import default_context
from strata.llama.weights import Weights
from strata.settings import MIB, Settings
from strata.system import machine

log = logging.getLogger(__name__)

# For Python, the vocabulary and the requests.
_HOST_MARGIN_BYTES = 512 * MIB


def fitted(settings: Settings) -> Settings:
    return _placed(_with_head(settings), chosen_gpus(settings))


def _placed(settings: Settings, gpus: Sequence[Gpu]) -> Settings:
    if not settings.fit:
        return settings
    if gpus and (settings.split_mode in ("row", "tensor") or not all(g.total_bytes for g in gpus)):
        log.warning("not fitting: that needs --split-mode layer, and GPUs that report their memory")
        return settings
    free_memory = free_memory_of(gpus, settings)
    plain = replace(settings, spec_draft_model=None)
    try:
        shape = shape_of(plain, plain)
    except StartupError as error:
        # The real load says what is wrong, if anything is.
        log.debug("not fitting: %s", error)
        return settings
    chosen = choose(shape, plain, free_memory)
    is_open = not (settings.device or settings.override_tensor or settings.n_gpu_layers)
    if chosen.pages_weights and is_open and any(g.is_integrated and g.shares_ram for g in gpus):
        # Its weights would be a copy in the same RAM, which cannot be paged.
        return _placed(replace(settings, device=("none",)), [])
    if settings.spec_draft_model:
        try:
            chosen = _choose_with_head(settings, free_memory, chosen)
        except StartupError as error:
            settings = _without_head(settings, error)
    log.info("fit: %s", _summary(chosen, shape, bool(gpus)))
    if chosen.overfills_gpu:
        log.warning("the flags ask more of a GPU than it has: %s", shortage(chosen, free_memory))
    elif chosen.pages_weights:
        log.warning("RAM is short, so the model will be slow: %s", shortage(chosen, free_memory))
    return _applied(chosen, settings)


def _with_head(settings: Settings) -> Settings:
    if settings.spec_type == "none" or not settings.spec_draft_n_max:
        return replace(settings, spec_draft_model=None)
    try:
        read_header(settings.model)
    except StartupError:
        # The real load says what is wrong.
        return settings
    try:
        return replace(settings, spec_draft_model=find_head(settings))
    except StartupError as error:
        return _without_head(settings, error)


def _without_head(settings: Settings, reason: StartupError) -> Settings:
    log.warning("running without the draft head: %s", reason)
    return replace(settings, spec_draft_model=None, spec_type="auto")


def _choose_with_head(settings: Settings, free_memory: FreeMemory, plain: Fit) -> Fit:
    chosen = choose(shape_of(settings, settings), settings, free_memory)
    if settings.spec_type == "auto" and is_worse(chosen, plain, settings.fit_ctx):
        raise StartupError("it does not fit beside the model; --spec-type draft-mtp makes room")
    return chosen


def choose(shape: Shape, settings: Settings, free_memory: FreeMemory) -> Fit:
    requested = _requested(settings, len(free_memory.gpu_bytes))
    first = fit(shape, free_memory, requested)
    layers, host_expert_layers = first.placement.gpu_layers, first.placement.host_expert_layers
    if not layers or (layers == len(shape.layers) and not host_expert_layers):
        return first
    # With weights in RAM the compute buffers change: for a long batch, a GPU borrows them.
    return fit(shape_of(settings, _applied(first, settings)), free_memory, requested)


def shape_of(settings: Settings, placed: Settings) -> Shape:
    """For the contexts that `settings` allow, with the layers where `placed` has them."""
    with closing(Weights(placed, dry_run=True)) as weights:
        if not weights.is_causal:
            raise StartupError("it is not a causal language model")
        longest = settings.ctx_size or default_context(weights)
        return measure(weights, settings, settings.ctx_size or min(STEP_TOKENS, longest), longest)


def free_memory_of(gpus: Sequence[Gpu], settings: Settings) -> FreeMemory:
    margins = [*settings.fit_target_mib, *settings.fit_target_mib[-1:] * len(gpus)]
    return FreeMemory(
        {
            gpu.name: gpu.free_bytes - margin * MIB
            for gpu, margin in zip(gpus, margins, strict=False)
        },
        machine.free_bytes() - _HOST_MARGIN_BYTES,
        machine.free_swap_bytes(),
        frozenset(gpu.name for gpu in gpus if gpu.shares_ram),
    )


def _requested(settings: Settings, gpus: int) -> Requested:
    shares = [*settings.tensor_split, *[0.0] * gpus][:gpus]
    layers = settings.n_gpu_layers
    return Requested(
        floor_tokens=settings.fit_ctx,
        gpu_layers=2**31 if layers is not None and layers < 0 else layers,
        host_expert_layers=settings.n_cpu_moe,
        shares=shares if any(shares) else None,
        may_page=settings.load_mode in ("auto", "mmap"),
    )


def _applied(chosen: Fit, settings: Settings) -> Settings:
    placement = chosen.placement
    has_no_room = not placement.gpu_layers and settings.n_gpu_layers is None
    return replace(
        settings,
        ctx_size=chosen.context_tokens,
        # Even without a layer, a GPU would be given a compute buffer.
        device=("none",) if has_no_room and not settings.override_tensor else settings.device,
        n_gpu_layers=placement.gpu_layers,
        n_cpu_moe=placement.host_expert_layers,
        tensor_split=tuple(placement.split.values()),
        load_mode="mmap"
        if chosen.pages_weights and settings.load_mode == "auto"
        else settings.load_mode,
        # A repacked copy cannot be paged in from the file.
        repack=settings.repack and not chosen.pages_weights,
    )


def _summary(chosen: Fit, shape: Shape, has_gpus: bool) -> str:
    placement, parts = chosen.placement, [f"a context of {chosen.context_tokens:,} tokens"]
    if has_gpus:
        split = ", ".join(f"{count} on {name}" for name, count in placement.split.items())
        parts.append(f"of {len(shape.layers)} layers, {split}")
    moved = sum(bool(layer.expert_bytes) for layer in shape.layers[: placement.host_expert_layers])
    if moved:
        parts.append(f"the experts of {moved} layers in RAM")
    return "; ".join(parts)
