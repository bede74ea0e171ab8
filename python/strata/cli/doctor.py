"""`strata doctor`: what Strata makes of a model, and whether its state restores correctly."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import click

from strata.cli.command import log_notes, model_command, settings_from
from strata.engine import fitted
from strata.engine.setup.check import TAKE_BACK, check_drafts, check_restores
from strata.engine.setup.projector import open_projector
from strata.engine.setup.startup import open_memory
from strata.engine.setup.summary import advice, device_summary
from strata.engine.state.memory import SEGMENT_TOKENS
from strata.errors import StartupError
from strata.llama import Model
from strata.monitor import configure_logging
from strata.settings import Settings
from strata.store import Layout
from strata.template import load_format

_PART_TOKENS = 128
# In the words of `--snapshots`.
_LAYOUTS = {
    Layout.SEGMENTS: "layers",
    Layout.SEGMENTS_AND_CHECKPOINTS: "layers and checkpoints",
    Layout.WHOLE: "whole snapshots",
}


@model_command
def doctor(**options: Any) -> None:
    """Check that MODEL's cached state gives the right logits on this machine."""
    configure_logging(verbose=options["verbose"])
    log_notes()
    settings = settings_from(**options)
    with ExitStack() as stack:
        placed = fitted(settings)
        model = Model(placed)
        stack.callback(model.close)
        _show("model", f"{settings.model.name} ({model.weights.architecture})")
        _show("memory", model.memory_kind.value)
        _show_template(model, settings)

        memory = open_memory(model, placed)
        stack.callback(memory.close)
        _show("state", _LAYOUTS[memory.layout])
        _show("drafts", f"up to {memory.draft_tokens} tokens" if memory.draft_tokens else "off")
        _show("draft head", f"up to {memory.head_tokens} tokens" if memory.head else "none")
        _show("flash attention", memory.context.flash_attention)
        _show("context", f"{model.context_tokens:,} tokens")
        projector = open_projector(model.weights, settings, memory.context.options.computed_tokens)
        if projector:
            stack.callback(projector.close)
        _show("images", settings.mmproj.name if projector and settings.mmproj else "no projector")
        for name, text in device_summary(model, memory, projector).items():
            _show(name, text)
        for line in advice(model, settings):
            _show("note", line)

        # Going back further than the window is what a sliding-window model gets wrong.
        wanted = max(_PART_TOKENS, memory.window_tokens + 1)
        part_tokens = min(wanted, SEGMENT_TOKENS, model.context_tokens // 2 - 2)
        findings = check_restores(memory, model.vocabulary.size, part_tokens)
        if memory.draft_tokens:
            trial = check_drafts(memory, model.vocabulary.size, part_tokens)
            findings = replace(findings, trials=(*findings.trials, trial))

    _show("per token", f"{findings.token_bytes:,} bytes")
    size = findings.checkpoint_bytes
    _show(
        "per checkpoint", f"{size:,} bytes at {2 * part_tokens} tokens" if size else "none needed"
    )
    for trial in findings.trials:
        verdict = "FAILED" if trial in findings.failures else "ok"
        limit = f"{findings.tolerance:.2g} allowed"
        _show(trial.name, f"{verdict}: logits moved by {trial.error:.2g} ({limit})")
    if findings.failures:
        remedy = "--prompt-cache 0" if memory.layout is Layout.WHOLE else "--snapshots whole"
        if [trial.name for trial in findings.failures] == [TAKE_BACK]:
            remedy = "--spec-type none"
        raise click.ClickException(f"restored state gives other logits; try {remedy}")


def _show_template(model: Model, settings: Settings) -> None:
    try:
        chat_format = load_format(model.vocabulary, model.chat_template, settings)
    except StartupError as error:
        # The state can be checked all the same.
        _show("dialect", f"none: {error}")
        return
    _show("dialect", chat_format.dialect.name)
    _show("tools listed by", "the template" if chat_format.traits.lists_tools else "Strata")
    if chat_format.warning:
        _show("warning", chat_format.warning)


def _show(name: str, value: str) -> None:
    click.echo(f"{name:<16} {value}")
