"""A command that takes a model and all the flags, and how those become `Settings`."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from strata import __version__
from strata.cli.argv import own_words
from strata.cli.flags import DEFAULTS, GROUPS
from strata.cli.values import INT32_MAX, sequence_breakers
from strata.errors import StartupError
from strata.request import Sampling
from strata.settings import HEAD_TOKENS, Rope, Routing, Settings

log = logging.getLogger(__name__)

# Switches for measurements and checks, which have a variable and no flag.
VARIABLES: dict[str, Any] = {
    "live_ckpt_min": click.IntRange(0, INT32_MAX),
    "ckpt_reread": click.BOOL,
    "frontiers": click.BOOL,
    "heartbeat_seconds": click.FloatRange(0.01, 3600),
}
# llama.cpp aborts unless a piece of a batch is longer than a draft that it can roll back.
_MOST_HEAD_TOKENS = 24
# A variable for the first must not beat a flag for the second.
_SECOND_SPELLINGS = {
    "cpu_moe": "n_cpu_moe",
    "mmap": "load_mode",
    "mlock": "load_mode",
    "rope_scale": "rope_freq_scale",
    "mmproj_auto": "mmproj",
    "reranking": "pooling",
}
# In a context's `meta`: lines for the log, and the typed parameters before they were folded.
NOTES, TYPED = "strata.notes", "strata.typed"
_FLAGS = [flag for group in GROUPS.values() for flag in group]


class ModelCommand(click.Command):
    """A context's `obj` may be another's `TYPED`, which then beats the words."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        words, ctx.meta[NOTES] = own_words(args, options_of(self, ctx))
        rest = super().parse_args(ctx, words)
        for name, value in (ctx.obj or {}).items():
            ctx.params[name] = value
            ctx.set_parameter_source(name, ParameterSource.COMMANDLINE)
        ctx.meta[TYPED] = {key: value for key, value in ctx.params.items() if _is_typed(ctx, key)}
        _fold(ctx)
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write_text(f"{ctx.command_path} unsloth/Qwen3.5-4B-GGUF:Q8_0 -c 65536")
        params = self.get_params(ctx)
        others = [one for one in params if isinstance(one, click.Option) and one not in _FLAGS]
        for title, flags in (GROUPS | {"Other": tuple(others)}).items():
            with formatter.section(title):
                records = (flag.get_help_record(ctx) for flag in flags)
                formatter.write_dl([record for record in records if record], col_max=34)


def options_of(command: click.Command, ctx: click.Context) -> dict[str, click.Option]:
    """By each of their names."""
    return {
        name: param
        for param in command.get_params(ctx)
        if isinstance(param, click.Option)
        for name in (*param.opts, *param.secondary_opts)
    }


def model_command(function: Callable[..., None]) -> click.Command:
    """`function` gets the fields of `Settings`, with the model still as the user named it."""
    return click.command(
        cls=ModelCommand,
        params=[
            click.Argument(["model"], required=False, envvar="STRATA_MODEL"),
            click.Argument(["more_models"], nargs=-1, metavar="[MODEL]..."),
            *_FLAGS,
        ],
        epilog="A flag also has a variable: --ctx-size is STRATA_CTX_SIZE.",
    )(click.version_option(__version__, message="strata %(version)s")(function))


def log_notes() -> None:
    for note in click.get_current_context().meta.get(NOTES, ()):
        log.info("%s", note)


def settings_from(model: str | None, **options: Any) -> Settings:
    """Find the model, downloading and converting it if need be, and gather the rest."""
    from strata.models import resolve

    options |= _variables()
    # None takes a repository's head if it comes with the model, and True asks the hub for it.
    head = {"none": False, "draft-mtp": True}.get(options["spec_type"])
    found = resolve(
        model,
        options["cache_dir"],
        options["mmproj_auto"],
        head=False if options["spec_draft_model"] else head,
        offline=options["offline"],
    )
    options["spec_draft_model"] = options["spec_draft_model"] or found.head
    options["mmproj"] = options["mmproj"] or found.projector
    options["alias"] = options.get("alias") or found.name
    return Settings(model=found.path, **options)


def as_found(settings: Settings) -> dict[str, Any]:
    """The options with which a later start serves the same files."""
    found = {name: getattr(settings, name) for name in ("alias", "mmproj", "spec_draft_model")}
    return found | {"model": str(settings.model)}


def server_settings(options: dict[str, Any]) -> Settings:
    """The router's, which has no model of its own."""
    return replace(Settings(**options | _variables()), model=Path())


