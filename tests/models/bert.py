"""A tiny random BERT, and what Transformers would compute from any BERT."""

import json
from string import ascii_lowercase, ascii_uppercase, digits, punctuation

import numpy as np

from strata.models import resolve
from strata.models.convert.bert import bert_tensors
from strata.models.convert.config import Bert
from tests.models.checkpoints import save_safetensors

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CHARACTERS = ascii_lowercase + ascii_uppercase + digits
WORDS = [
    *SPECIAL,
    *CHARACTERS,
    *punctuation,
    *(f"##{c}" for c in CHARACTERS),
    "the",
    "cat",
    "##ing",
]
CONFIG = {
    "model_type": "bert",
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 400,
}
RERANKER = CONFIG | {"architectures": ["BertForSequenceClassification"]}


def ids_of(words):
    return [WORDS.index(word) for word in words.split()]


def random_weights(config):
    rng = np.random.default_rng(0)
    return {
        name: (rng.integers(-64, 64, shape) / 256 + name.endswith("Norm.weight")).astype(np.float32)
        for name, _, shape in bert_tensors(Bert(**config))
    }


def save_bert(folder, config=CONFIG, modules=None, pooling=None, lowercase=True):
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    tokenizer = {
        "model": {"type": "WordPiece", "vocab": {word: id for id, word in enumerate(WORDS)}},
        "normalizer": normalizer | {"lowercase": lowercase, "strip_accents": None},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "added_tokens": [{"id": i, "content": t, "special": True} for i, t in enumerate(SPECIAL)],
    }
    files = {"config.json": config, "tokenizer.json": tokenizer, "1_Pooling/config.json": pooling}
    if modules:
        files["modules.json"] = [{"type": f"st.models.{m}", "path": f"1_{m}"} for m in modules]
    (folder / "1_Pooling").mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_safetensors(folder / "model.safetensors", random_weights(config), "F32")
    return folder


def tiny_bert(parent, *arguments, **options):
    return resolve(str(save_bert(parent / "tiny", *arguments, **options)), parent / "cache").path


def reference_rows(config, weights, tokens, types=0):
    """The last layer's row for each token."""
    heads = config["num_attention_heads"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred / centred.std(-1, keepdims=True)
        return scaled * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    rows = {"word": tokens, "position": np.arange(len(tokens)), "token_type": types}
    x = sum(weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in rows.items())
    x = norm(x, "embeddings")
    for at in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])):
        q, k, v = (
            linear(x, f"{at}.attention.self.{part}").reshape(len(x), heads, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1], dtype=np.float64))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)
        x = norm(x + linear(mixed, f"{at}.attention.output.dense"), f"{at}.attention.output")
        up = linear(x, f"{at}.intermediate.dense")
        up = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
        x = norm(x + linear(up, f"{at}.output.dense"), f"{at}.output")
    return x


def reference_score(config, weights, tokens, query_tokens):
    """`query_tokens` counts the markers around the query too."""
    types = (np.arange(len(tokens)) >= query_tokens).astype(int)
    first = reference_rows(config, weights, tokens, types)[0]
    pooled = np.tanh(weights["pooler.dense.weight"] @ first + weights["pooler.dense.bias"])
    return (weights["classifier.weight"] @ pooled + weights["classifier.bias"]).item()
