import gguf
import numpy as np
import pytest

from strata.errors import StartupError
from strata.llama import load_vocabulary
from strata.llama.files import Purpose, purpose_of
from strata.models import resolve
from tests.models.bert import CONFIG, ids_of, tiny_bert
from tests.support.assets import scripted
from tests.support.server import serve


def header_only(path, values, tensor="output.weight"):
    writer = gguf.GGUFWriter(path, "any")
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([0.5, 1.5])
    writer.add_context_length(77)
    for name, value in values.items():
        getattr(writer, f"add_{name}")(value)
    for name in "first.weight", tensor:
        writer.add_tensor(name, np.zeros((2, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


ENCODER = {"causal_attention": False}


@pytest.mark.parametrize(
    ("values", "tensor", "flags", "kind", "pooling"),
    [
        ({}, "output.weight", {}, "chat", "none"),
        ({}, "output.weight", {"pooling": "mean"}, "chat", "mean"),
        ({}, "output.weight", {"embeddings": True}, "embedding", "none"),
        ({"pooling_type": gguf.PoolingType.LAST}, "output.weight", {}, "embedding", "last"),
        ({"pooling_type": gguf.PoolingType.RANK}, "cls.output.weight", {}, "reranking", "rank"),
        (ENCODER, "other.weight", {}, "embedding", "none"),
        (ENCODER, "cls.weight", {"embeddings": True}, "reranking", "rank"),
        (ENCODER, "cls.output.weight", {"pooling": "cls"}, "embedding", "cls"),
    ],
)
def test_the_header_and_the_flags_tell_the_kind(tmp_path, values, tensor, flags, kind, pooling):
    path = header_only(tmp_path / "model.gguf", values, tensor)
    assert purpose_of(path, **flags) == Purpose(kind, pooling, 77, "any")


def test_a_header_that_is_cut_short_anywhere_is_a_clear_error(tmp_path):
    whole = (path := header_only(tmp_path / "model.gguf", {})).read_bytes()
    for size in range(whole.index(b"output.weight")):
        path.write_bytes(whole[:size])
        with pytest.raises(StartupError, match="its header is damaged"):
            purpose_of(path)


def test_a_route_of_the_wrong_kind_says_what_the_model_is(embedder, reranker):
    for server, path, words in (
        (embedder, "/v1/chat/completions", "writes text, and embedder is an embedding model"),
        (embedder, "/v1/messages", "writes text, and embedder is an embedding model"),
        (embedder, "/v1/rerank", "needs a reranking model"),
        (reranker, "/v1/embeddings", "an embedding model, and reranker is a reranking model"),
        (reranker, "/v1/responses", "writes text"),
    ):
        response = server.http.post(path, json={})
        assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_a_model_with_no_classifier_does_not_start_as_a_reranker():
    with pytest.raises(StartupError, match="no classifier"), serve(scripted(), pooling="rank"):
        pass


def test_conversion_keeps_the_pooling_and_the_case(tmp_path):
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    path = tiny_bert(tmp_path, CONFIG, ["Transformer", "Pooling"], pooling, lowercase=False)
    assert purpose_of(path) == Purpose("embedding", "cls", 400, "bert")
    assert load_vocabulary(path).tokenize("Cat cat").tolist() == ids_of("C ##a ##t cat")


def test_an_edit_of_the_pooling_is_converted_anew(tmp_path):
    tiny_bert(tmp_path, CONFIG, ["Transformer", "Pooling"], {"pooling_mode_cls_token": True})
    (tmp_path / "tiny/1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    path = resolve(str(tmp_path / "tiny"), tmp_path / "cache").path
    assert purpose_of(path) == Purpose("embedding", "mean", 400, "bert")


@pytest.mark.parametrize(
    ("config", "modules", "words"),
    [
        ({}, ["Pooling"], "its pooling is pooling_mode_max_tokens"),
        ({}, ["Dense"], "pass through st.models.Dense"),
        ({"hidden_act": "relu"}, [], "without GELU"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_not_converted(tmp_path, config, modules, words):
    with pytest.raises(StartupError, match=words):
        tiny_bert(tmp_path, CONFIG | config, modules, {"pooling_mode_max_tokens": True})
