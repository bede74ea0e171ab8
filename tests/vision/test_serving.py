"""Images in requests: what is encoded and read, and what is refused."""

import json
import threading
from base64 import urlsafe_b64encode
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from click.testing import CliRunner
from llama_cpp import mtmd_cpp
from PIL import Image

from strata.api.limits import MAX_IMAGES
from strata.cli.connect import connect
from strata.engine.setup.fit.apply import shape_of
from strata.errors import StartupError
from strata.images import ids as images
from strata.images import pixels
from strata.request import Scope
from strata.settings import Settings
from tests.api.wire import floor_of
from tests.support.agent import SLACK_TOKENS, WRITE_FILE, filler
from tests.support.images import counted, noise, part, saved, seeing
from tests.support.process import PATIENCE_SECONDS, launch, wait_for
from tests.support.protocols import PROTOCOLS, user
from tests.support.server import serve
from tests.support.sweeps import full_only

CELLS = 24
SEEDS = count(100)
BRIEF = {"max_tokens": 1, "max_output_tokens": 1, "enable_thinking": True}


@pytest.fixture(scope="module")
def server():
    model, projector = seeing("hybrid")
    with serve(model, **projector) as running:
        yield running


@pytest.fixture
def encodings(monkeypatch):
    return counted(monkeypatch, mtmd_cpp, "mtmd_encode_chunk")


def chat(server, *content, **fields):
    body = {"messages": [{"role": "user", "content": list(content)}]} | BRIEF | fields
    return server.http.post("/v1/chat/completions", json=body)


def cells_of(server):
    return int((server.last.prompt_ids < 0).sum())


def with_result(protocol, body, reply, image):
    """The next request, with an image in the tool's result as that protocol's clients send it."""
    block = part(image, protocol.name)
    if protocol.name == "responses":
        result = {"call_id": reply["output"][-1]["call_id"], "output": [block]}
        return body | {"input": [*body["input"], *reply["output"], result]}
    if protocol.name == "messages":
        result = {
            "type": "tool_result",
            "tool_use_id": reply["content"][-1]["id"],
            "content": [block],
        }
        new = [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": [result]},
        ]
    else:
        turn = reply["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "Read."}
        new = [turn, result, {"role": "user", "content": [block]}]
    return body | {"messages": [*body["messages"], *new]}


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.name)
def test_a_round_decodes_encodes_and_reads_only_its_new_image(
    server, protocol, encodings, monkeypatch
):
    body = protocol.body([user(filler(10, next(SEEDS)))], [WRITE_FILE])
    reply = server.http.post(protocol.path, json=body).json()
    decodings = counted(monkeypatch, pixels, "decode")
    for number in (1, 2, 3):
        # Even if nothing is remembered of the earlier ones.
        server.service._image_cache.ids.clear()
        body = with_result(protocol, body, reply, noise(next(SEEDS)))
        reply, last = server.http.post(protocol.path, json=body).json(), server.last
        assert (cells_of(server), len(encodings), len(decodings)) == (
            CELLS * number,
            number,
            number,
        )
        read = last.report.prompt_tokens - last.report.cached_tokens
        assert CELLS < read <= floor_of(server, last.prompt_ids.tolist()) + SLACK_TOKENS


def test_an_image_is_known_by_its_bytes_within_its_scope(server, encodings):
    picture = noise(next(SEEDS))
    first = chat(server, part(picture), "What?").json()["usage"]["prompt_tokens"]
    for path, key, name in (
        ("responses", "input", "responses"),
        ("messages", "messages", "messages"),
    ):
        body = {
            key: [{"role": "user", "content": [part(picture, name), {"text": "What?"}]}]
        } | BRIEF
        assert server.http.post(f"/v1/{path}", json=body).is_success
        assert server.last.report.cached_tokens == first
    assert server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] == first
    text = urlsafe_b64encode(saved(picture)).decode()
    url = f"data:image/jpeg;base64,{text[:76]}\r\n{text[76:]}"
    chat(server, "Elsewhere.", {"type": "image_url", "image_url": url})
    assert (cells_of(server), len(encodings)) == (CELLS, 1)
    chat(server, part(picture), cache_salt="other")
    assert len(encodings) == 2


