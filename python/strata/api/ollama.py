"""The routes by which editors find Ollama's models. They then speak OpenAI's chat."""

from hashlib import sha256

from litestar import get, post
from msgspec import Struct

from strata.api.body import read_body
from strata.api.models import Card, models_of
from strata.api.respond import Http
from strata.api.writer import Json

# Clients refuse an old Ollama. This is its first version with all three protocols.
_VERSION = "0.14.0"


class _ShowBody(Struct):
    model: str | None = None
    name: str | None = None


@get("/api/version")
async def version() -> Json:
    return {"version": _VERSION}


@get("/api/tags")
async def tags(request: Http) -> Json:
    cards = models_of(request).cards()
    usable = (card for card in cards if card.kind != "reranking" and card.architecture)
    return {"models": list(map(_entry, usable))}


@post("/api/show", status_code=200)
async def show(request: Http) -> Json:
    body = await read_body(request, _ShowBody)
    card = models_of(request).card(body.model or body.name)
    facts = {
        "general.architecture": card.architecture,
        "general.basename": card.id,
        # What is served, and not what it was trained for.
        f"{card.architecture}.context_length": card.context_tokens,
    }
    return _entry(card) | {"model_info": facts, "parameters": f"num_ctx {card.context_tokens}"}


def _entry(card: Card) -> Json:
    abilities = {
        "completion": card.kind == "chat",
        "embedding": card.kind == "embedding",
        "tools": card.kind == "chat" and card.has_template,
        "vision": card.sees_images,
    }
    return {
        "name": card.id,
        "model": card.id,
        "modified_at": "1970-01-01T00:00:00Z",
        "size": card.size_bytes,
        # Clients use it only to tell models apart.
        "digest": sha256(card.id.encode(errors="replace")).hexdigest(),
        "details": {
            "format": "gguf",
            "family": card.architecture,
            "families": [card.architecture],
            "parameter_size": "",
            "quantization_level": "",
        },
        "capabilities": [name for name, has_it in abilities.items() if has_it],
    }


ROUTES = [version, tags, show]
