"""The flags. Most fill the field of `Settings` that has their name; `command.py` folds the rest.

`--help` and the reference in docs/configuration.md are both made from these.
"""

import os
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

import click
from click import Choice, IntRange

from strata.cli import values
from strata.cli.keys import keys_in_files
from strata.cli.values import FILE, Count, Real, Switch, listed
from strata.settings import POOLINGS, Routing, Settings

DEFAULTS = {
    f.name: f.default for f in (*fields(Settings), *fields(Routing)) if f.default is not MISSING
}
KV_TYPES = Choice(
    ["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]
)
MAX_MIB = 2**30
_THREADS = Count(1, 512, {"-1": None, "0": None})
_BATCH = IntRange(32, 16384)
_IMAGE_TOKENS = Count(4, 2**16, {"-1": None})


class Flag(click.Option):
    """`shown` is its default in words, where a value would not tell."""

    def __init__(self, *names: Any, shown: str = "", guards: bool = False, **details: Any) -> None:
        super().__init__(*names, **details)
        self.shown, self._guards = shown, guards

    def value_from_envvar(self, ctx: click.Context) -> Any:
        text = os.environ.get(str(self.envvar))
        # An empty key is usually an unset shell variable, and must not leave the server open.
        if text == "" and self._guards:
            raise click.UsageError(f"{self.envvar} is empty; give it a value, or unset it")
        # click would split it at spaces.
        return [text] if text and self.multiple else super().value_from_envvar(ctx)

    def get_help_extra(self, ctx: click.Context) -> Any:
        return {"default": self.shown} if self.shown else {}


def _flag(names: str, help: str, field: str | None = None, **details: Any) -> Flag:
    """An option with the default of its field, and a variable named after its first long form."""
    long = next(name for name in names.split() if name.startswith("--")).partition("/")[0]
    stem = long.removeprefix("--").replace("-", "_")
    field = field or stem
    if (default := DEFAULTS.get(field)) not in (None, (), ""):
        details.setdefault("default", default)
        is_switch = isinstance(default, bool)
        details.setdefault("shown", ("on" if default else "") if is_switch else str(default))
    details.setdefault("envvar", f"STRATA_{stem.upper()}")
    # click takes " /-x" for another name of the switch that turns a flag off.
    spellings = [f" {name}" if name.startswith("/") else name for name in names.split()]
    return Flag([*spellings, field], help=help, **details)


def _number(names: str, help: str, kind: Any, field: str | None = None, **details: Any) -> Flag:
    return _flag(names, help, field, type=kind, metavar="N", **details)


def _list(names: str, help: str, metavar: str, callback: Any, **details: Any) -> Flag:
    return _flag(names, help, multiple=True, metavar=metavar, callback=callback, **details)


def _switch(names: str, help: str, *choices: str, **details: Any) -> Flag:
    """Without a value, it is on."""
    return _flag(names, help, type=Switch(choices), is_flag=False, flag_value="on", **details)


CACHE_DIR = _flag(
    "--cache-dir",
    "The folder for state, records and converted models.",
    type=click.Path(file_okay=False, path_type=Path),
    default=lambda: Settings(model=Path()).cache_dir,
    shown="strata in the user's cache folder",
    callback=lambda _ctx, _param, path: path.expanduser(),
)


_COMMON = (
    _number(
        "-c --ctx-size",
        "Tokens of prompt and reply.",
        Count(0, words={"0": None}),
        shown="as much of the model's as fits",
    ),
    _flag(
        "-ngl --n-gpu-layers --gpu-layers",
        "Layers on the GPU.",
        type=Count(0, words={"all": -1, "-2": -1, "auto": None, "-1": None}),
        metavar="N|all|auto",
        shown="as many as fit",
    ),
    _number(
        "-np --parallel",
        "Requests that decode together, up to 64. Any one may use the whole context.",
        Count(1, 64, {"-1": None}),
        default=None,
        shown="4, or fewer on a tight fit",
    ),
    _flag("--host", "The address to listen on. Beyond loopback it needs a key.", metavar="ADDRESS"),
    _number("--port", "The port to listen on; 0 takes a free one.", IntRange(0, 65535)),
    _list(
        "--api-key",
        "A key that clients must send. Repeatable.",
        "KEY,...",
        listed(values.header_text),
        field="api_keys",
        guards=True,
    ),
    _switch(
        "-rea --reasoning",
        "Whether the model thinks. With auto it does, except on Messages.",
        *("on", "off", "auto"),
        shown="auto",
    ),
    _flag("--list-devices", "List the devices, and exit.", is_flag=True, envvar=None),
    _flag("-v --verbose --log-verbose", "Show all of llama.cpp's log.", is_flag=True),
)

_SERVER = (
    _flag("-a --alias", "The name in /v1/models.", metavar="NAME", shown="the model's own"),
    _list(
        "--api-key-file",
        "A file of keys, one a line. Repeatable.",
        "FILE",
        keys_in_files,
        type=FILE,
        guards=True,
    ),
    _flag("--allow-no-key", "Serve beyond loopback without a key.", is_flag=True),
    _list(
        "--cors --cors-origins",
        "A web origin that may use the server, or * for any.",
        "ORIGIN,...",
        listed(values.header_text),
    ),
    _number("--max-queue", "Requests that may wait for their turn.", Count(1)),
    _flag("--explain-text", "Quote conversation text when explaining a miss.", is_flag=True),
)

_SEVERAL = (
    _flag(
        "--models-dir",
        "Serve each GGUF file in this folder, and each subfolder that has one.",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
    ),
    _flag("--models-preset", "An INI file of models and their flags.", type=FILE),
    _number("--models-max", "The most that are loaded at once; 0 for any number.", Count(0)),
    _number(
        "--models-memory-margin",
        "MiB that models side by side must leave free, on each GPU and in RAM.",
        Count(0, MAX_MIB),
    ),
    _flag("--models-autoload/--no-models-autoload", "Load a model when a request names it."),
    _flag("--models-default", "The model for an unknown name.", metavar="NAME", shown="none"),
    _number(
        "--sleep-idle-seconds",
        "Unload a model that has been idle for so long. A request wakes it.",
        Real(-1),
        callback=lambda _ctx, _param, seconds: seconds if (seconds or 0) > 0 else None,
        shown="never",
    ),
)

_MODEL = (
    _flag("-m --model", "The same as MODEL.", "model_flag", metavar="MODEL", envvar=None),
    _flag("-hf -hfr --hf-repo", "The same as MODEL.", metavar="OWNER/REPO[:QUANT]"),
    _flag("-hff --hf-file", "A file in that repository.", metavar="FILE"),
    _flag("-hft --hf-token", "A token for Hugging Face.", metavar="TOKEN", envvar="HF_TOKEN"),
    _flag("--offline", "Use only models that are downloaded.", is_flag=True),
    _list("--lora", "A LoRA adapter. Repeatable.", "FILE,...", listed(FILE)),
    _list("--lora-scaled", "One with a scale.", "FILE:SCALE,...", listed(values.scaled_file)),
    _flag("-mm --mmproj", "The projector for images.", type=FILE, shown="the repository's"),
    _flag(
        "--mmproj-auto/--no-mmproj /--no-mmproj-auto",
        "Fetch a repository's projector even if its model is cached, or use none.",
        default=None,
    ),
    _flag("--mmproj-offload/--no-mmproj-offload", "Encode images on the first GPU."),
    _number("--image-min-tokens", "The fewest tokens for an image.", _IMAGE_TOKENS),
    _number("--image-max-tokens", "The most; on Gemma, -ub bounds them too.", _IMAGE_TOKENS),
)

_POOLING = (
    _flag(
        "--embeddings --embedding",
        "Serve embeddings in place of text, also if the model's header does not ask for that.",
        is_flag=True,
    ),
    _flag("--reranking --rerank", "The same as --pooling rank.", is_flag=True),
    _flag(
        "--pooling",
        "How an input's tokens become one embedding, or a score.",
        type=Choice(POOLINGS),
        shown="the model's own",
    ),
    _number(
        "--embd-normalize",
        "The norm: -1 for none, 0 for int16's range, or the p of a p-norm.",
        IntRange(-1, 16),
    ),
)

_DEVICES = (
    _switch(
        "-fit --fit",
        "Choose what is unset from the free memory.",
        *("on", "off"),
        default="on",
    ),
    _number(
        "-fitc --fit-ctx",
        "The context that fitting keeps before it moves weights to RAM.",
        Count(1),
        shown="65536 for experts, 49152 for layers",
    ),
    _list(
        "-fitt --fit-target",
        "MiB to leave free on each GPU.",
        "N,...",
        listed(Count(0, MAX_MIB), ",/"),
        field="fit_target_mib",
        default=("1024",),
        shown="1024",
    ),
    _number("-ncmoe --n-cpu-moe", "Keep the first N layers' experts in RAM.", Count(0)),
    _flag("-cmoe --cpu-moe", "Keep all experts in RAM.", is_flag=True),
    _number(
        "--moe-cache-mib",
        "MiB on the GPUs for the most used of the experts in RAM; 0 for none.",
        Count(0, MAX_MIB),
        shown="fitted",
    ),
    _number("--moe-cache-cpu-share", "The share of its misses that the CPU computes.", Real(0, 1)),
    _list(
        "-ot --override-tensor",
        "Put the tensors whose names match on that device, as in exps=CPU.",
        "PATTERN=DEVICE,...",
        listed(values.tensor_rule),
    ),
    _list("-dev --device", "The GPUs to use, or none.", "NAME,...", listed(), shown="all"),
    _list("--rpc", "Use the devices of these ggml RPC servers.", "HOST:PORT,...", listed()),
    _flag(
        "-sm --split-mode",
        "How several GPUs share the model.",
        type=Choice(["none", "layer", "row", "tensor"]),
    ),
    _list("-ts --tensor-split", "Each GPU's share.", "N,...", listed(Real(0, 1e9), ",/")),
    _number("-mg --main-gpu", "The GPU for --split-mode none.", Count(0)),
    _flag("--kv-offload/--no-kv-offload -kvo/-nkvo", "Keep a layer's KV cache on its GPU."),
    _flag("-ctk --cache-type-k", "The type of the KV cache's keys.", type=KV_TYPES),
    _flag(
        "-ctv --cache-type-v",
        "Of its values, likewise. A quantised one needs flash attention.",
        type=KV_TYPES,
        metavar="TYPE",
    ),
)

_SPEED = (
    _number("-t --threads", "CPU threads.", _THREADS, shown="the physical performance cores"),
    _number("-tb --threads-batch", "Those for a batch of tokens.", _THREADS, shown="--threads"),
    _switch(
        "-fa --flash-attn",
        "Flash attention. With auto, llama.cpp decides on a GPU, and it is off on a CPU.",
        *("on", "off", "auto"),
    ),
    _number(
        "-b --batch-size",
        "The most tokens in a batch, from 32 to 16384. With a sliding window, at most -ub.",
        _BATCH,
        shown="2048 on a GPU, 512 on a CPU, and at least -ub",
    ),
    _number(
        "-ub --ubatch-size",
        "The most that are computed at once.",
        _BATCH,
        shown="512; up to 2048 with experts in RAM; 256 on a CPU without flash attention",
    ),
    _flag(
        "--spec-type",
        "Draft when that is faster; never; or always, with the MTP head alone.",
        metavar="auto|none|draft-mtp",
    ),
    _flag("-md --spec-draft-model --model-draft", "A file with the model's MTP head.", type=FILE),
    _number(
        "--spec-draft-n-max",
        "The most drafted tokens in a pass, up to 255; with draft-mtp, for each reply, up to 24.",
        IntRange(0, 255),
        shown="63; 3 with draft-mtp",
    ),
    _flag(
        "-lm --load-mode",
        "How the weights are read.",
        type=Choice(["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"]),
    ),
    _flag("--mmap/--no-mmap", "The older spelling of --load-mode.", default=None),
    _flag("--mlock", "Keep the weights from being paged out.", is_flag=True),
    _flag("--repack/--no-repack /-nr", "Rearrange weights in RAM for the CPU's kernels."),
)

_CACHE = (
    _number(
        "-cram --cache-ram",
        "MiB of RAM for saved state.",
        Count(0, MAX_MIB, {"-1": None}),
        "cache_ram_mib",
        shown="half of what the model leaves free",
    ),
    _number(
        "--cache-disk",
        "MiB of disk for state; 0 writes neither state nor records.",
        Count(0, MAX_MIB),
        "cache_disk_mib",
    ),
    CACHE_DIR,
    _number("--prompt-cache", "The most checkpoints kept; 0 turns reuse off.", Count(0)),
    _number(
        "--checkpoint-every",
        "Prompt tokens between checkpoints.",
        Count(1),
        shown="2048, or more so that those of 65536 tokens take a quarter of --cache-ram",
    ),
    _flag(
        "--snapshots",
        "Save what each turn adds, or the whole sequence. With auto, a check at start-up decides.",
        type=Choice(["auto", "layers", "whole"]),
    ),
    _flag("--read-ahead/--no-read-ahead", "Prefill the next user turn's history while idle."),
)

_TEMPLATE = (
    _flag("--reasoning-effort", "Such as low or high.", metavar="LEVEL", shown="the template's"),
    _number("--reasoning-budget", "The most tokens of thinking; -1 for any number.", Count(-1)),
    _flag(
        "--reasoning-budget-message",
        "What ends the thinking when its budget is spent.",
        metavar="TEXT",
        callback=values.unicode_text,
        shown="Strata's own words",
    ),
    _flag(
        "--old-reasoning",
        "At a new user turn, drop earlier reasoning if the template does, or keep it.",
        type=Choice(["template", "keep"]),
    ),
    _flag(
        "--chat-template-kwargs",
        "Options for the template.",
        metavar="JSON",
        callback=values.json_object,
    ),
    _flag(
        "--chat-template",
        "A Jinja template's text, or chatml, in place of the model's.",
        metavar="TEXT",
        callback=values.chat_template,
    ),
    _flag("--chat-template-file", "A Jinja template to use in place of the model's.", type=FILE),
    _flag("--spm-infill", "On /infill, put the suffix before the prefix.", is_flag=True),
    _flag(
        "--dialect",
        "How the model spells reasoning and calls.",
        metavar="NAME",
        callback=values.known_dialect,
        shown="detected",
    ),
)

_SAMPLING = (
    _number(
        "-n --n-predict --predict",
        "The most tokens in a reply; -1 for any number.",
        Count(0, words={"-1": None, "-2": None}),
    ),
    _number("-s --seed", "The seed; -1 for a random one.", Count(-1, 2**64)),
    _number("--temp --temperature", "The temperature.", Real(0, 100), "temperature", shown="0.8"),
    _number("--top-k", "Top-k; 0 for none.", Count(-1), shown="40"),
    _number("--top-p", "Top-p.", Real(0, 1), shown="0.95"),
    _number("--min-p", "Min-p.", Real(0, 1), shown="0.05"),
    _number("--typical-p --typical", "Typical-p.", Real(0, 1), shown="1"),
    _number("--top-n-sigma --top-nsigma", "Top-n-sigma; -1 for none.", Real(-1, 100), shown="-1"),
    _number("--repeat-penalty", "The penalty for repeating.", Real(0.01, 100), shown="1"),
    _number("--repeat-last-n", "The tokens that penalties look back on.", Count(-1), shown="64"),
    _number("--presence-penalty", "The presence penalty.", Real(-100, 100), shown="0"),
    _number("--frequency-penalty", "The frequency penalty.", Real(-100, 100), shown="0"),
    _number("--dry-multiplier", "DRY's multiplier; 0 for none.", Real(0, 100), shown="0"),
    _number("--dry-base", "DRY's base.", Real(1, 100), shown="1.75"),
    _number("--dry-allowed-length", "The repetition that DRY allows.", Count(0), shown="2"),
    _number("--dry-penalty-last-n", "The tokens that DRY looks back on.", Count(-1), shown="64"),
    _list(
        "--dry-sequence-breaker",
        "A text that ends a repetition, or none. Repeatable.",
        "TEXT",
        None,
        field="dry_sequence_breakers",
        shown=r'\n : " *',
    ),
    _flag("--escape/--no-escape -e", r"Read \n and the like in those.", default=True, shown="on"),
    _number("--xtc-probability", "XTC's probability.", Real(0, 1), shown="0"),
    _number("--xtc-threshold", "XTC's threshold.", Real(0, 1), shown="0.1"),
    _number("--dynatemp-range", "The range of dynamic temperature.", Real(0, 100), shown="0"),
    _number("--dynatemp-exp", "Its exponent.", Real(0, 100), "dynatemp_exponent", shown="1"),
    _number("--mirostat", "Mirostat's version; 0 for none.", IntRange(0, 2), shown="0"),
    _number("--mirostat-lr", "Its learning rate.", Real(0, 1), "mirostat_eta", shown="0.1"),
    _number("--mirostat-ent", "Its target entropy.", Real(0, 50), "mirostat_tau", shown="5"),
    _flag("--ignore-eos", "Never sample an end token.", is_flag=True, default=None),
)

_ROPE = (
    _flag("--rope-scaling", "How RoPE is scaled.", type=Choice(["none", "linear", "yarn"])),
    _number("--rope-scale", "By how much the context is stretched.", Real(0, min_open=True)),
    _number("--rope-freq-scale", "The inverse of that.", Real(0)),
    _number("--rope-freq-base", "RoPE's base frequency.", Real(0)),
    _number("--yarn-orig-ctx", "The context before YaRN stretched it.", Count(0)),
    _number("--yarn-ext-factor", "YaRN's share of extrapolation.", Real(-1)),
    _number("--yarn-attn-factor", "YaRN's scale of attention.", Real(-1)),
    _number("--yarn-beta-slow", "YaRN's high correction dimension.", Real(-1)),
    _number("--yarn-beta-fast", "YaRN's low correction dimension.", Real(-1)),
)

GROUPS = {
    "Common": _COMMON,
    "Server": _SERVER,
    "Model": _MODEL,
    "Several models": _SEVERAL,
    "Embeddings and reranking": _POOLING,
    "Devices and memory": _DEVICES,
    "Speed": _SPEED,
    "Cache": _CACHE,
    "Reasoning and the template": _TEMPLATE,
    "Sampling, unless the request says otherwise": _SAMPLING,
    "RoPE, in place of the model's own": _ROPE,
}