@pytest.mark.parametrize("instead", ["[removed]", noise(1)], ids=["dropped", "replaced"])
def test_a_changed_image_is_an_edit_that_is_read_from_just_before_it(server, instead):
    lead = filler(80, next(SEEDS))
    messages = [{"role": "user", "content": [lead, part(noise(0)), filler(40, 1)]}]
    reply = chat(server, messages=messages, max_tokens=200, cache_salt=lead)
    turn = reply.json()["choices"][0]["message"]
    start = int((server.last.prompt_ids < 0).argmax())
    messages[0]["content"][1] = instead if isinstance(instead, str) else part(instead)
    result = {"role": "user", "content": "Go on."}
    chat(server, messages=[*messages, turn, result], cache_salt=lead)
    assert start - 3 <= server.last.report.cached_tokens <= start
    [miss] = [miss for miss in server.last.report.misses if miss.cause == "changed"]
    assert miss.where == "messages[0]" and "an image was" in miss.detail


def test_a_stored_response_keeps_its_image_for_another_process(tmp_path):
    model, projector = seeing("hybrid")
    ask = {"input": [{"role": "user", "content": [part(noise(0), "responses")]}]}
    usages = []
    for flags in (["--mmproj", projector["mmproj"]],) * 2 + (["--no-mmproj"],):
        with launch(
            model, "-t", 1, "-c", 1024, "--old-reasoning", "keep", *flags, cache_dir=tmp_path
        ) as server:
            reply = server.http.post("/v1/responses", json=ask | {"tool_choice": "none"}).json()
            assert server.stop() == 0
        ask = {"input": "More.", "previous_response_id": reply["id"]}
        usages.append(reply["usage"])
        assert ("encoding an image" in server.log) == (len(usages) == 1)
    assert usages[1]["input_tokens_details"]["cached_tokens"] >= usages[0]["total_tokens"] - 1
    assert "a note stands in" in server.log


@pytest.mark.parametrize(
    ("block", "note"),
    [
        (part(saved(noise(0))[:-60]), "it is damaged"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,é!"}}, "it is damaged"),
        ({"type": "image_url", "image_url": {"url": "file:///a.png"}}, "it must be base64"),
        (
            {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}},
            "it must be base64",
        ),
        ({"type": "image_url"}, "it must be base64"),
    ],
)
def test_what_cannot_be_shown_gets_a_note_and_a_warning(server, block, note, caplog):
    omitted = chat(server, block).json()["strata"]["omitted"]
    assert [o["reason"][: len(note)] for o in omitted if o["kind"] == "image"] == [note]
    assert f"[image omitted: {note}" in server.text_of(server.last.prompt_ids.tolist())
    assert "a note stands in" in caplog.text


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), pytest.param((30000, 2), marks=full_only)])
def test_an_odd_shape_is_served(server, size):
    assert chat(server, part(Image.new("RGB", size, "red"))).is_success
    assert cells_of(server) or "omitted" in server.text_of(server.last.prompt_ids.tolist())


def test_no_size_of_image_ends_a_conversation():
    model, projector = seeing("hybrid")
    with serve(model, **projector, ctx_size=512) as server:
        assert chat(server, part(Image.new("1", (640, 36_000)))).is_success
        assert 0 < cells_of(server) <= 256
        assert chat(server, part(b"P4 17000 17000 ")).is_success
        assert "[image omitted: it has over" in server.text_of(server.last.prompt_ids.tolist())


def test_past_the_limit_nothing_is_decoded(server, monkeypatch):
    decodings, small = counted(monkeypatch, pixels, "decode"), part(noise(next(SEEDS)))
    response = chat(server, *[small] * (MAX_IMAGES + 1))
    assert response.status_code == 400 and "more images" in response.text
    assert not decodings
    assert "context_length_exceeded" in chat(server, *[small] * MAX_IMAGES).text


def test_files_are_unpacked_one_at_a_time(server, monkeypatch):
    decode, lock, held = pixels.decode, server.service._image_cache.decoding, []
    monkeypatch.setattr(pixels, "decode", lambda text: held.append(lock.locked()) or decode(text))
    picture = part(noise(next(SEEDS)))
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda _: chat(server, picture).is_success, range(2)))
    assert held and all(held)


