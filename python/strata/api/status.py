"""The page, the caller's request list and the metrics."""

from importlib.resources import files
from typing import Any

from litestar import Response, get
from litestar.exceptions import NotFoundException
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from strata import __version__
from strata.api.access import owner_of
from strata.api.models import Card, models_of
from strata.api.respond import Http
from strata.monitor.metrics import exposition
from strata.request import Scope

MEDIA_TYPES = {
    "index.html": "text/html",
    "page.css": "text/css",
    "page.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
# The page shows text that clients chose, and holds an API key. Trusted Types, with no policy
# allowed, make the browser refuse to parse any string as markup.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
STATIC_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@get("/")
async def page() -> Response[bytes]:
    return _static_response("index.html")


@get("/static/{name:str}")
async def static_file(request: Http) -> Response[bytes]:
    return _static_response(request.path_params["name"])


@get("/strata/requests")
async def recent_requests(request: Http) -> Response[dict[str, Any]]:
    models = models_of(request)
    scope = Scope(owner_of(request), request.query_params.get("cache_salt", ""))
    cards, store = models.cards(), models.cache()
    first = cards[0] if cards else Card(id="")
    rows = [row for monitor, _ in models.watched() for row in monitor.requests(scope)]
    body = {
        "version": __version__,
        "model": first.id,
        "context_tokens": first.context_tokens,
        "models": cards,
        "can_load": models.can_load,
        "cache": {
            "ram_bytes": store.ram_bytes,
            "ram_budget_bytes": store.ram_budget_bytes,
            "disk_bytes": store.disk_bytes,
            "disk_budget_bytes": store.disk_budget_bytes,
        },
        "requests": sorted(rows, key=lambda row: row.created, reverse=True),
    }
    return Response(body, headers={"Cache-Control": "no-store"})


@get("/metrics")
async def metrics(request: Http) -> Response[bytes]:
    models, name = models_of(request), request.query_params.get("model")
    sources = [(monitor.model, monitor.metrics, stats) for monitor, stats in models.watched()]
    if name:
        sources = [source for source in sources if source[0] == models.card(name).id]
    text = exposition(sources, models.cache(), labelled=models.can_load)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _static_response(name: str) -> Response[bytes]:
    if name not in MEDIA_TYPES:
        raise NotFoundException
    content = (files("strata.api") / "static" / name).read_bytes()
    return Response(content, media_type=MEDIA_TYPES[name], headers=STATIC_HEADERS)


ROUTES = [page, static_file, recent_requests, metrics]
