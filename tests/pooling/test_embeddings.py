import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from json import dumps

import numpy as np
import openai
import pytest

from tests.models.bert import CONFIG, ids_of, random_weights, reference_rows, tiny_bert
from tests.support.assets import scripted
from tests.support.process import wait_for
from tests.support.server import serve

WEIGHTS = random_weights(CONFIG)
CATS = ids_of("[CLS] the cat ##s , cat ##ing [SEP]")


def unit(vector):
    return vector / np.linalg.norm(vector)


def expected(ids):
    return unit(reference_rows(CONFIG, WEIGHTS, ids).mean(0))


def post(server, input, path="/v1/embeddings", **fields):
    return server.http.post(path, json={"input": input} | fields)


def embed(server, input, **fields):
    response = post(server, input, **fields)
    assert response.is_success, response.text
    return np.array([entry["embedding"] for entry in response.json()["data"]])


def rows_of(server, salt):
    return server.http.get("/strata/requests", params={"cache_salt": salt}).json()["requests"]


@contextmanager
def held(server, monkeypatch):
    """No pass ends inside this. Gives the lengths of each pass's inputs."""
    context, passes, gate = server.service.engine.context, [], threading.Event()
    real = context.pool

    def pool(spans):
        passes.append([len(span.tokens) for span in spans])
        gate.wait()
        return real(spans)

    monkeypatch.setattr(context, "pool", pool)
    try:
        yield passes
    finally:
        gate.set()


@pytest.mark.parametrize("encoding", ["base64", "float"])
def test_the_sdk_gets_what_transformers_would_compute(embedder, encoding):
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="any")
    # The SDK asks for base64 by itself, and only then decodes it.
    asked = {} if encoding == "base64" else {"encoding_format": encoding}
    reply = client.embeddings.create(model="any", input=["The CÄTS, cating", ""], **asked)
    assert np.allclose(reply.data[0].embedding, expected(CATS), atol=2e-3)
    assert np.allclose(reply.data[1].embedding, expected(ids_of("[CLS] [SEP]")), atol=2e-3)
    assert (reply.model, reply.usage.prompt_tokens, reply.data[1].index) == ("any", 10, 1)


def test_inputs_that_share_a_batch_do_not_see_each_other(embedder):
    rng = np.random.default_rng(0)
    inputs = [rng.integers(5, 150, n).tolist() for n in (400, 3, 200, 57, 1, 300, *[2] * 70)]
    assert np.allclose(embed(embedder, inputs), list(map(expected, inputs)), atol=2e-3)


def test_every_spelling_of_an_input_gives_the_same(embedder):
    text = "the cats, cating"
    parts = [{"type": "text", "text": text[:5]}, {"type": "text", "text": text[5:]}]
    for given in text, CATS, [CATS], [CATS[0], text, CATS[-1]], {"prompt_string": text}:
        assert np.allclose(embed(embedder, given), [expected(CATS)], atol=2e-3)
    assert np.allclose(embed(embedder, [{"content": parts}]), [expected(CATS)], atol=2e-3)
    for path in "/embedding", "/embeddings", "/v1/embeddings":
        (entry,) = embedder.http.post(path, json={"content": text}).json()
        assert np.allclose(entry["embedding"], [expected(CATS)], atol=2e-3)
    tokenized = embedder.http.post("/tokenize", json={"content": text, "add_special": True})
    assert tokenized.json()["tokens"] == CATS


def test_norms_and_dimensions(embedder):
    (raw,) = embed(embedder, CATS, embd_normalize=-1)
    assert np.allclose(raw, reference_rows(CONFIG, WEIGHTS, CATS).mean(0), atol=0.02)
    assert np.allclose(embed(embedder, CATS, embd_normalize=1), raw / np.abs(raw).sum())
    assert np.allclose(embed(embedder, CATS, embd_normalize=0), raw / np.abs(raw).max() * 32760)
    assert np.allclose(embed(embedder, CATS, dimensions=8), unit(raw[:8]))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": ["cat", "cat " * 399]}, "input[1]", "401 tokens, and embedder takes 400"),
        ({"input": [[5], []]}, "input[1]", "empty"),
        ({"input": []}, "input", "empty"),
        ({}, "input", "missing"),
        ({"input": [5, 100_000]}, "input", "100000"),
        ({"input": [-1]}, "input[0]", ">= 0"),
        ({"input": ["a"] * 8193}, "input", "8192"),
        ({"input": ["a" * 2_000_001]}, "input[0]", "characters"),
        ({"input": "a", "dimensions": 65}, "dimensions", "64"),
        ({"input": {"content": [{"type": "image_url"}]}}, "input.content[0].type", "image_url"),
    ],
)
def test_bad_input_is_refused_by_name_before_anything_is_evaluated(embedder, fields, param, words):
    before = embedder.decoded_tokens
    response = embedder.http.post("/v1/embeddings", json=fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], embedder.decoded_tokens) == (400, param, before)
    assert words in error["message"]


