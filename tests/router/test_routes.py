"""Real processes with room for all models, and two keys."""

import json
import shutil
from itertools import islice, product

import psutil
import pytest

from tests.api.wire import PATHS, body, events_in
from tests.cli.loop import FLAGS, ToolLoop
from tests.models.bert import RERANKER, tiny_bert
from tests.models.mock_hub import hub
from tests.router.conftest import statuses, wait_for_status, worker_of
from tests.support.process import launch, wait_for
from tests.support.sweeps import full_only

__all__ = ["hub"]

PRESET = """
[large]
alias = coder
[broken]
model = {broken}
[misspelt]
model = {broken}
c = many
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory, models):
    home = tmp_path_factory.mktemp("home")
    whole = (models / "small.gguf").read_bytes()
    (home / "broken.gguf").write_bytes(whole[: len(whole) // 2])
    (home / "models.ini").write_text(PRESET.format(broken=home / "broken.gguf"))
    return home


@pytest.fixture(scope="module")
def server(models, home):
    flags = "--models-dir", models, "--models-preset", home / "models.ini", "--api-key", "ann,bob"
    with launch(*flags, *FLAGS[:-2], cache_dir=home / "cache") as one:
        one.http.headers["x-api-key"] = "ann"
        yield one
        assert not any("libllama" in each.path for each in psutil.Process(one.pid).memory_maps())
        assert one.stop() == 0
    assert "Traceback" not in one.log


def test_models_are_listed_before_they_are_loaded(server):
    entries = {entry["id"]: entry for entry in server.http.get("/v1/models").json()["data"]}
    assert list(entries) == ["large", "small", "broken", "misspelt"]
    assert entries["large"]["aliases"] == ["coder"]
    assert entries["large"]["meta"]["n_ctx"] == entries["large"]["context_length"] == 65536
    assert entries["misspelt"]["status"]["failed"]
    assert server.http.get("/v1/models/Coder:latest").json()["id"] == "large"
    assert server.http.get("/props").json()["role"] == "router"

    tags = server.http.get("/api/tags").json()["models"]
    assert [model["name"] for model in tags] == ["large", "small", "broken"]
    shown = server.http.post("/api/show", json={"model": "small"}).json()
    facts = shown["model_info"]
    assert facts[f"{facts['general.architecture']}.context_length"] == 65536
    assert "tools" in shown["capabilities"]
    assert server.http.get("/models", headers={"x-api-key": "eve"}).status_code == 401


@pytest.mark.parametrize("protocol", PATHS)
def test_an_unknown_name_gets_the_names_that_exist(server, models, protocol):
    before = statuses(server)
    for name in ("gpt-4", str(models / "large.gguf"), "../small", "owner/repo:Q4_0"):
        answer = server.http.post(PATHS[protocol], json=body(protocol, model=name))
        error = answer.json()["error"]
        assert answer.status_code == 404
        assert error.get("code", error["type"]) in ("model_not_found", "not_found_error")
        assert "large, small" in error["message"]
    assert server.http.post(PATHS[protocol], json=body(protocol, model=None)).status_code == 400
    assert server.http.post("/api/chat", json={"model": "small"}).status_code == 404
    assert server.http.post("/models", json={"model": "owner/repo"}).status_code == 400
    asked = server.http.post(
        f"{PATHS[protocol]}?autoload=false", json=body(protocol, model="broken")
    )
    assert "not loaded" in asked.json()["error"]["message"]
    assert statuses(server) == before


def test_a_model_that_fails_or_crashes_fails_only_its_own_requests(server, models):
    large, small = ToolLoop(1, model="coder"), ToolLoop(2, model="small")
    large.play(server), small.play(server)
    for name, words in (("broken", "cannot load the model"), ("misspelt", "models.ini, line 8")):
        answer = server.http.post(PATHS["chat"], json=body("chat", model=name))
        assert (answer.status_code, words in answer.text) == (500, True)

    endless = body("messages", model="small", stream=True, max_tokens=60000, ignore_eos=True)
    with server.http.stream("POST", PATHS["messages"], json=endless) as stream:
        events = events_in(stream.iter_lines())
        next(event for event in events if event["type"] == "content_block_delta")
        worker_of(server, models / "small.gguf").kill()
        assert list(events)[-1]["error"]["type"] == "overloaded_error"
    wait_for_status(server, large="loaded", small="unloaded")
    assert large.play(server)
    small.play(server)
    assert small.replies[-1]["strata"]["match"] == "tool-output-ids"


def test_a_response_whose_worker_dies_fails_under_its_own_id_and_in_order(server, models):
    ToolLoop(2, model="small").play(server)
    endless = body("responses", model="small", stream=True, ignore_eos=True)
    endless["max_output_tokens"] = 60000
    with server.http.stream("POST", PATHS["responses"], json=endless) as stream:
        coming = events_in(stream.iter_lines())
        events = list(islice(coming, 6))
        worker_of(server, models / "small.gguf").kill()
        events += coming
    first, last = events[0]["response"], events[-1]["response"]
    assert last["status"] == "failed"
    assert (last["id"], last["created_at"]) == (first["id"], first["created_at"])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_a_model_whose_file_changes_is_unloaded_and_has_not_failed(server, models):
    ToolLoop(2, model="small").play(server)
    (models / "small.gguf").touch()
    wait_for_status(server, small="unloaded")
    listed = {model["id"]: model for model in server.http.get("/models").json()["data"]}
    assert not listed["small"]["status"].get("failed")


def test_no_key_sees_anothers_data_and_a_deletion_reaches_every_model(server, home):
    def holders():
        files = filter(lambda path: path.is_file(), (home / "cache").rglob("*"))
        return [path for path in files if b"a secret of Ann's" in path.read_bytes()]

    def ask(model, key, **fields):
        request = body("responses", "a secret of Ann's", model=model, cache_salt="", **fields)
        return server.http.post(PATHS["responses"], json=request, headers={"x-api-key": key}).json()

    unrelated = ToolLoop(3, model="large"), ToolLoop(4, model="small")
    assert not any(loop.play(server) for loop in unrelated)
    first, bob = ask("large", "ann"), {"x-api-key": "bob"}
    path = f"/v1/responses/{first['id']}"
    assert ask("large", "bob", strata_checkpoint=False)["strata"]["cached_tokens"] == 0
    assert server.http.delete(path, headers=bob).status_code == 404
    assert len(server.http.get("/strata/requests", headers=bob).json()["requests"]) == 1
    assert holders()

    second = ask("small", "ann", previous_response_id=first["id"], input="Go on.")
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"] // 2
    for response in (first, second):
        assert server.http.delete(f"/v1/responses/{response['id']}").json()["deleted"]
    assert holders() == []
    for model in ("large", "small"):
        assert ask(model, "ann", strata_checkpoint=False)["strata"]["cached_tokens"] < 8
    assert all(loop.play(server) for loop in unrelated)


@full_only
def test_models_are_loaded_unloaded_and_listed_anew(server, models, home):
    with server.http.stream("GET", "/models/sse") as stream:
        lines = stream.iter_lines()
        next(lines)
        (home / "models.ini").write_text(f"[extra]\nmodel = {models / 'small.gguf'}\nc = 1024")
        assert list(statuses(server, params={"reload": 1})) == ["large", "small", "extra"]
        assert server.http.post("/models/load", json={"model": "extra"}).json() == {"success": True}
        wait_for_status(server, extra="loaded")
        assert (
            server.http.get("/props?model=extra").json()["default_generation_settings"]["n_ctx"]
            == 1024
        )
        server.http.post("/models/unload", json={"model": "extra"})
        seen = (event["data"]["status"] for event in events_in(lines) if event["model"] == "extra")
        assert next(status for status in seen if status != "loading") == "loaded"
        assert next(seen) == "unloaded"
        for action in ("load", "unload", "load"):
            server.http.post(f"/models/{action}", json={"model": "extra"})
        wait_for_status(server, extra="loaded")

    (home / "models.ini").write_text("[extra]\nno equals sign")
    assert "line 2" in server.http.get("/models?reload=1").json()["error"]["message"]
    assert "extra" in statuses(server)


@full_only
def test_models_that_do_not_fit_together_take_turns_and_a_default_answers(models, tmp_path):
    files = [shutil.copy(models / name, tmp_path) for name in ("large.gguf", "small.gguf")]
    flags = *FLAGS, "--models-memory-margin", 2**30, "--models-default", "small"
    with launch(*files, *flags, cache_dir=tmp_path / "cache") as server:
        wait_for(lambda: "small will be loaded on demand" in server.log, "the start's loads")
        wait_for_status(server, large="loaded", small="unloaded")
        answer = server.http.post(PATHS["chat"], content=json.dumps(body("chat", model="gpt-4")))
        assert answer.json()["model"] == "gpt-4"
        assert server.http.post("/models/unload", json={"model": "gpt-4"}).status_code == 404
        assert statuses(server) == {"large": "unloaded", "small": "loaded"}


@full_only
def test_a_presets_repository_is_downloaded_at_the_start_and_no_other(models, hub, tmp_path):
    files = {"small-Q4_0.gguf": (models / "small.gguf").read_bytes()}
    hub.repositories |= {"owner/named": files, "owner/other": files, "owner/section": files}
    (preset := tmp_path / "models.ini").write_text("[a]\nhf = owner/named\n[owner/section]\nc = 99")
    flags = "--models-preset", preset, *FLAGS
    with launch(*flags, cache_dir=tmp_path / "cache", env=hub.variables) as server:
        wait_for(hub.downloads, "the download")
        ToolLoop(0, model="a").play(server)
        for name, status in (("owner/other", 404), ("owner/section", 500)):
            assert (
                server.http.post(PATHS["chat"], json=body("chat", model=name)).status_code == status
            )
    assert all("owner/named" in path for path in hub.paths if "owner/" in path)


@full_only
def test_a_chat_model_an_embedder_and_a_reranker_answer_side_by_side(models, tmp_path):
    (embedder := tmp_path / "embedder.gguf").symlink_to(tiny_bert(tmp_path / "one"))
    (reranker := tmp_path / "reranker.gguf").symlink_to(tiny_bert(tmp_path / "two", RERANKER))
    asked = {
        "small": ("/v1/chat/completions", body("chat", max_tokens=1, cache_salt="")),
        "embedder": ("/v1/embeddings", {"input": ["the cat", "a"]}),
        "reranker": ("/v1/rerank", {"query": "cat", "documents": ["the cat", "a"]}),
    }
    with launch(models / "small.gguf", embedder, reranker, *FLAGS[:-2], cache_dir=tmp_path) as one:
        for model, (meant, (path, given)) in product(asked, asked.items()):
            response = one.http.post(path, json=given | {"model": model})
            assert response.status_code == (200 if model == meant else 400), response.text
        assert statuses(one) == dict.fromkeys(asked, "loaded")
        rows = one.http.get("/strata/requests").json()["requests"]
        served = {(row["model"], row["route"]) for row in rows if row["state"] == "finished"}
        assert served == {("small", "chat"), ("embedder", "embeddings"), ("reranker", "rerank")}
        assert 'model="embedder",outcome="end",route="embeddings"' in one.http.get("/metrics").text