def test_the_body_has_room_for_many_images(server):
    assert chat(server, part(saved(noise(0)) + bytes(30 * 2**20))).is_success
    assert cells_of(server) == CELLS


def test_others_are_served_while_an_image_is_encoded(server, monkeypatch):
    released, encode = threading.Event(), mtmd_cpp.mtmd_encode_chunk
    slow = lambda *given: released.wait(PATIENCE_SECONDS) and encode(*given)  # noqa: E731
    monkeypatch.setattr(mtmd_cpp, "mtmd_encode_chunk", slow)

    def is_encoding():
        return any(
            r["encoding_image"] for r in server.http.get("/strata/requests").json()["requests"]
        )

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(chat, server, part(noise(next(SEEDS))))
        wait_for(is_encoding, "the encoder")
        assert chat(server, "Meanwhile.", max_tokens=5).is_success and not waiting.done()
        released.set()
        assert waiting.result().is_success and not is_encoding()


def test_an_encoder_that_fails_takes_only_its_request(server, monkeypatch):
    picture = part(noise(next(SEEDS)))
    with monkeypatch.context() as patch:
        patch.setattr(mtmd_cpp, "mtmd_encode_chunk", lambda *_: 1)
        assert "could not encode an image" in chat(server, picture).text
    assert chat(server, picture).is_success


def test_image_input_is_declared(server):
    assert server.http.get("/props").json()["modalities"]["vision"]
    for client in ("pi", "opencode"):
        printed = CliRunner().invoke(connect, [client, "--url", server.url]).stdout
        assert '"input": ["text", "image"]' in json.dumps(json.loads(printed))


def test_the_flags_bound_an_images_tokens():
    model, projector = seeing("hybrid")
    with serve(model, **projector, image_min_tokens=40, image_max_tokens=60) as server:
        for side in (32, 640):
            chat(server, part(noise(0, side, side)))
            assert 40 <= cells_of(server) <= 60


def test_another_models_projector_stops_the_start_only_if_it_was_named(caplog):
    model, projector = seeing("hybrid")[0], seeing("hybrid", width=128)[1]
    with pytest.raises(StartupError, match=r"cannot load the projector .*mismatch"):
        serve(model, **projector).__enter__()
    with serve(model, mmproj=projector["mmproj"]) as server:
        assert not server.service.sees_images and "serving text only" in caplog.text


def test_the_projector_counts_when_the_model_is_fitted():
    model, projector = seeing("hybrid")
    blind, sighted = (
        shape_of(*[Settings(model=model, ctx_size=512, **s)] * 2) for s in ({}, projector)
    )
    added = sum(sighted.pinned_bytes.values()) - sum(blind.pinned_bytes.values())
    assert added > projector["mmproj"].stat().st_size


def test_a_slice_that_is_too_long_for_one_batch_is_scaled_down(server, monkeypatch):
    monkeypatch.setattr(server.service.engine.projector, "most_cells", CELLS - 1)
    assert chat(server, part(noise(next(SEEDS)))).is_success and 0 < cells_of(server) < CELLS
    monkeypatch.setattr(server.service.engine.projector, "most_cells", 1)
    assert chat(server, part(noise(next(SEEDS)))).is_success and not cells_of(server)


def test_stored_text_cannot_spell_an_image():
    digest = images.digest_of("a")
    mark = images.mark_of(digest)
    text = f"{images.storable(mark)} \ufdd0{mark}\ufdd0"
    assert images.from_storable(images.storable(text)) == text


def test_a_deletion_drops_the_scopes_images_from_ram(server):
    def held(scope):
        cache = server.service._image_cache
        return sum(key[0] == scope.key for key in (*cache.ids, *cache.pixels, *cache.rows))

    content = [part(noise(next(SEEDS)), "responses")]
    body = {"input": [{"role": "user", "content": content}]} | BRIEF
    assert server.http.post("/v1/responses", json=body | {"cache_salt": "kept"}).is_success
    id = server.http.post("/v1/responses", json=body).json()["id"]
    assert held(Scope())
    assert server.http.delete(f"/v1/responses/{id}").is_success
    assert not held(Scope()) and held(Scope("", "kept"))
