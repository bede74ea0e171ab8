"""The list of models, which OpenAI's, Anthropic's and llama-server's clients can all read."""

from typing import Literal, Protocol

from litestar import get
from msgspec import Struct

from strata.api.respond import Http
from strata.api.writer import Json
from strata.monitor import Monitor
from strata.monitor.stats import CacheUsage, EngineStats
from strata.settings import Kind

Status = Literal["unloaded", "loading", "loaded", "sleeping"]

_OUTPUTS: dict[Kind, str] = {"chat": "text", "embedding": "embeddings", "reranking": "scores"}


class Card(Struct, frozen=True, kw_only=True):
    """What clients may know of a model. A number that is not known is 0."""

    id: str
    aliases: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    source: str = "command_line"
    kind: Kind = "chat"
    status: Status = "unloaded"
    error: str | None = None
    architecture: str = ""
    # Before its first load, the most that it will get.
    context_tokens: int = 0
    trained_tokens: int = 0
    vocabulary_size: int = 0
    sees_images: bool = False
    has_template: bool = False
    size_bytes: int = 0
    # By device, while it is loaded.
    memory_bytes: dict[str, int] = {}


class Models(Protocol):
    """The one model of a server, or all of the router's."""

    can_load: bool

    def cards(self) -> list[Card]: ...
    def card(self, name: str | None) -> Card: ...
    def watched(self) -> list[tuple[Monitor, EngineStats | None]]: ...
    def cache(self) -> CacheUsage: ...
    async def reload(self) -> None: ...


def models_of(http: Http) -> Models:
    models: Models = http.app.state.models
    return models


@get(["/v1/models", "/models"])
async def list_models(request: Http) -> Json:
    if request.query_params.get("reload") in ("1", "true"):
        await models_of(request).reload()
    entries = list(map(_entry, models_of(request).cards()))
    ids = [entry["id"] for entry in entries] or [None]
    ends = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return {"object": "list", "data": entries} | ends


@get(["/v1/models/{id:path}", "/models/{id:path}"])
async def get_model(request: Http) -> Json:
    return _entry(models_of(request).card(request.path_params["id"].removeprefix("/")))


def _entry(card: Card) -> Json:
    failure = {"failed": True, "error": card.error} if card.error else {}
    meta = {
        "n_ctx": card.context_tokens,
        "n_ctx_train": card.trained_tokens,
        "n_vocab": card.vocabulary_size,
        "size": card.size_bytes,
    }
    return {
        "id": card.id,
        "object": "model",
        "created": 0,
        "owned_by": "strata",
        "type": "model",
        "display_name": card.id,
        "created_at": "1970-01-01T00:00:00Z",
        "context_length": card.context_tokens,
        # The rest is where llama-server's clients look.
        "aliases": card.aliases,
        "tags": card.tags,
        "source": card.source,
        "status": {"value": card.status, "args": []} | failure,
        "architecture": {
            "input_modalities": ["text", "image"] if card.sees_images else ["text"],
            "output_modalities": [_OUTPUTS[card.kind]],
        },
        "meta": {name: value for name, value in meta.items() if value},
    }


ROUTES = [list_models, get_model]
