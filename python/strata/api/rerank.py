"""Reranking, in Jina's form, or with `texts` in that of Text Embeddings Inference."""

from typing import Annotated

from litestar import post
from msgspec import Meta, Struct

from strata.api.body import read_body
from strata.api.pooling import PoolingBody, named, pooled
from strata.api.respond import Http
from strata.api.writer import Json


class Document(Struct):
    text: str | list[str]
    # The model cannot see them, so they must not be passed over.
    image: None = None
    video: None = None


class RerankBody(PoolingBody, kw_only=True):
    query: str | Document
    documents: list[str | Document] | None = None
    texts: list[str | Document] | None = None
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    return_text: bool | None = None


def _text(given: str | Document) -> str:
    return given if isinstance(given, str) else "".join(given.text)


@post(["/v1/rerank", "/v1/reranking", "/rerank", "/reranking"], status_code=200)
async def rerank(request: Http) -> Json | list[Json]:
    body = await read_body(request, RerankBody)
    field = "texts" if body.documents is None and body.texts is not None else "documents"
    texts = list(map(_text, getattr(body, field) or ()))
    inputs = named([[text] for text in texts], field)
    rows, envelope = await pooled(request, body, "rerank", inputs, _text(body.query))
    scores = [row.item() for row in rows]
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    if field == "texts":
        return [
            {"index": i, "score": scores[i]} | ({"text": texts[i]} if body.return_text else {})
            for i in best
        ]
    results: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in best]
    for result in results if body.return_documents else ():
        result["document"] = {"text": texts[result["index"]]}
    return envelope | {"results": results}


ROUTES = [rerank]
