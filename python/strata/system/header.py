"""What a GGUF's header says that the model is for, read without llama.cpp.

The `gguf` package builds an array for each token of the vocabulary, which takes it many seconds.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from strata.errors import StartupError

# A chat model is any that writes text, also one with no chat template.
Kind = Literal["chat", "embedding", "reranking"]
# In the order of llama.cpp's numbers.
POOLINGS = ("none", "mean", "cls", "last", "rank")
CLASSIFIER = frozenset({"cls.weight", "cls.output.weight"})
# In a cross-encoder that Strata has converted: what to add to the ids of a document's tokens.
SECOND_IDS_KEY = "strata.second_ids_offset"

# `struct`'s codes, by GGUF's number of the type.
_CODES, _STRING, _ARRAY = "BbHhIif?..Qqd", 8, 9
_TEMPLATE_KEY = "tokenizer.chat_template"
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Purpose:
    kind: Kind
    pooling: str
    # 0 if the file does not say.
    trained_tokens: int
    architecture: str
    has_template: bool = False


def purpose_of(model: Path, embeddings: bool = False, pooling: str | None = None) -> Purpose:
    """The last two are the settings of those names, which beat the header."""
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            values, tensors = _header(data)
        prefix = values.get("general.architecture", b"").decode()
        own = POOLINGS[values.get(f"{prefix}.pooling_type", 0)]
        trained_tokens = int(values.get(f"{prefix}.context_length", 0))
    except OSError as error:
        raise StartupError(f"cannot load the model {model}: {error.strerror}") from error
    except (
        struct.error,
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise StartupError(f"cannot load the model {model}: its header is damaged") from error
    is_encoder = not values.get(f"{prefix}.attention.causal", True)
    # Most rerankers name no pooling, and are known by their classifier.
    if is_encoder and own == "none" and tensors & CLASSIFIER:
        own = "rank"
    if (pooling := pooling or own) == "rank":
        return Purpose("reranking", pooling, trained_tokens, prefix)
    if embeddings or is_encoder or own != "none":
        return Purpose("embedding", pooling, trained_tokens, prefix)
    template = values.get(f"{_TEMPLATE_KEY}.tool_use") or values.get(_TEMPLATE_KEY)
    return Purpose("chat", pooling, trained_tokens, prefix, bool(template))


def _header(data: mmap.mmap) -> tuple[dict[str, Any], set[str]]:
    """Its values, with None for an array, and its tensors' names."""

    def number(code: str) -> Any:
        return struct.unpack(f"<{code}", data.read(struct.calcsize(code)))[0]

    def text() -> bytes:
        return data.read(number("Q"))

    def value(kind: int) -> Any:
        if kind != _ARRAY:
            return text() if kind == _STRING else number(_CODES[kind])
        kind, count = number("I"), number("Q")
        if kind == _STRING:
            for _ in range(count):
                data.seek(_LENGTH.unpack(data.read(8))[0], 1)
        else:
            data.seek(count * struct.calcsize(_CODES[kind]), 1)
        return None

    if data.read(4) != b"GGUF":
        raise ValueError("no GGUF")
    _version, tensor_count, value_count = number("I"), number("Q"), number("Q")
    values = {text().decode(errors="replace"): value(number("I")) for _ in range(value_count)}
    tensors = set()
    for _ in range(tensor_count):
        tensors.add(text().decode(errors="replace"))
        # Its dimensions, type and offset.
        data.seek(8 * number("I") + 12, 1)
    return values, tensors
