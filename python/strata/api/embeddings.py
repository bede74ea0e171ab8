"""OpenAI Embeddings, and llama-server's own form of them."""

import asyncio
from typing import Annotated, Literal

import msgspec
import numpy as np
from litestar import Response, post
from msgspec import Meta, Raw, Struct

from strata.api.body import read_body
from strata.api.fields import TokenId
from strata.api.pooling import PoolingBody, named, pooled
from strata.api.respond import Http
from strata.api.thinking import first_given
from strata.errors import InvalidRequestError
from strata.llama.batch import Hidden
from strata.service.pooling import Input, PoolingService

_INT16_RANGE = 32760


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Entry(Struct, forbid_unknown_fields=True):
    prompt_string: str = ""
    content: list[TextPart] = []


Inputs = str | Entry | list[str | TokenId | Entry | list[str | TokenId]]


class EmbeddingBody(PoolingBody, kw_only=True):
    input: Inputs | None = None
    content: Inputs | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=16)] | None = None


def _inputs(given: Inputs, field: str) -> dict[str, Input]:
    if not isinstance(given, list):
        return {field: _parts(given)}
    if not any(isinstance(entry, int) for entry in given):
        return named(list(map(_parts, given)), field)
    # A list with a token id in it is one input.
    return {field: [part for entry in given for part in _parts(entry)]}


def _parts(entry: str | int | Entry | list[str | int]) -> Input:
    if isinstance(entry, Entry):
        return [entry.prompt_string + "".join(part.text for part in entry.content)]
    return entry if isinstance(entry, list) else [entry]


def _normalised(rows: Hidden, norm: int) -> Hidden:
    if norm < 0:
        return rows
    sizes = np.linalg.norm(rows.astype(np.float64), norm or np.inf, axis=1, keepdims=True)
    scaled = rows / np.where(sizes, sizes, 1) * (1 if norm else _INT16_RANGE)
    return np.asarray(scaled, np.float32)


@post(["/v1/embeddings", "/embeddings", "/embedding"], status_code=200)
async def create_embeddings(request: Http) -> Response[bytes]:
    service: PoolingService = request.app.state.service
    body = await read_body(request, EmbeddingBody)
    if (given := first_given(body.input, body.content)) is None:
        raise InvalidRequestError("input is missing", "input")
    field = "content" if body.input is None else "input"
    is_openai = field == "input" and request.scope["path"].startswith("/v1/")
    if is_openai and service.pooling == "none":
        message = "without pooling each token has an embedding: use /embeddings, or --pooling"
        raise InvalidRequestError(message)
    if (body.dimensions or 0) > (width := service.model.weights.hidden_width):
        raise InvalidRequestError(f"dimensions is more than the model's {width}", "dimensions")
    norm = service.settings.embd_normalize if body.embd_normalize is None else body.embd_normalize
    results, envelope = await pooled(request, body, "embeddings", _inputs(given, field))

    def entry(index: int, rows: Hidden) -> Raw:
        rows = _normalised(rows[:, : body.dimensions], -1 if service.pooling == "none" else norm)
        # msgspec writes bytes in base64.
        is_packed = body.encoding_format == "base64"
        values = [row.astype("<f4").tobytes() for row in rows] if is_packed else rows.tolist()
        own = (
            {"object": "embedding", "embedding": values[0]} if is_openai else {"embedding": values}
        )
        return Raw(msgspec.json.encode({"index": index} | own))

    def encoded() -> bytes:
        data = [entry(index, rows) for index, rows in enumerate(results)]
        return msgspec.json.encode(envelope | {"data": data} if is_openai else data)

    content = encoded() if sum(map(len, results)) == 1 else await asyncio.to_thread(encoded)
    return Response(content, media_type="application/json")


ROUTES = [create_embeddings]
