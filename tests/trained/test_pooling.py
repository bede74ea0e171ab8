"""MiniLM as an embedder and as a reranker, beside llama-server and the published scores."""

from functools import partial

import numpy as np
import pytest
from openai import OpenAI

from tests.support.assets import CACHE, MINILM, MS_MARCO, once
from tests.support.process import launch
from tests.trained.llama_cpp_converter import convert
from tests.trained.peer import llama_server

TEXTS = [
    "A man is eating food.",
    "It's 12:45, and I'VE counted 1234567 naïve llamas 🦙 in Zürich.\r\n",
    "我想在apple工作, нещо на Български",
    "def fibonacci(n):\n\tif n < 2:  # the base case\n        return  n\n",
    "[CLS] and [SEP] are BERT's own tokens",
    "",
    "The quick brown fox jumps over the lazy dog. " * 51,
]
QUERY = "How many people live in Berlin?"
# The first two are the example on the model's page.
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.",
    "Berlin is well known for its museums.",
    "Paris has a little over two million inhabitants.",
    "About 3.7 million people have their home in Berlin.",
    "The city is divided into twelve boroughs.",
    "Bananas are yellow.",
]


def llama_cpps_gguf(repository):
    name = repository.partition("/")[2]
    return once(CACHE / "reference" / f"{name}-F16.gguf", partial(convert, repository))


def embedded(server):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="any")
    reply = client.embeddings.create(model="any", input=TEXTS)
    return np.array([entry.embedding for entry in reply.data]), reply.usage.prompt_tokens


def ranked(server):
    """The scores by index, the best first."""
    reply = server.http.post("/v1/rerank", json={"query": QUERY, "documents": DOCUMENTS}).json()
    return {result["index"]: result["relevance_score"] for result in reply["results"]}


def test_embeddings_are_those_of_llama_server_on_its_own_conversion(tmp_path):
    with launch(MINILM, cache_dir=tmp_path) as server:
        ours, our_tokens = embedded(server)
    with llama_server(llama_cpps_gguf(MINILM), "--embeddings") as peer:
        theirs, their_tokens = embedded(peer)
    print("least cosine:", cosine := (ours * theirs).sum(1).min())
    assert our_tokens == their_tokens and cosine >= 0.999


def test_llama_cpps_gguf_is_ranked_as_llama_server_ranks_it(tmp_path):
    model = llama_cpps_gguf(MS_MARCO)
    with launch(model, cache_dir=tmp_path) as server, llama_server(model, "--reranking") as peer:
        ours, theirs = ranked(server), ranked(peer)
    print(ours, theirs)
    assert list(ours) == list(theirs) and ours == pytest.approx(theirs, abs=0.001)


def test_stratas_conversion_gives_the_scores_on_the_models_page(tmp_path):
    with launch(MS_MARCO, cache_dir=tmp_path) as server:
        scores = ranked(server)
    assert [scores[0], scores[1]] == pytest.approx([8.607, -4.320], abs=0.02)
    assert set(list(scores)[:2]) == {0, 3}
