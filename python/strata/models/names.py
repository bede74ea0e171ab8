"""Which of a repository's files make up a model, judged by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

# llama.cpp's own choice where none is named.
DEFAULT_QUANT = "Q4_K_M"
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|MXFP4\w*)")
# GGUFs that come with a model and are not one: projectors, importance matrices, draft heads.
COMPANION = re.compile(r"mmproj|imatrix(?:_\w+)?\.gguf$|^(?:mtp|eagle3|dflash)-", re.IGNORECASE)
WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


def parts(first: str) -> list[str]:
    """Every file of a model that may be split, given any one of them."""
    match = PART.search(first)
    if not match:
        return [first]
    return [PART.sub(f"-{n:05}-of-{match[2]}", first) for n in range(1, int(match[2]) + 1)]


def gguf_models(files: Collection[str]) -> list[str]:
    """The first file of each GGUF model whose parts are all there."""
    firsts = {
        parts(name)[0]
        for name in files
        if name.endswith(".gguf") and not COMPANION.search(PurePosixPath(name).name)
    }
    return sorted(name for name in firsts if all(part in files for part in parts(name)))


def quant_of(name: str) -> str:
    """A GGUF's quantisation as its name gives it, or else that name."""
    stem = PurePosixPath(PART.sub("", name)).stem
    found: list[str] = QUANT.findall(stem.upper())
    return found[-1] if found else stem


def with_quant(models: list[str], quant: str) -> str | None:
    """`quant` may also be a file's whole name, or leave out Unsloth's `UD-`."""
    wanted = quant.upper()
    matches = [
        *(name for name in models if PurePosixPath(name).name.upper() == wanted),
        *(name for name in models if quant_of(name).upper() == wanted),
        *(name for name in models if quant_of(name) == f"UD-{wanted}"),
    ]
    return matches[0] if matches else None


def preferred(models: list[str]) -> str | None:
    """The model to take where no quantisation was named."""
    for quant in (DEFAULT_QUANT, "Q4_0", "Q8_0"):
        if name := with_quant(models, quant):
            return name
    return models[0] if models else None


def safetensors_weights(files: Collection[str]) -> list[str]:
    """The weights of a Transformers checkpoint; none unless its shards are all there."""
    for name in sorted(files):
        if WEIGHTS.fullmatch(name) and all(part in files for part in parts(name)):
            return parts(name)
    return []
