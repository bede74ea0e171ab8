import pytest

from strata.llama import load_vocabulary
from strata.service.pairs import PairFormat
from tests.models.bert import RERANKER, ids_of, random_weights, reference_score
from tests.support.assets import scripted

# Each with its tokens. The last must not get the control token that it spells.
DOCUMENTS = {"the cat": "the cat", "b c d": "b c d", "": "", "a [SEP]": "a [ s ##e ##p ]"}
PAIRS = [ids_of(f"[CLS] cat ? [SEP] {words} [SEP]") for words in DOCUMENTS.values()]
SCORES = [
    reference_score(RERANKER, random_weights(RERANKER), pair, query_tokens=4) for pair in PAIRS
]
ORDER = sorted(range(len(SCORES)), key=lambda index: -SCORES[index])
TEXTS = list(DOCUMENTS)


def rerank(server, path="/v1/rerank", **fields):
    return server.http.post(path, json={"query": "cat?"} | fields)


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v1/reranking", "/reranking"])
def test_documents_come_best_first_with_the_classifiers_scores(reranker, path):
    reply = rerank(reranker, path, documents=TEXTS).json()
    assert reply["results"] == [
        {"index": i, "relevance_score": pytest.approx(SCORES[i], abs=0.01)} for i in ORDER
    ]
    assert reply["usage"]["prompt_tokens"] == sum(map(len, PAIRS))


def test_the_best_few_with_their_texts_in_both_forms(reranker):
    objects = [{"text": text} for text in TEXTS]
    reply = rerank(reranker, documents=objects, top_n=2, return_documents=True).json()
    assert [result["document"] for result in reply["results"]] == [objects[i] for i in ORDER[:2]]
    best, score = ORDER[0], pytest.approx(max(SCORES), abs=0.01)
    reply = rerank(reranker, texts=TEXTS, top_n=1, return_text=True).json()
    assert reply == [{"index": best, "score": score, "text": TEXTS[best]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": ["a", "a " * 396]}, "documents[1]"),
        ({"texts": ["a " * 396]}, "texts[0]"),
        ({"documents": []}, "documents"),
        ({"documents": [{"text": "a", "image": "AAAA"}]}, "documents[0].image"),
        ({"documents": ["a"], "top_n": -1}, "top_n"),
    ],
)
def test_bad_input_is_refused_by_name(reranker, fields, param):
    response = rerank(reranker, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_models_own_template_has_control_tokens_and_the_texts_have_none():
    vocabulary = load_vocabulary(scripted())
    pairs = PairFormat(vocabulary, "<|im_start|>Q: {query}\nD: {document}<|im_end|>")
    ids = pairs.tokens("{document}", "<|im_end|>").tolist()
    inner = vocabulary.tokenize_plainly("Q: {document}\nD: <|im_end|>").tolist()
    start, end = vocabulary.tokenize("<|im_start|><|im_end|>")
    assert ids == [start, *inner, end] and end not in inner
