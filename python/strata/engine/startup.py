"""Making the context, and choosing how its state is saved."""

import logging
from hashlib import blake2b

from strata.engine.check import TOLERANCE, check_drafts, check_restores
from strata.engine.memory import SEGMENT_TOKENS, Memory, needs_shadows
from strata.errors import EngineError, StartupError
from strata.llama import binding
from strata.llama.context import CACHE_TYPES, MAX_SEQUENCES, Context, ContextOptions
from strata.llama.devices import available_cores
from strata.llama.model import MemoryKind, Model
from strata.settings import Settings

log = logging.getLogger(__name__)

MIN_CONTEXT_TOKENS = 32
_CHECK_PART_TOKENS = 6
# Without flash attention, the scores of a longer piece outgrow a CPU's caches.
_CPU_PIECE_TOKENS = 256
# Copying a range of a sequence aborts the process on these, so no check can find them out.
_WITHOUT_SEGMENTS = frozenset({"deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp"})


def open_memory(model: Model, settings: Settings) -> Memory:
    """A context with segments if a short check shows that they work, or else whole snapshots."""
    context = Context(model.weights, context_options(model, settings))
    try:
        memory = _choose_layout(model, context, settings)
        if settings.spec_type != "none" and (fault := _fault_with_drafts(memory, model)):
            log.warning("drafts are off, since this model's memory cannot take one back: %s", fault)
            memory.draft_tokens = 0
        return memory
    except BaseException:
        context.close()
        raise


def _choose_layout(model: Model, context: Context, settings: Settings) -> Memory:
    # A recurrent model has nothing but its checkpoint.
    if settings.snapshots != "whole" and model.memory_kind is not MemoryKind.RECURRENT:
        try:
            if model.architecture in _WITHOUT_SEGMENTS:
                raise EngineError(f"llama.cpp cannot cut the state of {model.architecture}")
            return _checked(Memory(model, context, whole=False), model)
        except EngineError as error:
            if settings.snapshots == "layers":
                raise StartupError(f"--snapshots layers does not work here: {error}") from error
            log.warning("saving whole snapshots, which take more time and RAM: %s", error)
    memory = Memory(model, context, whole=True)
    try:
        return _checked(memory, model) if reuses_state(settings) else memory
    except EngineError as error:
        message = f"this model's state cannot be restored ({error}); use --prompt-cache 0"
        raise StartupError(message) from error


def _known_fault_with_drafts(model: Model) -> str | None:
    if model.architecture in _WITHOUT_SEGMENTS:
        return f"llama.cpp cannot cut the state of {model.architecture}"
    if needs_shadows(model) and model.weights.window_tokens:
        return "it has both a recurrent state and a sliding window"
    return None


def _fault_with_drafts(memory: Memory, model: Model) -> str | None:
    if not memory.draft_tokens:
        return _known_fault_with_drafts(model)
    error = check_drafts(memory, model.vocabulary.size, _CHECK_PART_TOKENS).error
    return None if error <= TOLERANCE else f"a logit moved by {error:.3g} in the check"


def _checked(memory: Memory, model: Model) -> Memory:
    for trial in check_restores(memory, model.vocabulary.size, _CHECK_PART_TOKENS).failures:
        raise EngineError(f"a logit moved by {trial.error:.3g} in the {trial.name} check")
    return memory


def reuses_state(settings: Settings) -> bool:
    return settings.prompt_cache != 0 and not settings.ckpt_reread


def context_options(model: Model, settings: Settings) -> ContextOptions:
    if model.context_tokens < MIN_CONTEXT_TOKENS:
        raise StartupError(f"--ctx-size must be at least {MIN_CONTEXT_TOKENS}")
    if not 1 <= settings.parallel < MAX_SEQUENCES:
        raise StartupError(f"--parallel must be between 1 and {MAX_SEQUENCES - 1}")
    for name in (settings.cache_type_k, settings.cache_type_v):
        if name not in CACHE_TYPES:
            raise StartupError(f"unknown cache type {name}; use one of {', '.join(CACHE_TYPES)}")
    drafts = settings.spec_type != "none" and not _known_fault_with_drafts(model)
    draft_tokens = settings.spec_draft_n_max if drafts else 0
    shadows = settings.parallel if draft_tokens and needs_shadows(model) else 0
    sequences = settings.parallel + 1 + shadows
    cells = model.context_tokens + SEGMENT_TOKENS
    if cells >= 2**31:
        raise StartupError(f"--ctx-size {model.context_tokens} is more than llama.cpp can hold")
    flash_attention, piece_tokens = _flash_attention(settings), settings.ubatch_size
    if piece_tokens is None and flash_attention == "off" and not uses_gpu(settings):
        piece_tokens = _CPU_PIECE_TOKENS
    return ContextOptions(
        cells=cells,
        sequences=sequences,
        batch_tokens=max(min(settings.batch_size, cells), sequences),
        threads=settings.threads or available_cores(),
        piece_tokens=piece_tokens and max(piece_tokens, sequences),
        extra_rows=draft_tokens,
        flash_attention=flash_attention,
        cache_type_k=settings.cache_type_k,
        cache_type_v=settings.cache_type_v,
    )


def uses_gpu(settings: Settings) -> bool:
    return binding.has_gpu() and settings.n_gpu_layers != 0


def _flash_attention(settings: Settings) -> str:
    quantised = settings.cache_type_v not in ("f32", "f16", "bf16")
    if quantised and settings.flash_attn == "off":
        raise StartupError(f"--cache-type-v {settings.cache_type_v} needs flash attention")
    if settings.flash_attn != "auto" or uses_gpu(settings):
        return settings.flash_attn
    return "on" if quantised else "off"


def state_fingerprint(model: Model, memory: Memory) -> bytes:
    """Equal only where one process can use the state that another saved."""
    options = memory.context.options
    # LongRoPE rotates keys differently once the context exceeds the original one.
    original = model.weights.metadata(f"{model.architecture}.rope.scaling.original_context_length")
    parts = (
        model.fingerprint,
        binding.build(),
        options.flash_attention,
        options.cache_type_k,
        options.cache_type_v,
        memory.layout.name,
        bool(original and original.isdigit() and options.cells > int(original)),
    )
    return blake2b(repr(parts).encode(), digest_size=16).digest()
