"""Which of a repository's files make up a model, judged by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Literal

from strata.llama.files import PART, parts

# What marks the name of a projector, and of a draft head.
Sidecar = Literal["mmproj", "^mtp-"]
PROJECTOR: Sidecar = "mmproj"
HEAD: Sidecar = "^mtp-"

# llama.cpp's own choice where none is named.
DEFAULT_QUANT = "Q4_K_M"
QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F16|FP(?:16|32)|F32|(?:MX|NV)FP4\w*)")
# GGUFs that come with a model and are not one: projectors, importance matrices, draft heads.
COMPANION = re.compile(
    r"mmproj|imatrix(?:_\w+)?\.gguf$|(?:^|/)(?:mtp|eagle3|dflash|dspark)[-_/]", re.IGNORECASE
)
# Bits a weight. None is a name that does not say.
_BY_PREFERENCE = (4, 8, 5, 6, 3, 2, 1, None, 16, 32)
WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors")
DESCRIPTIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "1_Pooling/config.json",
)


def gguf_models(files: Collection[str]) -> list[str]:
    """The first file of each GGUF model whose parts are all there."""
    firsts = {
        parts(name)[0] for name in files if name.endswith(".gguf") and not COMPANION.search(name)
    }
    return sorted(name for name in firsts if all(part in files for part in parts(name)))


def quant_of(name: str) -> str:
    """A GGUF's quantisation as its name gives it, or else that name."""
    stem = PurePosixPath(PART.sub("", name)).stem
    found: list[str] = QUANT.findall(stem.upper())
    return found[-1] if found else stem


def chosen(models: list[str], quant: str | None) -> str | None:
    """The model with that quantisation; where none was named, one of about four bits."""
    if quant:
        return _with_quant(models, quant)
    for liked in (DEFAULT_QUANT, "Q4_K_XL", "Q4_0"):
        if name := _with_quant(models, liked):
            return name
    return min(models, key=lambda name: _BY_PREFERENCE.index(bits_of(name)), default=None)


def _with_quant(models: list[str], quant: str) -> str | None:
    """As in llama-server, `quant` is any whole words of a path. So it may be a file's name."""
    if (first := parts(quant)[0]) in models:
        return first
    words = re.compile(rf"(?:^|[-./]){re.escape(first)}(?:[-./]|$)", re.IGNORECASE)
    exact = [name for name in models if quant_of(name).upper() == quant.upper()]
    # The shortest, so that `Compact` is not taken for `I-Compact`.
    return min(exact or filter(words.search, models), key=_length, default=None)


def _length(name: str) -> int:
    return len(PurePosixPath(PART.sub("", name)).name)


def sidecar(files: Collection[str], kind: Sidecar, model: str) -> str | None:
    """The one that belongs to the model: in its folder or above, and then the most like it."""

    def words(name: str) -> set[str]:
        return set(re.split("[-./]", name.upper()))

    def distance(name: str) -> tuple[int, int, int, int]:
        bits = abs((bits_of(name) or 16) - (bits_of(model) or 0))
        return -name.count("/"), -len(words(name) & words(model)), bits, len(name)

    found = (
        str(path)
        for path in sorted(map(PurePosixPath, files))
        if path.suffix == ".gguf"
        and re.search(kind, path.name, re.IGNORECASE)
        and path.parent in PurePosixPath(model).parents
    )
    return min(found, key=distance, default=None)


def bits_of(name: str) -> int | None:
    found = re.search(r"(?:Q|FP|F(?=16|32))(16|32|[1-68])", quant_of(name))
    return int(found[1]) if found else None


def safetensors_weights(files: Collection[str]) -> list[str]:
    """The weights of a Transformers checkpoint; none unless its shards are all there."""
    for name in sorted(files):
        if WEIGHTS.fullmatch(name) and all(part in files for part in parts(name)):
            return parts(name)
    return []
