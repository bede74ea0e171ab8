"""SmolVLM-256M, and llama-server on the same requests."""

import pytest
from llama_cpp import mtmd_cpp
from PIL import Image

from tests.support.agent import SLACK_TOKENS
from tests.support.images import counted, noise, part, seeing
from tests.support.replies import every_logprob
from tests.support.server import serve
from tests.trained.peer import llama_server
from tests.trained.smolvlm import smolvlm

QUESTION = {"type": "text", "text": "What color is this image? Answer in one word."}
GREEDY = {"temperature": 0, "max_tokens": 12}


def asked_about(picture):
    return [{"role": "user", "content": [part(picture), QUESTION]}]


def chat(http, messages, **fields):
    response = http.post("/v1/chat/completions", json={"messages": messages} | GREEDY | fields)
    assert response.is_success, response.text
    return response.json()


def test_it_names_colours_and_reads_no_image_twice(tmp_path, monkeypatch):
    model, projector = smolvlm()
    settings = {"mmproj": projector, "cache_dir": tmp_path, "cache_disk_mib": 512, "threads": None}
    encodings = counted(monkeypatch, mtmd_cpp, "mtmd_encode_chunk")

    def follow_up(server, question):
        messages.append({"role": "user", "content": question})
        encodings.clear()
        reply = chat(server.http, messages)
        messages.append(reply["choices"][0]["message"])
        floor = len(
            server.tokenize(f"<end_of_utterance>\nUser: {question}<end_of_utterance>\nAssistant:")
        )
        assert reply["timings"]["prompt_n"] <= floor + SLACK_TOKENS and not encodings
        return messages[-1]["content"].lower()

    with serve(model, ctx_size=4096, **settings) as server:
        for colour in ("red", "blue"):
            messages = asked_about(Image.new("RGB", (512, 64), colour))
            messages.append(chat(server.http, messages)["choices"][0]["message"])
            assert colour in messages[-1]["content"].lower()
        assert encodings
        follow_up(server, "Is it a photo? Answer in one word.")
    with serve(model, ctx_size=4096, **settings) as server:
        assert "blue" in follow_up(server, QUESTION["text"])


@pytest.mark.parametrize("name", ["SmolVLM", "hybrid", "sliding"])
def test_counts_and_the_first_token_agree_with_llama_server(name):
    model, projector = (
        smolvlm() if name == "SmolVLM" else (seeing(name)[0], seeing(name)[1]["mmproj"])
    )
    request = asked_about(noise(0, 512, 64))
    # The fixture's first token is scripted, and its second shows its state.
    fields = {"max_tokens": 1 if name == "SmolVLM" else 2, "logprobs": True, "top_logprobs": 2}
    with serve(model, mmproj=projector, ctx_size=4096, threads=None) as server:
        ours = chat(server.http, request, **fields)
    with llama_server(model, "--mmproj", projector, "-c", 4096, "-fa", "off") as peer:
        theirs = chat(peer.http, request, **fields)
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
    mine = every_logprob(ours["choices"][0])[-1]["top_logprobs"]
    other = theirs["choices"][0]["logprobs"]["content"][-1]["top_logprobs"]
    assert [top["token"] for top in mine] == [top["token"] for top in other]
    assert [top["logprob"] for top in mine] == pytest.approx(
        [top["logprob"] for top in other], abs=0.05
    )
