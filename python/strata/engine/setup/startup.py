"""Making the context, and choosing how its state is saved."""

import logging
from dataclasses import astuple
from hashlib import blake2b

from strata.engine.setup.check import TOLERANCE, check_drafts, check_restores
from strata.engine.setup.head_file import open_head
from strata.engine.setup.options import (
    context_options,
    head_tokens,
    is_quantised,
    known_fault_with_drafts,
    known_fault_with_segments,
)
from strata.engine.setup.sizing import TYPICAL_TOKENS
from strata.engine.state.memory import Memory
from strata.errors import EngineError, StartupError
from strata.llama import binding
from strata.llama.context import Context
from strata.llama.model import MemoryKind, Model
from strata.settings import Rope, Settings

log = logging.getLogger(__name__)

_CHECK_PART_TOKENS = 6


def open_memory(model: Model, settings: Settings) -> Memory:
    """A context with segments if a short check shows that they work, or else whole snapshots."""
    context = Context(model.weights, context_options(model.weights, settings, model.context_tokens))
    try:
        memory, tolerance = _choose_layout(model, context, settings)
        if settings.spec_type != "none" and (fault := _fault_with_drafts(memory, model, tolerance)):
            log.warning("drafts are off, since this model's memory cannot take one back: %s", fault)
            memory.draft_tokens = 0
        if context.fault:
            raise StartupError(f"the device failed: {context.fault}")
        if memory.draft_tokens:
            _add_head(memory, model, settings)
        return memory
    except BaseException:
        context.close()
        raise


def _add_head(memory: Memory, model: Model, settings: Settings) -> None:
    try:
        head = open_head(model.weights, settings, memory.context.options)
    except StartupError as error:
        log.warning("running without the draft head: %s", error)
        return
    if head:
        memory.use_head(head, head_tokens(settings), alone=settings.spec_type == "draft-mtp")


def _choose_layout(model: Model, context: Context, settings: Settings) -> tuple[Memory, float]:
    """Also gives how far rounding may move a logit here."""
    # A recurrent model has nothing but its checkpoint.
    if settings.snapshots != "whole" and model.memory_kind is not MemoryKind.RECURRENT:
        try:
            if fault := known_fault_with_segments(model.weights):
                raise EngineError(fault)
            return _checked(Memory(model, context, whole=False), model)
        except EngineError as error:
            if context.fault:
                raise StartupError(str(error)) from error
            if settings.snapshots == "layers":
                raise StartupError(f"--snapshots layers does not work here: {error}") from error
            log.warning("saving whole snapshots, which take more time and RAM: %s", error)
    memory = Memory(model, context, whole=True)
    try:
        return _checked(memory, model) if reuses_state(settings) else (memory, TOLERANCE)
    except EngineError as error:
        message = f"this model's state cannot be restored ({error}); use --prompt-cache 0"
        raise StartupError(message) from error


def _fault_with_drafts(memory: Memory, model: Model, tolerance: float) -> str | None:
    if not memory.draft_tokens:
        return known_fault_with_drafts(model.weights)
    error = check_drafts(memory, model.vocabulary.size, _CHECK_PART_TOKENS)
    return None if error <= tolerance else f"a logit moved by {error:.3g} in the check"


def _checked(memory: Memory, model: Model) -> tuple[Memory, float]:
    findings = check_restores(memory, model.vocabulary.size, _CHECK_PART_TOKENS)
    for name in findings.failures:
        raise EngineError(f"a logit moved by {findings.errors[name]:.3g} in the {name} check")
    grows_for = memory.window_tokens or min(model.context_tokens, TYPICAL_TOKENS) // 2
    memory.checkpoint_bytes = findings.checkpoint_bytes + findings.checkpoint_growth * grows_for
    return memory, findings.tolerance


def reuses_state(settings: Settings) -> bool:
    return settings.prompt_cache != 0 and not settings.ckpt_reread


def state_fingerprint(model: Model, memory: Memory, settings: Settings) -> bytes:
    """Equal only where one process can use the state that another saved."""
    options = memory.context.options
    # LongRoPE rotates keys differently once the context exceeds the original one.
    key = f"{model.weights.architecture}.rope.scaling.original_context_length"
    original = str(settings.rope.yarn_orig_ctx or model.weights.metadata(key))
    # Stored state has this under "off". It cannot be mistaken, since those values need it on.
    is_implied = settings.flash_attn == "auto" and is_quantised(options.cache_type_v)
    attention = "off" if is_implied and model.weights.gpu_layers else memory.context.flash_attention
    parts: tuple[object, ...] = (
        model.fingerprint,
        binding.build(),
        attention,
        options.cache_type_k,
        options.cache_type_v,
        memory.layout.name,
        original.isdigit() and options.cells > int(original),
    )
    if settings.lora or settings.rope != Rope():
        parts += ([scale for _, scale in settings.lora], astuple(settings.rope))
    if memory.window_tokens:
        # State from batches of several pieces may have been computed with part of a window.
        parts += ("one piece",)
    return blake2b(repr(parts).encode(), digest_size=16).digest()
