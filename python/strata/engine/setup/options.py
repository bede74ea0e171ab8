"""What kind of context to make, for a model and the settings."""

from strata.engine.state.memory import SEGMENT_TOKENS, needs_shadows
from strata.errors import StartupError
from strata.llama.context import CACHE_TYPES, MAX_SEQUENCES, ContextOptions
from strata.llama.weights import Weights
from strata.settings import HEAD_TOKENS, MIB, Settings
from strata.system.machine import available_cores

MIN_CONTEXT_TOKENS = 32
# A batch of several pieces lets GPUs that share the layers work at the same time.
_GPU_BATCH_TOKENS = 2048
_CPU_BATCH_TOKENS = _PIECE_TOKENS = 512
# Without flash attention, the scores of a longer piece outgrow a CPU's caches.
_CPU_PIECE_TOKENS = 256
# Copying a range of a sequence aborts the process on these, so no check can find them out.
_WITHOUT_SEGMENTS = frozenset({"deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp"})


def known_fault_with_segments(weights: Weights) -> str | None:
    if weights.architecture in _WITHOUT_SEGMENTS:
        return f"llama.cpp cannot cut the state of {weights.architecture}"
    return None


def known_fault_with_drafts(weights: Weights) -> str | None:
    if needs_shadows(weights) and weights.window_tokens:
        return "it has both a recurrent state and a sliding window"
    return known_fault_with_segments(weights)


def head_tokens(settings: Settings) -> int:
    """The most that the head drafts for one reply."""
    if settings.spec_draft_model is None:
        return 0
    most = settings.spec_draft_n_max
    return most if settings.spec_type == "draft-mtp" else min(most, HEAD_TOKENS)


def batch_tokens(settings: Settings, on_gpu: bool) -> int:
    usual = _GPU_BATCH_TOKENS if on_gpu else _CPU_BATCH_TOKENS
    return settings.batch_size or max(usual, settings.ubatch_size or 0)


def is_quantised(cache_type: str) -> bool:
    return cache_type.startswith(("q", "iq"))


def copies_on_device(weights: Weights, settings: Settings) -> bool:
    """Whether a recurrent state is copied before a draft, which is cheap only on a local GPU."""
    is_remote = any(gpu.backend == "RPC" for gpu in weights.gpus)
    return weights.is_all_on_gpu and settings.kv_offload and not is_remote


def context_options(weights: Weights, settings: Settings, context_tokens: int) -> ContextOptions:
    if context_tokens < MIN_CONTEXT_TOKENS:
        raise StartupError(f"--ctx-size must be at least {MIN_CONTEXT_TOKENS}")
    if not 1 <= settings.parallel < MAX_SEQUENCES:
        raise StartupError(f"--parallel must be between 1 and {MAX_SEQUENCES - 1}")
    for name in (settings.cache_type_k, settings.cache_type_v):
        if name not in CACHE_TYPES:
            raise StartupError(f"unknown cache type {name}; use one of {', '.join(CACHE_TYPES)}")
    drafts = settings.spec_type != "none" and not known_fault_with_drafts(weights)
    draft_tokens = settings.spec_draft_n_max if drafts else 0
    if settings.spec_type == "draft-mtp":
        draft_tokens *= settings.parallel
    is_recurrent = bool(draft_tokens) and needs_shadows(weights)
    rollback_tokens = head_tokens(settings) if is_recurrent else 0
    # Each shadow would keep all those earlier states too.
    shadows = is_recurrent * (1 if rollback_tokens else settings.parallel)
    state_copies = 0
    if shadows and copies_on_device(weights, settings):
        shadows, state_copies = 0, settings.parallel
    sequences = settings.parallel + 1 + shadows
    cells = context_tokens + SEGMENT_TOKENS
    if cells >= 2**31:
        raise StartupError(f"--ctx-size {context_tokens} is more than llama.cpp can hold")
    flash_attention = _flash_attention(weights, settings)
    is_plain_cpu = flash_attention == "off" and not weights.gpu_layers
    piece_tokens = settings.ubatch_size or (_CPU_PIECE_TOKENS if is_plain_cpu else _PIECE_TOKENS)
    most_tokens = min(batch_tokens(settings, bool(weights.gpu_layers)), cells)
    if weights.window_tokens:
        # llama.cpp finds cells for all pieces before it computes the first. In doing so it drops
        # what has left the last one's window, also where the first still needs it.
        most_tokens = min(most_tokens, piece_tokens)
    return ContextOptions(
        cells=cells,
        sequences=sequences,
        batch_tokens=max(most_tokens, sequences),
        threads=settings.threads or available_cores(),
        batch_threads=settings.threads_batch,
        piece_tokens=max(piece_tokens, sequences),
        extra_rows=draft_tokens,
        rollback_tokens=rollback_tokens,
        shadows=shadows,
        state_copies=state_copies,
        flash_attention=flash_attention,
        cache_type_k=settings.cache_type_k,
        cache_type_v=settings.cache_type_v,
        kv_offload=settings.kv_offload,
        expert_cache_bytes=(settings.moe_cache_mib or 0) * MIB * weights.can_cache_experts,
        expert_cache_cpu_share=settings.moe_cache_cpu_share,
        rope=settings.rope,
    )


def _flash_attention(weights: Weights, settings: Settings) -> str:
    """Where llama.cpp would turn it on without its usual line in the log, this asks for it."""
    needs_it = settings.cache_type_v not in ("f32", "f16", "bf16")
    if needs_it and settings.flash_attn == "off":
        raise StartupError(f"--cache-type-v {settings.cache_type_v} needs flash attention")
    if settings.flash_attn != "auto":
        return settings.flash_attn
    if not weights.gpu_layers:
        return "on" if needs_it else "off"
    is_forced = is_quantised(settings.cache_type_v) or settings.split_mode == "tensor"
    return "on" if is_forced else "auto"
