"""What Strata makes of a model, and whether its state restores correctly."""

import asyncio
import logging
from contextlib import closing

from strata.cli.doctor.output import conclude, show
from strata.cli.doctor.tool_call import try_tool_call
from strata.engine import fitted
from strata.engine.setup.check import check_drafts, check_restores
from strata.engine.setup.projector import open_projector
from strata.engine.setup.startup import open_memory
from strata.engine.setup.summary import advice, device_summary
from strata.engine.state.memory import SEGMENT_TOKENS, Memory
from strata.errors import StartupError
from strata.llama import Model
from strata.llama.files import Purpose, purpose_of
from strata.monitor import Monitor
from strata.request import Scope
from strata.service.pooling import PoolingRequest, PoolingService
from strata.settings import Settings
from strata.store import Layout
from strata.template import load_format

log = logging.getLogger(__name__)

_PART_TOKENS = 128
_TAKE_BACK = "take back"
# In the words of `--snapshots`.
_LAYOUTS = {
    Layout.SEGMENTS: "layers",
    Layout.SEGMENTS_AND_CHECKPOINTS: "layers and checkpoints",
    Layout.WHOLE: "whole snapshots",
}


def check_model(settings: Settings) -> None:
    purpose = purpose_of(settings.model, settings.embeddings, settings.pooling)
    if purpose.kind != "chat":
        return _check_pooling(settings, purpose)
    log.info("step 1 of 3: loading %s", settings.model)
    placed = fitted(settings)
    with closing(Model(placed)) as model:
        show("model", f"{settings.model.name} ({model.weights.architecture})")
        show("memory", model.memory_kind.value)
        given = settings.chat_template or settings.chat_template_file
        has_template = bool(model.chat_template or given)
        faults = _check_template(model, settings) if has_template else []
        with closing(open_memory(model, placed)) as memory:
            _show_placement(model, memory, settings)
            log.info("step 2 of 3: comparing restored state with an uninterrupted run")
            faults += _check_state(model, memory)
    calling = "and with no chat template it serves only raw prompts and infill"
    if has_template and not faults:
        log.info("step 3 of 3: asking for a tool call")
        calling = try_tool_call(placed)
    return conclude(faults, f"cached state gives the right logits, {calling}")


def _check_pooling(settings: Settings, purpose: Purpose) -> None:
    with closing(PoolingService(settings, Monitor(), purpose)) as service:
        show("model", f"{settings.model.name} ({service.model.weights.architecture})")
        show("pooling", purpose.pooling)
        show("context", f"{service.context_tokens:,} tokens")
        request = PoolingRequest({"input": ["Hello"]}, Scope(), "doctor")
        asyncio.run(service.pool(request, asyncio.run(service.tokenize(request))))
    conclude([], f"this {purpose.kind} model answers, and has no cached state to check")


def _check_template(model: Model, settings: Settings) -> list[str]:
    try:
        chat_format = load_format(model.vocabulary, model.chat_template, settings)
    except StartupError as error:
        # The state can be checked all the same.
        show("dialect", f"none: {error}")
        return [str(error)]
    show("dialect", chat_format.dialect.name)
    show("tools listed by", "the template" if chat_format.traits.lists_tools else "Strata")
    if chat_format.warning:
        show("warning", chat_format.warning)
    return []


def _show_placement(model: Model, memory: Memory, settings: Settings) -> None:
    show("state", _LAYOUTS[memory.layout])
    show("drafts", f"up to {memory.draft_tokens} tokens" if memory.draft_tokens else "off")
    show("draft head", f"up to {memory.head_tokens} tokens" if memory.head else "none")
    show("flash attention", memory.context.flash_attention)
    show("context", f"{model.context_tokens:,} tokens")
    projector = open_projector(model.weights, settings, memory.context.options.computed_tokens)
    show("images", settings.mmproj.name if projector and settings.mmproj else "no projector")
    for name, text in device_summary(model, memory, projector).items():
        show(name, text)
    if projector:
        projector.close()
    for line in advice(model, settings):
        show("note", line)


def _check_state(model: Model, memory: Memory) -> list[str]:
    # Going back further than the window is what a sliding-window model gets wrong.
    wanted = max(_PART_TOKENS, memory.window_tokens + 1)
    part_tokens = min(wanted, SEGMENT_TOKENS, model.context_tokens // 2 - 2)
    findings = check_restores(memory, model.vocabulary.size, part_tokens)
    if memory.draft_tokens:
        findings.errors[_TAKE_BACK] = check_drafts(memory, model.vocabulary.size, part_tokens)

    show("per token", f"{findings.token_bytes:,} bytes")
    size = findings.checkpoint_bytes
    show("per checkpoint", f"{size:,} bytes at {2 * part_tokens} tokens" if size else "none needed")
    for name, error in findings.errors.items():
        verdict = "FAILED" if name in findings.failures else "ok"
        show(name, f"{verdict}: logits moved by {error:.2g} ({findings.tolerance:.2g} allowed)")
    if not findings.failures:
        return []
    remedy = "--prompt-cache 0" if memory.layout is Layout.WHOLE else "--snapshots whole"
    if findings.failures == [_TAKE_BACK]:
        remedy = "--spec-type none"
    return [f"restored state gives other logits; try {remedy}"]
