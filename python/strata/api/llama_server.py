"""The routes of llama-server's own that its clients probe."""

from dataclasses import asdict

import msgspec
from litestar import Response, get, post
from msgspec import Struct

from strata import __version__
from strata.api.access import owner_of
from strata.api.body import read_body
from strata.api.chat.request import ChatBody, to_request
from strata.api.fields import TokenId
from strata.api.limits import MAX_DETOKENIZE_TOKENS, MAX_TOKENIZE_CHARACTERS, check_count
from strata.api.respond import Http, sees_images, while_connected
from strata.api.writer import Json
from strata.errors import InvalidRequestError
from strata.llama.tokenizer import GgufVocabulary
from strata.service import AnyService, Service
from strata.system.pacing import pace


class TokenizeBody(Struct):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Struct):
    tokens: list[TokenId] = []


@get("/props")
async def props(request: Http) -> Json:
    return props_of(request.app.state.service)


def props_of(service: AnyService) -> Json:
    settings, model = service.settings, service.model
    limit = -1 if settings.n_predict is None else settings.n_predict
    params = asdict(model.sampling_options(settings.sampling))
    params["seed"] = settings.sampling.seed if settings.sampling.is_seeded else -1
    return {
        "default_generation_settings": {
            "n_ctx": service.context_tokens,
            "params": params | {"n_predict": limit, "max_tokens": limit},
        },
        "total_slots": settings.parallel,
        "model_alias": service.model_name,
        "model_path": settings.model.name,
        "modalities": {"vision": service.sees_images, "video": False, "audio": False},
        "chat_template": service.chat_template,
        "chat_template_caps": dict.fromkeys(
            ("supports_tools", "supports_tool_calls"), bool(service.chat_template)
        ),
        "bos_token": model.vocabulary.bos_text,
        "eos_token": model.vocabulary.eos_text,
        "build_info": f"strata {__version__}",
        "is_sleeping": False,
    }


@post("/tokenize", status_code=200)
async def tokenize(request: Http) -> Response[bytes]:
    service: Service = request.app.state.service
    body = await read_body(request, TokenizeBody)
    check_count(body.content, MAX_TOKENIZE_CHARACTERS, "characters", "content")
    work = service.aside(_tokenized, body, service.model.vocabulary)
    return Response(await while_connected(request, work), media_type="application/json")


def _tokenized(body: TokenizeBody, vocabulary: GgufVocabulary) -> bytes:
    pace(len(body.content))
    text, split = body.content.encode(), vocabulary.tokenizer.tokenize
    ids: list[int] = split(text, special=body.parse_special, framed=body.add_special).tolist()
    if not body.with_pieces:
        return msgspec.json.encode({"tokens": ids})
    entries = {id: {"id": id, "piece": _piece(vocabulary.piece(id))} for id in set(ids)}
    return msgspec.json.encode({"tokens": [entries[id] for id in ids]})


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


@post("/detokenize", status_code=200)
async def detokenize(request: Http) -> Json:
    service: Service = request.app.state.service
    body = await read_body(request, DetokenizeBody)
    ids, vocabulary = body.tokens, service.model.vocabulary
    check_count(ids, MAX_DETOKENIZE_TOKENS, "tokens", "tokens")
    if max(ids, default=0) >= vocabulary.size:
        raise InvalidRequestError(f"token ids must be below {vocabulary.size}", "tokens")
    data = await while_connected(
        request, service.aside(lambda: b"".join(map(vocabulary.piece, ids)))
    )
    return {"content": data.decode(errors="replace")}


@post("/apply-template", status_code=200)
async def apply_template(request: Http) -> Json:
    service: Service = request.app.state.service
    body = await read_body(request, ChatBody)
    asked = to_request(body, owner_of(request), sees_images(request))
    return {"prompt": await while_connected(request, service.prompt_text(asked))}


ROUTES = [props, tokenize, detokenize]
