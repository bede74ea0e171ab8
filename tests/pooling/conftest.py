import pytest

from tests.models.bert import RERANKER, tiny_bert
from tests.support.server import serve


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    with serve(tiny_bert(tmp_path_factory.mktemp("embedder")), alias="embedder") as server:
        yield server


@pytest.fixture(scope="package")
def reranker(tmp_path_factory):
    model = tiny_bert(tmp_path_factory.mktemp("reranker"), RERANKER)
    with serve(model, alias="reranker") as server:
        yield server
