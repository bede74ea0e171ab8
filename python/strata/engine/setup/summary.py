"""Where the model went, in words for the log and for `strata doctor`."""

from collections.abc import Iterator

from strata.engine.state.memory import Memory
from strata.llama import CPU_VARIANT, gpu_backends
from strata.llama.devices import HOST, all_gpus
from strata.llama.model import Model
from strata.llama.projector import Projector
from strata.llama.usage import Usage, usage_by_device
from strata.settings import Rope, Settings
from strata.system.gpu_advice import unused_gpu


def device_usage(model: Model, memory: Memory, projector: Projector | None) -> dict[str, Usage]:
    weights, context = model.weights, memory.context
    of_head = memory.head.log_lines if memory.head else []
    usage = usage_by_device(weights.log_lines + context.log_lines + of_head, weights.gpus)
    if projector:
        name, own = projector.usage()
        usage.setdefault(name, Usage()).weights_bytes += own.weights_bytes
        usage[name].compute_bytes += own.compute_bytes
    return usage


def device_summary(model: Model, memory: Memory, projector: Projector | None) -> dict[str, str]:
    """For each device's name."""
    usage = device_usage(model, memory, projector)
    about = {gpu.name: gpu.description for gpu in model.weights.gpus}
    about[HOST] = f"{memory.context.options.threads} threads"
    if CPU_VARIANT:
        about[HOST] += f", {CPU_VARIANT} kernels"
    order = dict.fromkeys([*about, *usage])
    return {name: f"{usage[name]} ({about.get(name, 'shared')})" for name in order if name in usage}


def advice(model: Model, settings: Settings) -> Iterator[str]:
    """`settings` are the user's own, before fitting."""
    tokens, trained = model.context_tokens, model.weights.trained_tokens
    if settings.ctx_size is None and tokens < trained:
        yield f"the context is {tokens:,} tokens of the model's {trained:,}; -c sets another"
    if 0 < trained < tokens and settings.rope == Rope():
        yield f"the context of {tokens:,} tokens is more than the model's {trained:,}"
    # The router says this once, and not at each swap.
    if not settings.is_routed:
        yield from gpu_advice(settings)


def gpu_advice(settings: Settings) -> Iterator[str]:
    wants_gpu = settings.n_gpu_layers != 0 and settings.device != ("none",)
    if wants_gpu and not all_gpus() and (unused := unused_gpu(gpu_backends())):
        yield unused
