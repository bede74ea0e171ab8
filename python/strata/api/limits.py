"""Bounds on a request, each far above what agents send. docs/api.md lists them."""

from collections.abc import Sequence, Sized
from typing import Any

import msgspec

from strata._core import json_shape
from strata.errors import InvalidRequestError
from strata.settings import MIB

MAX_HEADER_BYTES = 64 * 1024
MAX_BODY_BYTES = 32 * MIB
# For a model that sees: a few hundred screenshots.
MAX_BODY_WITH_IMAGES_BYTES = 256 * MIB
MAX_IMAGES = 1000
MAX_DEPTH = 100
# Three bytes of JSON can decode to a hundred, so the body's size alone does not bound memory.
MAX_VALUES = 500_000
MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
MAX_SCHEMA_BYTES = 256 * 1024
MAX_GRAMMAR_CHARACTERS = 64 * 1024
# Converting a grammar takes time with the square of their number.
MAX_GRAMMAR_RULES = 500
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_WRAP_UP_CHARACTERS = 1024
MAX_TOKENIZE_CHARACTERS = 2_000_000
MAX_DETOKENIZE_TOKENS = 250_000
MAX_TOP_LOGPROBS = 20
# Texts to embed, or documents to rank.
MAX_INPUTS = 8192
# Those that a reply names.
MAX_OMISSIONS = 64


def body_limit(sees_images: bool) -> int:
    return MAX_BODY_WITH_IMAGES_BYTES if sees_images else MAX_BODY_BYTES


def check_count(items: Sized, limit: int, what: str, param: str) -> None:
    if len(items) > limit:
        raise InvalidRequestError(f"{param} has {len(items)} {what}; the limit is {limit}", param)


def check_schema(schema: dict[str, Any], param: str) -> None:
    check_count(msgspec.json.encode(schema), MAX_SCHEMA_BYTES, "bytes of schema", param)


def check_arguments(texts: Sequence[str]) -> None:
    """Past calls' arguments are JSON inside strings, which the body's own check cannot see."""
    # A value takes a character at least.
    if sum(map(len, texts)) > MAX_VALUES < sum(json_shape(text.encode())[1] for text in texts):
        message = f"the calls' arguments have more JSON values than the limit of {MAX_VALUES}"
        raise InvalidRequestError(message)


def check_structure(body: bytes) -> None:
    """Refuse JSON that is too deep or holds too many values, without building any of them."""
    depth, values = json_shape(body)
    if depth > MAX_DEPTH:
        raise InvalidRequestError(f"the body is nested deeper than the limit of {MAX_DEPTH}")
    if values > MAX_VALUES:
        raise InvalidRequestError(f"the body has more JSON values than the limit of {MAX_VALUES}")