def _fold(ctx: click.Context) -> None:
    """Several flags can make one setting."""
    given = ctx.params
    for other, flag in _SECOND_SPELLINGS.items():
        if _is_typed(ctx, flag) and not _is_typed(ctx, other):
            given[other] = None
    # Before Hugging Face's client is imported, here or in the model's process.
    if token := given.pop("hf_token"):
        os.environ["HF_TOKEN"] = token
    if given.pop("list_devices"):
        from strata.cli.devices import device_lines

        click.echo("\n".join(device_lines(given["rpc"])))
        ctx.exit()
    given["model"] = _model(ctx)
    given["api_keys"] += given.pop("api_key_file")
    given["lora"] = (*((path, 1.0) for path in given["lora"]), *given.pop("lora_scaled"))
    if given["mmproj_auto"] is False:
        given["mmproj"] = None
    elif given["mmproj"]:
        given["mmproj_auto"] = False
    if (given["image_min_tokens"] or 0) > (given["image_max_tokens"] or INT32_MAX):
        raise click.UsageError("--image-min-tokens is above --image-max-tokens")
    if given.pop("reranking"):
        given["pooling"] = "rank"
    given["is_parallel_given"] = given["parallel"] is not None
    given["parallel"] = given["parallel"] or DEFAULTS["parallel"]
    given["fit"] = given["fit"] == "on"
    given["reasoning"] = {"on": True, "off": False}.get(given["reasoning"])
    if given["reasoning_effort"] == "default":
        given["reasoning_effort"] = None
    if given.pop("cpu_moe"):
        given["n_cpu_moe"] = INT32_MAX
    if scale := given.pop("rope_scale"):
        given["rope_freq_scale"] = 1 / scale
    for name, group in (("rope", Rope), ("routing", Routing)):
        given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
    breakers = "dry_sequence_breakers"
    given[breakers] = sequence_breakers(given[breakers], given.pop("escape"))
    sampling = [name for name in Sampling.__struct_fields__ if name in given]
    given["sampling"] = Sampling(**{name: given.pop(name) for name in sampling})
    given["load_mode"] = _load_mode(given["load_mode"], given.pop("mmap"), given.pop("mlock"))
    given["spec_type"] = _spec_type(ctx, given["spec_type"])
    if (given["ubatch_size"] or 0) > (given["batch_size"] or INT32_MAX):
        ctx.meta[NOTES].append(f"--ubatch-size is cut to the --batch-size of {given['batch_size']}")


def _is_typed(ctx: click.Context, name: str) -> bool:
    return ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE


def _model(ctx: click.Context) -> str | None:
    repository, file = ctx.params.pop("hf_repo"), ctx.params.pop("hf_file")
    if file and not repository:
        raise click.UsageError("--hf-file needs --hf-repo")
    if file:
        repository = re.sub(r":[^:/]+$", "", repository) + f":{file}"
    ways = {"model": ctx.params["model"], "model_flag": ctx.params.pop("model_flag")}
    named: dict[str, str] = {
        k: v for k, v in (ways | {"hf_repo": repository}).items() if v is not None
    }
    typed = [v for k, v in named.items() if _is_typed(ctx, k)]
    if len(typed) > 1:
        raise click.UsageError(f"name one model, not both {typed[0]} and {typed[1]}")
    return next(iter(typed or named.values()), None)


def _load_mode(mode: str, maps: bool | None, locks: bool) -> str:
    if maps is None and not locks:
        return mode
    if maps is False:
        return "mlock" if locks else "none"
    return "mmap+mlock" if locks else "mmap"


def _spec_type(ctx: click.Context, listed: str) -> str:
    if listed == "draft-mtp":
        if ctx.get_parameter_source("spec_draft_n_max") is ParameterSource.DEFAULT:
            ctx.params["spec_draft_n_max"] = HEAD_TOKENS
        if ctx.params["spec_draft_n_max"] > _MOST_HEAD_TOKENS:
            raise click.UsageError(
                f"with draft-mtp, --spec-draft-n-max is at most {_MOST_HEAD_TOKENS}"
            )
    if listed in ("auto", "none", "draft-mtp"):
        return listed
    if not all(kind.startswith(("none", "ngram-", "draft-")) for kind in listed.split(",")):
        raise click.BadParameter(
            f"{listed!r} is not one of 'auto', 'none', 'draft-mtp'.", ctx, None, "'--spec-type'"
        )
    ctx.meta[NOTES].append(f"--spec-type {listed} is taken as auto: Strata chooses its own source")
    return "auto"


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
