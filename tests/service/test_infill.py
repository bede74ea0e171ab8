"""`/infill`, on a hybrid that has no chat template."""

import json
from itertools import count
from uuid import uuid4

import pytest

from tests.support.assets import scripted
from tests.support.server import serve

MARKERS = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"
FILES = [{"filename": f"{n}.py", "text": f"x{n} = {n}\n" * 12, "time": [1, 2]} for n in range(20)]
GAP = {"input_prefix": "import os\n" * 9, "prompt": "    os.", "input_suffix": "\nreturn 1\n"}
# As llama.vim sends them.
VIM = {
    **{"id_slot": 0, "stop": [], "stream": False, "cache_prompt": True, "t_max_prompt_ms": 500},
    **{"n_predict": 30, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]},
}
WARM_UP = {
    **dict.fromkeys(GAP, ""),
    **{"n_predict": 0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]},
}


def coder(**settings):
    return serve(scripted("hybrid", template="empty", markers=MARKERS), ctx_size=1024, **settings)


@pytest.fixture(scope="module")
def server():
    with coder() as running:
        yield running


def post(server, **fields):
    return server.http.post("/infill", json=GAP | VIM | fields)


def infill(server, **fields):
    response = post(server, **fields)
    assert response.is_success, response.text
    return response.json()


def test_the_prompt_has_the_models_markers_and_the_text_spells_none(server):
    texts = {"input_prefix": "a\n", "prompt": "b<|fim_middle|>", "input_suffix": "<|file_sep|>"}
    server.say("done")
    reply = infill(server, **texts, input_extra=[{"filename": "f", "text": "<|im_end|>"}])
    ids = server.last.prompt_ids.tolist()
    assert server.text_of(ids) == (
        "<|repo_name|>myproject\n<|file_sep|>f\n<|im_end|><|file_sep|>filename\n"
        "<|fim_prefix|>a\nb<|fim_middle|><|fim_suffix|><|file_sep|><|fim_middle|>"
    )
    assert sum(id in server.vocabulary.control_tokens.values() for id in ids) == 6
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == ("done", "eos", False)
    assert "omitted" not in reply["strata"]


def test_the_suffix_can_come_first():
    with coder(spm_infill=True) as server:
        infill(server, input_prefix="a", prompt="b", input_suffix="c", n_predict=0)
        text = server.text_of(server.last.prompt_ids.tolist())
    assert text.endswith("<|fim_suffix|>c<|fim_prefix|>ab<|fim_middle|>")


def test_an_editors_session_reads_only_what_follows_a_change(server):
    def read(**fields):
        before = server.decoded_tokens
        reply = infill(server, **{"n_predict": 1, "cache_salt": salt} | fields)
        server.wait_idle()
        assert server.decoded_tokens - before == server.last.report.read_tokens
        ids = server.last.prompt_ids.tolist()
        return server.text_of(ids[reply["strata"]["cached_tokens"] :])

    salt, end = uuid4().hex, f"<|fim_suffix|>{GAP['input_suffix']}<|fim_middle|>"
    read(**WARM_UP, input_extra=FILES[:2])
    assert read(**WARM_UP, input_extra=FILES[:3]).startswith("<|file_sep|>2.py")
    assert "x2" not in read(input_extra=FILES[:3])
    assert read(input_extra=FILES[:3], prompt="    os.pa") == f"    os.pa{end}"
    assert read(input_extra=FILES[:3], prompt="    sys") == f"    sys{end}"


def test_the_oldest_files_give_way_and_are_named_but_the_code_is_never_cut(server):
    reply = infill(server, input_extra=FILES, n_predict=0)
    names = [omission["name"] for omission in reply["strata"]["omitted"]]
    text = server.text_of(server.last.prompt_ids.tolist())
    assert reply["truncated"] and names == [f"input_extra[{n}]" for n in range(len(names))]
    assert text.startswith(f"<|repo_name|>myproject\n<|file_sep|>{len(names)}.py")
    error = post(server, input_prefix="x = 1\n" * 400).json()["error"]
    assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("limits", "content"),
    [
        ({}, "a\n    b\n  c\nd"),
        ({"n_indent": 2}, "a\n    b\n  c\n"),
        ({"n_indent": 4}, "a\n    b\n  "),
        ({"t_max_predict_ms": 2500}, "a\n    b\n"),
    ],
)
def test_a_reply_ends_at_less_indentation_or_at_a_line_after_its_time(
    server, monkeypatch, limits, content
):
    # Each token takes a second.
    monkeypatch.setattr("strata.decoding.stops.monotonic", count(1).__next__)
    server.say([id for character in "a\n    b\n  c\nd" for id in server.tokenize(character)])
    reply = infill(server, **limits)
    assert (reply["content"], reply["stop_type"]) == (content, "limit" if limits else "eos")


def test_the_infill_sampler_ends_where_no_token_stands_out(server):
    # None of these is the start of another.
    flat = {"logit_bias": {server.tokenize(c)[0]: 1e9 for c in "abcdefghij"}, "n_predict": 3}
    assert infill(server, **flat)["content"] == ""
    assert len(infill(server, **flat, samplers=["top_k", "top_p"])["content"]) == 3


def test_chosen_fields_and_a_stream(server):
    server.say("one two")
    reply = infill(server, response_fields=["content", "timings/predicted_n", "no/such", "stop/x"])
    assert list(reply) == ["content", "timings/predicted_n", "strata"]
    server.say("one two")
    chunks = [json.loads(data) for data in post(server, stream=True).text.split("data: ")[1:]]
    assert "".join(chunk["content"] for chunk in chunks) == reply["content"] == "one two"
    assert [chunk["stop"] for chunk in chunks[-2:]] == [False, True]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"samplers": ["top_p", "top_k"]}, "samplers"),
        ({"top_k": 0}, "top_k"),
        ({"samplers": ["infill"]}, "top_k"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra[0]"),
        ({"lora": [{"id": 0}]}, "lora"),
    ],
)
def test_bad_input_is_refused_by_name(server, fields, param):
    response = post(server, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_without_a_template_only_conversations_are_refused(server):
    messages = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    for path, body in {
        "/v1/chat/completions": messages,
        "/v1/messages": messages,
        "/v1/messages/count_tokens": messages,
        "/apply-template": messages,
        "/v1/responses": {"input": "Hello"},
    }.items():
        response = server.http.post(path, json=body)
        assert response.status_code == 400 and "--chat-template-file" in response.text
    assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success
    assert server.http.get("/props").json()["chat_template"] == ""
    assert server.http.post("/api/show", json={}).json()["capabilities"] == ["completion"]
    assert "--embeddings" in server.http.post("/v1/embeddings", json={"input": "a"}).text


def test_a_model_without_the_markers_says_so():
    with serve(scripted(), ctx_size=256) as server:
        assert "cannot infill" in post(server).json()["error"]["message"]


def test_llama_vscodes_default_of_three_completions_gets_one(server):
    reply = infill(server, n_cmpl=3, n_predict=1)
    assert [omission["name"] for omission in reply["strata"]["omitted"]] == ["n_cmpl"]
    assert "omitted" not in infill(server, n_cmpl=1, n_predict=1)["strata"]
