"""The flags, each of which fills the field of `Settings` that has its name."""

import os
from collections.abc import Callable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, TypeVar

import click
from click import Choice, FloatRange, IntRange

from strata.errors import StartupError
from strata.settings import Settings

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]

DEFAULTS = {f.name: f.default for f in fields(Settings) if f.default is not MISSING}
KV_TYPES = Choice(["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"])
INT32_MAX = 2**31 - 1
MAX_MIB = 2**30
# Switches for measurements and checks, which have a variable and no flag.
VARIABLES: dict[str, Any] = {
    "live_ckpt_min": IntRange(0, INT32_MAX),
    "ckpt_reread": click.BOOL,
    "frontiers": click.BOOL,
    "heartbeat_seconds": FloatRange(0.01, 3600),
}


class _Count(IntRange):
    """A number that llama.cpp can hold, whose upper bound would only clutter the help."""

    def __init__(self, least: int, most: int = INT32_MAX) -> None:
        super().__init__(least)
        self._bounds = IntRange(least, most)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._bounds.convert(value, param, ctx)


class _Layers(_Count):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return -1 if value == "all" else super().convert(value, param, ctx)


def _flag(names: str, help: str, field: str | None = None, **details: Any) -> Decorator:
    """An option with the default of its field, and a variable named after its first long form."""
    long = next(name for name in names.split() if name.startswith("--")).partition("/")[0]
    stem = long.removeprefix("--").replace("-", "_")
    field = field or stem
    if DEFAULTS.get(field) is not None:
        details.setdefault("default", DEFAULTS[field])
    details.setdefault("show_default", True)
    variable = f"STRATA_{stem.upper()}"
    return click.option(
        *names.split(), field, help=help, envvar=variable, show_envvar=True, **details
    )


def _number(names: str, help: str, kind: IntRange, field: str | None = None) -> Decorator:
    return _flag(names, help, field, type=kind, metavar="N")


def _comma_lists(
    _ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    items = tuple(item.strip() for value in values for item in value.split(","))
    # An empty key is usually an unset shell variable, and must not leave the server open.
    if not all(item and item.isascii() and item.isprintable() for item in items):
        raise click.BadParameter("each value must be printable ASCII, and not empty")
    return items


def _known_dialect(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    if name is None:
        return None
    from strata.dialects import DIALECTS

    return Choice[str](sorted(DIALECTS)).convert(name, param, ctx)


def _together(*decorators: Decorator) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


cache_dir_option = _flag(
    "--cache-dir",
    "The folder for state, records and converted models.",
    type=click.Path(file_okay=False, path_type=Path),
    default=lambda: Settings(model=Path()).cache_dir,
    show_default="the user's cache folder",
    callback=lambda _ctx, _param, path: path.expanduser(),
)

model_options = _together(
    click.argument("model", required=False, envvar="STRATA_MODEL"),
    _number("-c --ctx-size", "Context in tokens; the model's own up to 65536 if 0.", _Count(0)),
    _number("-t --threads", "CPU threads; chosen for this machine if unset.", IntRange(1, 512)),
    _flag(
        "-ngl --n-gpu-layers --gpu-layers",
        "Layers to put on the GPU.",
        type=_Layers(-1),
        default="all",
        metavar="N|all",
    ),
    _flag("-fa --flash-attn", "Flash attention.", type=Choice(["on", "off", "auto"])),
    _flag("-ctk --cache-type-k", "The type of the KV cache's keys.", type=KV_TYPES),
    _flag("-ctv --cache-type-v", "The type of the KV cache's values.", type=KV_TYPES),
    _number("-b --batch-size", "The most tokens evaluated at once.", IntRange(32, 16384)),
    _number("-ub --ubatch-size", "The pieces that a batch is computed in.", IntRange(32, 16384)),
    _number("-np --parallel", "Requests that decode together.", IntRange(1, 64)),
    _flag(
        "--spec-type",
        "Draft from the conversation when that is faster, or never.",
        type=Choice(["auto", "none"]),
    ),
    _number("--spec-draft-n-max", "The most drafted tokens in one pass.", IntRange(0, 255)),
    _flag(
        "--chat-template-file",
        "A Jinja template to use in place of the model's.",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
    ),
    _flag(
        "--dialect",
        "How the model spells reasoning and calls; detected if unset.",
        metavar="NAME",
        callback=_known_dialect,
    ),
    _flag("--snapshots", "How state is saved.", type=Choice(["auto", "layers", "whole"])),
    _number("-cram --cache-ram", "MiB of RAM for state.", _Count(0, MAX_MIB), "cache_ram_mib"),
    _number(
        "--cache-disk",
        "MiB of disk for state; 0 writes neither state nor records.",
        _Count(0, MAX_MIB),
        "cache_disk_mib",
    ),
    cache_dir_option,
    _number("--prompt-cache", "The most checkpoints kept; 0 turns reuse off.", _Count(0)),
    _number("--checkpoint-every", "Prompt tokens between checkpoints.", _Count(1)),
)

server_options = _together(
    _flag("--host", "The address to listen on.", metavar="ADDRESS"),
    _number("--port", "The port to listen on; 0 takes a free one.", IntRange(0, 65535)),
    _flag("-a --alias", "The model's name in /v1/models.", metavar="NAME", show_default=False),
    _flag(
        "--api-key",
        "A key that clients must send. Repeat it for several users.",
        "api_keys",
        multiple=True,
        metavar="KEY",
        callback=_comma_lists,
    ),
    _flag("--allow-no-key", "Serve beyond loopback without a key.", is_flag=True),
    _flag(
        "--cors",
        "A web origin that may use the server, or * for any. Repeatable.",
        multiple=True,
        metavar="ORIGIN",
        callback=_comma_lists,
    ),
    _number("--max-queue", "Requests that may wait for their turn.", _Count(1)),
    _flag(
        "--old-reasoning",
        "At a new user turn, follow the template or keep earlier reasoning.",
        type=Choice(["template", "keep"]),
    ),
    _number("--reasoning-budget", "The most tokens of thinking; -1 for any number.", _Count(-1)),
    _flag("--read-ahead/--no-read-ahead", "Read the next user turn's history while idle."),
    _flag("--explain-text", "Quote conversation text when explaining a miss.", is_flag=True),
)


def settings_from(model: str | None, **options: Any) -> Settings:
    """Find the model, downloading and converting it if need be, and gather the rest."""
    from strata.models import resolve

    options |= _variables()
    found = resolve(model, options["cache_dir"])
    options["alias"] = options.get("alias") or found.name
    options["ctx_size"] = options["ctx_size"] or None
    return Settings(model=found.path, **options)


def _variables() -> dict[str, Any]:
    values = {}
    for field, kind in VARIABLES.items():
        variable = f"STRATA_{field.upper()}"
        if text := os.environ.get(variable):
            try:
                values[field] = kind.convert(text, None, None)
            except click.BadParameter as error:
                raise StartupError(f"{variable}: {error.message}") from error
    return values
