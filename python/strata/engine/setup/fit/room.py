"""Whether a model fits beside those that other processes have loaded."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from strata.engine.setup.fit.apply import choose, free_memory_of, requested_by, shape_of
from strata.engine.setup.fit.choice import FreeMemory, in_ram, loss
from strata.errors import StartupError
from strata.llama import Model
from strata.llama.devices import HOST, chosen_gpus
from strata.llama.files import size_of
from strata.llama.usage import mapped_bytes
from strata.settings import MIB, Settings
from strata.store import Budgets

# A guess at an encoder's buffers, which fitting cannot measure.
_ENCODER_BYTES = 256 * MIB


def make_room(
    settings: Settings, taken_bytes: Mapping[str, int], writes_text: bool, budgets: Budgets
) -> bool:
    """Whether it fits beside the others, which first give up saved state if that is what it takes.

    It fits if it would be placed as well as without them. `taken_bytes` are theirs, without state.
    """

    def ram_left(spare_bytes: int) -> int | None:
        taken = Counter(taken_bytes) + Counter({HOST: budgets.usage().ram_bytes})
        return _ram_left(settings, taken, writes_text, spare_bytes)

    if (left_bytes := ram_left(spare_bytes := budgets.spare_ram_bytes())) is None:
        return False
    # As after the load, state may take half of what the models leave.
    if spare_bytes <= (kept_bytes := max(left_bytes, 0) // 2):
        return True
    budgets.shrink_ram(kept_bytes)
    return ram_left(0) is not None


def _ram_left(
    settings: Settings, taken_bytes: Counter[str], writes_text: bool, spare_bytes: int
) -> int | None:
    """None if it does not fit, even with `spare_bytes` of RAM more than are free."""
    margin_mib = settings.routing.models_memory_margin
    gpus = chosen_gpus(settings)
    usual = free_memory_of(gpus, settings)
    # The margin that fitting leaves on a GPU is room enough for a small encoder.
    targets = [max(size, margin_mib) for size in settings.fit_target_mib]
    strict = replace(settings, fit_target_mib=tuple(targets) if writes_text else (margin_mib,))
    host_bytes = usual.host_bytes + spare_bytes - margin_mib * MIB
    beside = replace(free_memory_of(gpus, strict), host_bytes=host_bytes)
    if not writes_text:
        return _left_by_files(settings, beside)
    alone = replace(
        usual,
        gpu_bytes={name: size + taken_bytes[name] for name, size in usual.gpu_bytes.items()},
        host_bytes=usual.host_bytes + taken_bytes[HOST],
    )
    settings = replace(settings, spec_draft_model=None)
    try:
        shape = shape_of(settings, settings)
        fits = [choose(shape, settings, free) for free in (beside, alone)]
    except StartupError:
        # The real load says what is wrong, if anything is.
        return _left_by_files(settings, beside)
    wishes = requested_by(settings, usual)
    here, there = (
        (one.shortage, loss(one, wishes), one.placement.host_expert_layers) for one in fits
    )
    return host_bytes - sum(in_ram(fits[0], beside)) if here <= there else None


def unseen_bytes(model: Model, memory_bytes: Mapping[str, int]) -> dict[str, int]:
    """What another process takes for free: mapped weights, and all that Metal has handed out."""
    of_metal = [gpu.name for gpu in model.weights.gpus if gpu.backend == "MTL"]
    unseen = {name: memory_bytes.get(name, 0) for name in of_metal}
    return unseen | {HOST: mapped_bytes(model.weights.log_lines)}


def _left_by_files(settings: Settings, free: FreeMemory) -> int | None:
    size_bytes = size_of(settings.model) + _ENCODER_BYTES
    if free.gpu_bytes and settings.n_gpu_layers != 0:
        return free.host_bytes if size_bytes <= sum(free.gpu_bytes.values()) else None
    return free.host_bytes - size_bytes if size_bytes <= free.host_bytes else None
