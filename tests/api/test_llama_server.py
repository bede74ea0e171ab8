"""The routes that llama-server's clients probe."""

import pytest

from strata.api.limits import MAX_TOKENIZE_CHARACTERS
from strata.llama import load_vocabulary
from tests.support.assets import vocabulary_path

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


def test_props_and_models_describe_the_server(server):
    props = server.http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == server.service.context_tokens
    assert "<think>" in props["chat_template"] and props["eos_token"] == "<|im_end|>"
    [entry] = server.http.get("/models").json()["data"]
    assert server.http.get("/v1/models/owner/name").json() == entry
    assert entry["id"] == props["model_alias"]


def test_text_goes_to_tokens_and_back(server):
    text = "Hello 🦀<|im_end|>"
    ids = post(server, "/tokenize", content=text)["tokens"]
    assert ids == server.tokenize(text)
    assert post(server, "/detokenize", tokens=ids)["content"] == text
    assert len(post(server, "/tokenize", content=text, parse_special=False)["tokens"]) > len(ids)
    pieces = post(server, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert pieces[0] == {"id": ids[0], "piece": server.text_of(ids[:1])}
    assert isinstance(pieces[-2]["piece"], list)
    assert post(server, "/tokenize") == {"tokens": []}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": "a" * (MAX_TOKENIZE_CHARACTERS + 1)}),
        ("/tokenize", {"content": 5}),
        ("/detokenize", {"tokens": [10**6]}),
        ("/detokenize", {"tokens": [-1]}),
        ("/apply-template", {"messages": []}),
    ],
)
def test_bad_input_is_refused_by_its_field(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(next(iter(body)))


def test_the_applied_template_is_the_prompt_of_that_request(server):
    text = post(server, "/apply-template", **HELLO)["prompt"]
    ids = post(server, "/chat/completions", return_token_ids=True, **HELLO)["prompt_token_ids"]
    assert post(server, "/tokenize", content=text)["tokens"] == ids


def test_a_prompts_text_lacks_what_sentencepiece_adds():
    vocabulary, text = load_vocabulary(vocabulary_path("llama-spm")), "[INST] Hi</s>There"
    assert vocabulary.source_of(vocabulary.tokenize(f"<s>{text}")) == text


def test_openais_routes_need_no_prefix(server):
    assert post(server, "/completions", prompt="a", max_tokens=1)["object"] == "text_completion"
    id = post(server, "/responses", input="a", max_output_tokens=1)["id"]
    assert server.http.get(f"/responses/{id}").json()["id"] == id
    assert server.http.delete(f"/responses/{id}").json()["deleted"]
