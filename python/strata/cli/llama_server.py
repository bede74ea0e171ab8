"""What becomes of the flags of llama-server that `flags.py` lacks, so that its lines can be pasted.

One that changes only speed, memory or the log is accepted with a note. One that would change the
replies, or who may ask for them, is refused, unless its value asks for what Strata does anyway.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files

import click

# Each reason with the patterns of its flags' names. The first match counts.
REFUSED = {
    "Strata never drops context: a prompt that is too long gets an error": "--context-shift",
    "reasoning always comes in a field of its own, as with deepseek": "--reasoning-format",
    "all requests share one context; use --ctx-size": "--kv-unified-per-slot",
    "Strata has llama-server's default samplers, in their default order": """
        --samplers --sampler-seq --adaptive-target""",
    "it would bind every reply; put a bias, stop string, grammar or schema in the request": """
        --logit-bias --grammar* --json-schema* --reverse-prompt""",
    "Strata always renders a Jinja template and parses the reply; see --chat-template-file, "
    "or send a raw prompt to /v1/completions": """
        --no-jinja --skip-chat-parsing --special --no-prefill-assistant""",
    """use the template's switch: --chat-template-kwargs '{"preserve_thinking":false}'""": """
        --no-reasoning-preserve""",
    "an origin of --cors may use every method and header": "--cors-methods --cors-headers",
    "use --prompt-cache 0": "--no-cache-prompt",
    r"use --override-tensor, as in 'blk\.[0-9]\.ffn_=CPU'": "--n-cpu-ffn",
    "Strata serves a model as its file has it, with adapters that are fixed at the start": """
        --override-kv --control-vector* --lora-init-without-apply --ple --shard""",
    "name a GGUF file, or a repository on Hugging Face": """
        --*-url --docker-repo --embd-gemma-* --fim-* --gpt-oss-* --vision-gemma-*""",
    "Strata has no speech": "--tts-*",
    "Strata runs no tools, and opens no file or address that a request names": """
        --tools* --allow-unauthenticated-tools --mcp-* --agent --ui-mcp-* --media-*""",
    "put a reverse proxy or a tunnel in front of Strata": "--ssl-* --api-prefix --connect*",
    "it fakes the acceptance of drafts": "--spec-synth-*",
    "use `strata cache list`, or `hf cache ls`": "--cache-list",
    "use `_STRATA_COMPLETE=bash_source strata`": "--completion-bash",
    "use --help": "--usage",
}
NOTED = {
    "Strata always does this": """
        --jinja --metrics --cont-batching --cache-prompt --prefill-assistant --warmup
        --reasoning-preserve --no-skip-chat-parsing --op-offload""",
    "Strata has no such feature": """
        --no-context-shift --keep --adaptive-decay --no-ui-mcp-proxy --no-agent
        --no-perf --*-slots --slots --props --video-*""",
    "Strata's cache needs no tuning for reuse, and all requests share one context": """
        --cache-reuse --swa-full --*kv-unified --ctx-checkpoints --checkpoint-min-step --slot-*
        --no-cont-batching --defrag-thold""",
    "Strata has no chat app, only its page of requests": "--ui --no-ui --ui-config* --path",
    "Strata drafts from the conversation and the model's MTP head (-md), and tunes that itself": """
        --*spec-* --draft* --lookup-cache-*""",
    "Strata leaves the placing of threads to the system; use taskset, nice or numactl": """
        --cpu-mask* --cpu-range* --cpu-strict* --prio* --poll* --numa""",
    "Strata uses llama.cpp's default": """
        --no-host --lazy-mode --no-op-offload --check-tensors --backend-sampling --no-warmup --perf
        --*direct-io""",
    "Strata logs to standard error, and -v adds all of llama.cpp's log": "--log-* --no-log-*",
    "Strata's HTTP server needs no tuning": """
        --timeout --sse-ping-interval --threads-http --reuse-port --*cors-credentials --tags""",
    "Strata encodes one image at a time, on the model's first GPU": "--mmproj-device --mtmd-*",
}
# The values with which a refused flag asks for what Strata does anyway.
_HARMLESS: dict[str, tuple[str | float, ...]] = {
    "--reasoning-format": ("auto", "deepseek"),
    "--samplers": ("penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature",),
    "--sampler-seq": ("edskypmxt",),
    "--adaptive-target": (-1,),
    "--cors-headers": ("*",),
    "--n-cpu-ffn": (0,),
}


@dataclass(frozen=True)
class ForeignFlag:
    names: tuple[str, ...]
    value_count: int

    def judge(self, name: str, values: Sequence[str]) -> str:
        """The note for the log. Raises if the flag is refused."""
        if len(values) != self.value_count:
            raise click.UsageError(f"{name} takes {self.value_count or 'no'} value(s)")
        if any(_is_harmless(own, value) for own in self.names for value in values):
            return f"{name} {values[0]} has no effect: Strata always does this"
        if reason := self._reason(REFUSED):
            raise click.UsageError(f"llama-server's {name} is not supported: {reason}")
        if reason := self._reason(NOTED):
            return f"{name} has no effect: {reason}"
        raise click.NoSuchOption(name)

    def _reason(self, table: dict[str, str]) -> str | None:
        for reason, patterns in table.items():
            if any(fnmatchcase(name, one) for name in self.names for one in patterns.split()):
                return reason
        return None


@cache
def foreign_flags() -> dict[str, ForeignFlag]:
    """By each of their names. The file has a line for each: its number of values, and its names.

    Those include its variable's, which a preset may use.
    """
    flags: dict[str, ForeignFlag] = {}
    for line in files("strata.cli").joinpath("llama_server.txt").read_text("utf-8").splitlines():
        if not line.startswith("#"):
            count, *names = line.split()
            flags |= dict.fromkeys(names, ForeignFlag(tuple(names), int(count)))
    return flags


def _is_harmless(name: str, value: str) -> bool:
    meant: str | float = value
    with suppress(ValueError):
        meant = float(value)
    return meant in _HARMLESS.get(name, ())
