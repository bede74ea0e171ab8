"""What the routes for embeddings and for reranking share."""

from msgspec import Struct

from strata.api.access import owner_of
from strata.api.body import decode
from strata.api.limits import MAX_INPUTS, MAX_OMISSIONS, MAX_TOKENIZE_CHARACTERS, check_count
from strata.api.respond import Http, admitted, client_of, routed, while_connected
from strata.api.writer import Json
from strata.errors import InvalidRequestError
from strata.llama.batch import Hidden
from strata.request import Omission, Scope
from strata.service.pooling import Input, PoolingRequest, PoolingService

_SHORT_BYTES = 2048


class PoolingBody(Struct, kw_only=True):
    model: str | None = None
    cache_salt: str | None = None
    user: str | None = None


def named(inputs: list[Input], field: str) -> dict[str, Input]:
    if not inputs:
        raise InvalidRequestError(f"{field} is empty", field)
    check_count(inputs, MAX_INPUTS, "entries", field)
    return {f"{field}[{index}]": parts for index, parts in enumerate(inputs)}


async def pooled(
    http: Http, body: PoolingBody, route: str, inputs: dict[str, Input], query: str = ""
) -> tuple[list[Hidden], Json]:
    """Each input's rows, and the envelope of the reply."""
    service: PoolingService = http.app.state.service
    for name, parts in (inputs | {"query": [query]}).items():
        text = "".join(part for part in parts if isinstance(part, str))
        check_count(text, MAX_TOKENIZE_CHARACTERS, "characters", name)
    given = (name for name, value in decode(http.state.body, dict).items() if value is not None)
    unknown = [name for name in given if name not in body.__struct_fields__][:MAX_OMISSIONS]
    omitted = tuple(Omission("field", name[:100], "Strata does not know it") for name in unknown)
    scope = Scope(owner_of(http), body.cache_salt or "")
    is_short = len(inputs) == 1 and len(http.state.body) < _SHORT_BYTES
    client, waited = client_of(http), routed(http).waited_seconds
    request = PoolingRequest(inputs, scope, route, query, omitted, client, is_short, waited)
    tokens = await admitted(http, lambda: service.tokenize(request))
    rows, report = await while_connected(http, service.pool(request, tokens))
    usage = {"prompt_tokens": report.prompt_tokens, "total_tokens": report.prompt_tokens}
    model = body.model or service.model_name
    return rows, {"object": "list", "model": model, "usage": usage, "strata": report}
