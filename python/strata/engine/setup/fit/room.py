"""Whether a model fits beside those that other processes have loaded."""

from collections.abc import Mapping
from dataclasses import replace

from strata.engine.setup.fit.apply import choose, free_memory_of, requested_by, shape_of
from strata.engine.setup.fit.choice import FreeMemory, loss
from strata.errors import StartupError
from strata.llama import Model
from strata.llama.devices import HOST, chosen_gpus
from strata.llama.files import size_of
from strata.llama.usage import mapped_bytes
from strata.settings import MIB, Settings

# A guess at an encoder's buffers, which fitting cannot measure.
_ENCODER_BYTES = 256 * MIB


def fits_beside(settings: Settings, taken_bytes: Mapping[str, int], writes_text: bool) -> bool:
    """It does if it would be placed as well as without them. `taken_bytes` are theirs."""
    margin_mib = settings.routing.models_memory_margin
    gpus = chosen_gpus(settings)
    usual = free_memory_of(gpus, settings)
    # The margin that fitting leaves on a GPU is room enough for a small encoder.
    targets = [max(size, margin_mib) for size in settings.fit_target_mib]
    strict = replace(settings, fit_target_mib=tuple(targets) if writes_text else (margin_mib,))
    beside = replace(free_memory_of(gpus, strict), host_bytes=usual.host_bytes - margin_mib * MIB)
    if not writes_text:
        return _has_room_for_files(settings, beside)
    alone = replace(
        usual,
        gpu_bytes={name: size + taken_bytes.get(name, 0) for name, size in usual.gpu_bytes.items()},
        host_bytes=usual.host_bytes + taken_bytes.get(HOST, 0),
    )
    settings = replace(settings, spec_draft_model=None)
    try:
        shape = shape_of(settings, settings)
        fits = [choose(shape, settings, free) for free in (beside, alone)]
    except StartupError:
        # The real load says what is wrong, if anything is.
        return _has_room_for_files(settings, beside)
    wishes = requested_by(settings, usual)
    here, there = (
        (one.shortage, loss(one, wishes), one.placement.host_expert_layers) for one in fits
    )
    return here <= there


def unseen_bytes(model: Model, memory_bytes: Mapping[str, int]) -> dict[str, int]:
    """What another process takes for free: mapped weights, and all that Metal has handed out."""
    of_metal = [gpu.name for gpu in model.weights.gpus if gpu.backend == "MTL"]
    unseen = {name: memory_bytes.get(name, 0) for name in of_metal}
    return unseen | {HOST: mapped_bytes(model.weights.log_lines)}


def _has_room_for_files(settings: Settings, free: FreeMemory) -> bool:
    size_bytes = size_of(settings.model) + _ENCODER_BYTES
    is_on_gpu = free.gpu_bytes and settings.n_gpu_layers != 0
    return size_bytes <= (sum(free.gpu_bytes.values()) if is_on_gpu else free.host_bytes)