def test_an_unknown_field_is_named(embedder):
    report = post(embedder, "cat", input_type="query", user="me", other=None).json()["strata"]
    assert [omission["name"] for omission in report["omitted"]] == ["input_type"]


def test_a_request_is_in_the_log_the_list_and_the_metrics(embedder, caplog):
    caplog.set_level(logging.INFO, "strata")
    embed(embedder, [CATS, CATS], cache_salt="seen")
    post(embedder, [], cache_salt="seen")
    refused, served = rows_of(embedder, "seen")
    assert (served["route"], served["state"], served["position"]) == ("embeddings", "finished", 16)
    assert (refused["route"], refused["refused"]) == ("embeddings", "invalid_request")
    assert f"embeddings {served['id']} match=raw cached=0 read=16 " in caplog.text
    assert 'outcome="end",route="embeddings"' in embedder.http.get("/metrics").text
    assert embedder.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 400


def test_a_disconnect_ends_the_work_within_a_batch(embedder, monkeypatch):
    with held(embedder, monkeypatch) as passes:
        connection = HTTPConnection(embedder.url.removeprefix("http://"))
        body = {"input": [[5] * 300] * 9, "cache_salt": "gone"}
        connection.request("POST", "/v1/embeddings", dumps(body))
        wait_for(lambda: passes, "the first batch")
        connection.close()
        wait_for(lambda: rows_of(embedder, "gone")[0]["stop_reason"] == "cancelled", "the end")
    embed(embedder, [5])
    assert passes == [[300], [1]]


def test_short_requests_share_a_pass_ahead_of_a_long_ones_next(embedder, monkeypatch):
    with ThreadPoolExecutor() as threads:
        with held(embedder, monkeypatch) as passes:
            threads.submit(embed, embedder, [[5] * 300] * 2)
            wait_for(lambda: passes, "the first batch")
            replies = [threads.submit(embed, embedder, ids) for ids in ([6, 7], [8, 9])]
            wait_for(lambda: embedder.service.engine.stats().queued == 2, "both to wait")
        got = [reply.result()[0] for reply in replies]
    assert passes == [[300], [2, 2], [300]]
    assert np.allclose(got, [expected([6, 7]), expected([8, 9])], atol=2e-3)


def test_keys_and_pooling_flags(tmp_path):
    rows, model = reference_rows(CONFIG, WEIGHTS, CATS), tiny_bert(tmp_path)
    with serve(model, pooling="none", api_keys=("k",)) as server:
        for path in "/embeddings", "/v1/chat/completions":
            assert post(server, CATS, path).status_code == 401
        server.http.headers["x-api-key"] = "k"
        assert "--pooling" in post(server, CATS).json()["error"]["message"]
        _, entry = post(server, [[5, 6], CATS], "/embeddings").json()
        assert np.allclose(entry["embedding"], rows, atol=0.02)
        assert "limit of" in post(server, ["a " * 398] * 700, "/embeddings").text
    # An encoder's last token, unlike a causal model's, needs the whole input in one batch.
    with serve(model, pooling="last") as server:
        last = reference_rows(CONFIG, WEIGHTS, CATS * 50)[-1]
        assert np.allclose(embed(server, CATS * 50), unit(last), atol=2e-3)


@pytest.mark.parametrize("memory", ["attention", "hybrid"])
def test_a_causal_model_embeds_a_long_input_in_pieces(memory):
    inputs = [list(range(100, 700)), [7, 8, 9], [10, 11]]
    with serve(scripted(memory), embeddings=True, pooling="none", ctx_size=600) as server:
        alone = [post(server, ids, "/embeddings").json()[0]["embedding"][-1] for ids in inputs]
    with serve(scripted(memory), embeddings=True, pooling="last", ctx_size=600) as server:
        assert server.service.engine.context.options.batch_tokens < 600
        assert np.allclose(embed(server, inputs), list(map(unit, np.array(alone))), atol=2e-3)
        assert "under --embeddings" in server.http.post("/v1/completions", json={}).text
