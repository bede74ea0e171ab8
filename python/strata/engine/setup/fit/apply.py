"""Fills in what the user's flags leave open, and says what was chosen."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from strata.engine.setup.fit import report
from strata.engine.setup.fit.choice import (
    AMPLE_TOKENS,
    FLOOR_TOKENS,
    STEP_TOKENS,
    Fit,
    FreeMemory,
    Requested,
    Shortage,
    fit,
    loss,
)
from strata.engine.setup.fit.measure import measure
from strata.engine.setup.fit.shape import Shape
from strata.engine.setup.head_file import find_head
from strata.engine.setup.options import batch_tokens
from strata.errors import StartupError
from strata.llama.devices import HOST, Gpu, chosen_gpus
from strata.llama.files import read_header
from strata.llama.weights import Weights
from strata.settings import MIB, Settings
from strata.system import machine

log = logging.getLogger(__name__)

# For Python, the vocabulary and the requests.
_HOST_MARGIN_BYTES = 512 * MIB
# A GPU borrows the experts in RAM once for each piece, however long that is.
_LONG_PIECES = (2048, 1024)


@dataclass(frozen=True)
class _Plan:
    """A fit, and the settings that it was measured with."""

    settings: Settings
    shape: Shape
    fit: Fit
    # The lower the better.
    rank: tuple[int, ...]


def fitted(settings: Settings) -> Settings:
    return _placed(_with_head(settings), chosen_gpus(settings))


def _placed(settings: Settings, gpus: Sequence[Gpu]) -> Settings:
    if not settings.fit:
        return settings
    if gpus and (settings.split_mode in ("row", "tensor") or not all(g.total_bytes for g in gpus)):
        log.warning("not fitting: that needs --split-mode layer, and GPUs that report their memory")
        return settings
    free_memory = free_memory_of(gpus, settings)
    try:
        plan = _with_fewer_sequences(replace(settings, spec_draft_model=None), free_memory)
    except StartupError as error:
        # The real load says what is wrong, if anything is.
        log.debug("not fitting: %s", error)
        return settings
    is_open = not (settings.device or settings.override_tensor or settings.n_gpu_layers)
    if plan.fit.shortage and is_open and any(g.is_integrated and g.shares_ram for g in gpus):
        # Its weights would be a copy in the same RAM, which cannot be paged.
        return _placed(replace(settings, device=("none",)), [])
    if settings.spec_draft_model:
        plan = _with_head_beside(plan, settings, free_memory)
    plan = _with_long_pieces(plan, free_memory)
    trouble = _trouble(plan, settings, free_memory)
    if plan.fit.shortage is Shortage.RAM:
        raise StartupError(trouble)
    log.info("fit: %s", report.summary(plan.fit, plan.shape, settings, plan.settings))
    if trouble:
        log.warning("%s", trouble)
    return _applied(plan.fit, plan.settings)


def _plan(settings: Settings, free_memory: FreeMemory) -> _Plan:
    shape = shape_of(settings, settings)
    chosen = choose(shape, settings, free_memory)
    rank = chosen.shortage, *loss(chosen, requested_by(settings, free_memory))
    return _Plan(settings, shape, chosen, rank)


def _with_fewer_sequences(settings: Settings, free_memory: FreeMemory) -> _Plan:
    """Each has a window or recurrent states of its own, which can take gigabytes."""
    plans = [_plan(settings, free_memory)]
    while not settings.is_parallel_given and settings.parallel > 1 and _is_tight(plans[-1]):
        settings = replace(settings, parallel=settings.parallel // 2)
        plans.append(_plan(settings, free_memory))
    return min(plans, key=lambda plan: plan.rank)


def _is_tight(plan: _Plan) -> bool:
    chosen, placement, settings = plan.fit, plan.fit.placement, plan.settings
    ample = min(settings.fit_ctx or AMPLE_TOKENS, plan.shape.most_tokens)
    lacks_layers = bool(placement.split) and placement.gpu_layers < len(plan.shape.layers)
    lacks_room = any(chosen.trouble) or chosen.context_tokens < ample
    return lacks_room or lacks_layers or placement.host_expert_layers > 0


def _with_head_beside(plain: _Plan, settings: Settings, free_memory: FreeMemory) -> _Plan:
    try:
        plan = _with_fewer_sequences(settings, free_memory)
        with_it, without = (
            (one.rank, one.fit.placement.host_expert_layers) for one in (plan, plain)
        )
        if settings.spec_type == "auto" and with_it > without:
            raise StartupError("it does not fit beside the model; --spec-type draft-mtp makes room")
    except StartupError as error:
        return replace(plain, settings=_without_head(plain.settings, error))
    return plan


def _with_long_pieces(plan: _Plan, free_memory: FreeMemory) -> _Plan:
    settings, placement = plan.settings, plan.fit.placement
    in_ram = placement.host_expert_layers or plan.shape.pins_experts
    if settings.ubatch_size or not (free_memory.uploads and placement.gpu_layers and in_ram):
        return plan
    for piece_tokens in _LONG_PIECES:
        if piece_tokens <= batch_tokens(settings, on_gpu=True):
            other = _plan(replace(settings, ubatch_size=piece_tokens), free_memory)
            loses_cache = (
                placement.expert_cache_bytes and not other.fit.placement.expert_cache_bytes
            )
            loses_context = other.fit.context_tokens < plan.fit.context_tokens
            if not (other.rank > plan.rank or loses_context or loses_cache):
                return other
    return plan


def _trouble(plan: _Plan, asked: Settings, free_memory: FreeMemory) -> str | None:
    chosen, remedy = plan.fit, ""
    if not any(chosen.trouble):
        return None
    if chosen.shortage is Shortage.RAM:
        what, remedy = "the model does not fit", "; --fit off tries all the same"
    elif chosen.overfills_gpu:
        what = "the flags ask more of a GPU than it has"
    else:
        what = "RAM is short, so the model will be slow"
    if asked.ctx_size:
        unset = replace(plan.settings, ctx_size=None, parallel=asked.parallel)
        other = _with_fewer_sequences(unset, free_memory).fit
        if other.trouble < chosen.trouble and other.context_tokens < asked.ctx_size:
            remedy = f"; -c {other.context_tokens} fits"
    return f"{what}: {report.shortage(chosen, free_memory)}{remedy}"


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


def choose(shape: Shape, settings: Settings, free_memory: FreeMemory) -> Fit:
    requested = requested_by(settings, free_memory)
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
        trained = weights.trained_tokens or AMPLE_TOKENS
        most = settings.ctx_size or min(trained, settings.most_context_tokens or trained)
        return measure(weights, settings, settings.ctx_size or min(STEP_TOKENS, most), most)


def free_memory_of(gpus: Sequence[Gpu], settings: Settings) -> FreeMemory:
    margins = [*settings.fit_target_mib, *settings.fit_target_mib[-1:] * len(gpus)]
    free = {gpu.name: gpu.free_bytes for gpu in gpus} | {HOST: machine.free_bytes()}
    free = {name: size - settings.unseen_bytes.get(name, 0) for name, size in free.items()}
    # macOS makes room for as much as Metal offers, however little RAM it calls free.
    of_metal = (free[gpu.name] for gpu in gpus if gpu.backend == "MTL" and gpu.shares_ram)
    return FreeMemory(
        {gpu.name: free[gpu.name] - mib * MIB for gpu, mib in zip(gpus, margins, strict=False)},
        max([free[HOST] - _HOST_MARGIN_BYTES, *of_metal]),
        machine.free_swap_bytes(),
        frozenset(gpu.name for gpu in gpus if gpu.shares_ram),
        uploads=bool(gpus) and all(gpu.uploads for gpu in gpus),
    )


def requested_by(settings: Settings, free_memory: FreeMemory) -> Requested:
    gpus, cache_mib = len(free_memory.gpu_bytes), settings.moe_cache_mib
    shares = [*settings.tensor_split, *[0.0] * gpus][:gpus]
    layers = settings.n_gpu_layers
    is_open = cache_mib is None and settings.n_cpu_moe is None and not settings.override_tensor
    # Weights that are mapped cannot be pinned, which makes each miss of the cache slower.
    may_cache = is_open and free_memory.uploads and "mmap" not in settings.load_mode
    return Requested(
        ample_tokens=settings.fit_ctx or AMPLE_TOKENS,
        floor_tokens=settings.fit_ctx or FLOOR_TOKENS,
        gpu_layers=2**31 if layers is not None and layers < 0 else layers,
        host_expert_layers=settings.n_cpu_moe,
        expert_cache_bytes=None if may_cache else (cache_mib or 0) * MIB,
        shares=shares if any(shares) else None,
        may_page=settings.load_mode in ("auto", "mmap"),
    )


def _applied(chosen: Fit, settings: Settings) -> Settings:
    placement, pages = chosen.placement, chosen.shortage is Shortage.PAGES
    load_mode = settings.load_mode
    if load_mode == "auto" and pages:
        load_mode = "mmap"
    elif load_mode == "auto" and placement.expert_cache_bytes and settings.moe_cache_mib is None:
        # This pins the experts.
        load_mode = "none"
    has_no_room = not placement.gpu_layers and settings.n_gpu_layers is None
    return replace(
        settings,
        ctx_size=chosen.context_tokens,
        # Even without a layer, a GPU would be given a compute buffer.
        device=("none",) if has_no_room and not settings.override_tensor else settings.device,
        n_gpu_layers=placement.gpu_layers,
        n_cpu_moe=placement.host_expert_layers,
        tensor_split=tuple(placement.split.values()),
        moe_cache_mib=placement.expert_cache_bytes // MIB,
        batch_size=batch_tokens(settings, on_gpu=placement.gpu_layers > 0),
        load_mode=load_mode,
        # A repacked copy cannot be paged in from the file.
        repack=settings.repack and not pages,
    )
