import httpx
import pytest

from tests.api.wire import PATHS, TOOLS, body, post, thought
from tests.support.agent import call_text
from tests.support.assets import scripted
from tests.support.server import serve

ANN, BOB = {"authorization": "Bearer ann"}, {"x-api-key": "bob"}


@pytest.fixture(scope="module")
def keyed():
    with serve(scripted("hybrid"), api_keys=("ann", "bob"), ctx_size=2048) as server:
        yield server


@pytest.fixture(scope="module")
def opened():
    cors = ("http://app.example", "http://gpu-box:*")
    with serve(scripted("hybrid"), cors=cors, ctx_size=2048) as server:
        yield server


@pytest.mark.parametrize("headers", [{}, {"x-api-key": "an"}, {"authorization": "Basic ann"}])
def test_a_key_guards_all_but_health_and_the_page(keyed, headers):
    guarded = [
        *(("POST", path) for path in PATHS.values()),
        ("POST", "/v1/completions"),
        ("POST", "/v1/messages/count_tokens"),
        ("DELETE", "/v1/responses/resp_a"),
        *(
            ("GET", p)
            for p in ("/v1/responses/resp_a", "/v1/models", "/metrics", "/strata/requests")
        ),
    ]
    for method, path in guarded:
        assert keyed.http.request(method, path, headers=headers).status_code == 401, path
    for path in ("/health", "/", "/static/page.js"):
        assert keyed.http.get(path, headers=headers).status_code == 200, path


def test_either_header_may_hold_the_key(keyed):
    for headers in (ANN, BOB, ANN | {"x-api-key": "stale"}):
        assert (
            keyed.http.get("/v1/models", headers=headers).json()["data"][0]["context_length"]
            == 2048
        )


@pytest.mark.parametrize("protocol", PATHS)
def test_keys_and_salts_share_no_cache(keyed, protocol):
    request = body(protocol)

    def cached(headers, **fields):
        return post(keyed, protocol, request | fields, headers=headers)["strata"]["cached_tokens"]

    assert [cached(ANN), cached(BOB), cached(ANN, cache_salt=protocol)] == [0, 0, 0]
    assert cached(ANN) > 0


def test_one_keys_ids_do_nothing_for_another(keyed):
    request = body("responses", tools=TOOLS["responses"], return_token_ids=True)
    keyed.say(thought(call_text("shell", command="ls"), reasoning="The secret is swordfish."))
    first = post(keyed, "responses", request, headers=ANN)
    reasoning, call = first["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "ok"}

    replay = request | {"input": [*request["input"], reasoning | {"content": []}, call, result]}
    theirs = post(keyed, "responses", replay, headers=BOB)
    assert theirs["strata"]["cached_tokens"] == 0
    assert "swordfish" not in keyed.text_of(theirs["prompt_token_ids"])
    own = post(keyed, "responses", replay, headers=ANN)
    assert "swordfish" in keyed.text_of(own["prompt_token_ids"])

    for fields in (
        {"previous_response_id": first["id"], "input": [result]},
        {"input": [{"type": "item_reference", "id": reasoning["id"]}]},
    ):
        response = keyed.http.post(PATHS["responses"], json=request | fields, headers=BOB)
        assert response.status_code == 400
    path = f"/v1/responses/{first['id']}"
    assert keyed.http.get(path, headers=BOB).status_code == 404
    assert keyed.http.delete(path, headers=BOB).status_code == 404
    assert keyed.http.get(path, headers=ANN).status_code == 200
    assert (
        first["id"].removeprefix("resp_")
        not in keyed.http.get("/strata/requests", headers=BOB).text
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8080"}, 200),
        ({"host": "[::1]:8080", "origin": "http://[::1]:8080"}, 200),
        ({"host": "other.example"}, 403),
        ({"host": "other.example", "origin": "http://other.example"}, 403),
        ({"host": "127.0.0.1.other.example"}, 403),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_a_keyless_server_refuses_foreign_pages(server, headers, status):
    response = server.http.post(PATHS["chat"], json=body("chat", max_tokens=1), headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_cors_opens_what_it_names_and_no_more(opened):
    def models(**headers):
        return opened.http.get("/v1/models", headers=headers)

    page = {"origin": "http://app.example"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    for response in (models(**page), opened.http.options(PATHS["chat"], headers=page | asks)):
        assert response.is_success
        assert response.headers["access-control-allow-origin"] == page["origin"]
    assert models(host="gpu-box:8080").is_success
    assert models(origin="http://other.example").status_code == httpx.codes.FORBIDDEN
    assert models(host="other.example").status_code == httpx.codes.FORBIDDEN
