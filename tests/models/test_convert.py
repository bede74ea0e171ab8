import json

import gguf
import numpy as np
import pytest
from llama_cpp import Llama, llama_get_logits_ith

from strata.errors import StartupError
from strata.llama import load_vocabulary
from strata.models import resolve
from strata.models.convert.tokenizer import LLAMA3_SPLIT
from tests.models.checkpoints import (
    CONFIG,
    SMOLLM3_CHANGES,
    random_weights,
    reference_logits,
    save_checkpoint,
    tokenizer_fields,
)
from tests.support.assets import vocabulary_path

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TEXTS = [
    "Hello, world! It's 1234567 o'clock.",
    "def f(x):\n        return  x\t# naïve 🦙\n\n",
    "нещо на Български 我想在apple工作",
]


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tmp_path / "tiny", CONFIG, random_weights(CONFIG))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "dtype", "shards", "quant", "tolerance"),
    [
        ({}, "BF16", 3, "", 0.01),
        ({"tie_word_embeddings": True, "rope_scaling": LLAMA3_ROPE}, "F16", 1, "", 0.01),
        ({"attention_bias": True, "mlp_bias": True}, "F32", 1, "", 0.01),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, "BF16", 1, "", 0.01),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50}}, "BF16", 1, "", 0.01),
        ({}, "BF16", 1, ":q8_0", 0.15),
        (SMOLLM3_CHANGES, "BF16", 2, "", 0.02),
    ],
)
def test_llama_cpp_computes_what_transformers_would(
    tmp_path, changes, dtype, shards, quant, tolerance
):
    config = CONFIG | changes
    weights = random_weights(config)
    folder = save_checkpoint(tmp_path / "tiny", config, weights, dtype, shards)
    path = resolve(f"{folder}{quant}", tmp_path / "cache").path

    tokens = list(range(1000, 1060))
    llama = Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False)
    llama.eval(tokens)
    logits = np.ctypeslib.as_array(llama_get_logits_ith(llama.ctx, -1), [config["vocab_size"]])
    assert np.abs(logits - reference_logits(config, weights, tokens)).max() < tolerance
    assert llama.metadata["general.file_type"] == ("7" if quant else "1")
    llama.close()


@pytest.mark.parametrize("quant", ["Q4_0", "Q4_K_M"])
def test_four_bits_make_a_smaller_file_of_that_type(folder, tmp_path, quant):
    path = resolve(f"{folder}:{quant}", tmp_path).path
    file_type = gguf.GGUFReader(path).fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType[f"MOSTLY_{quant}"]
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    assert path.stat().st_size < 0.6 * resolve(str(folder), tmp_path).path.stat().st_size


def test_a_folder_is_converted_once_until_it_changes(folder, tmp_path):
    first = resolve(str(folder), tmp_path).path
    written = first.stat().st_mtime_ns
    assert resolve(str(folder), tmp_path).path.stat().st_mtime_ns == written
    edit_json(folder / "config.json", rope_theta=5.0)
    assert resolve(str(folder), tmp_path).path != first


def test_every_end_token_ends_a_reply(folder, tmp_path):
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7, 8]}')
    vocabulary = load_vocabulary(resolve(str(folder), tmp_path).path)
    assert {2, 7, 8} <= vocabulary.end_tokens
    assert vocabulary.leading_token is None


def sentencepiece_json(fields):
    """As Transformers writes it: each way to make a token is a merge, the best scored first."""
    tokens, scores = fields["tokens"], fields["scores"]
    known = set(tokens)
    merges = [
        [text[:cut], text[cut:]]
        for _, text in sorted(zip(scores, tokens, strict=True), key=lambda pair: -pair[0])
        for cut in range(1, len(text))
        if text[:cut] in known and text[cut:] in known
    ]
    steps = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    return {"byte_fallback": True, "merges": merges}, steps


def llama3_json(fields):
    steps = [
        {"type": "Split", "pattern": {"Regex": LLAMA3_SPLIT}, "behavior": "Isolated"},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    model = {"ignore_merges": True, "merges": fields["merges"]}
    return model, {"type": "Sequence", "pretokenizers": steps}


@pytest.mark.parametrize(
    ("name", "describe"), [("llama-spm", sentencepiece_json), ("llama-bpe", llama3_json)]
)
def test_a_tokenizer_gives_the_ids_of_llama_cpps_own(tmp_path, name, describe):
    fields = tokenizer_fields(name)
    model, pre_tokenizer = describe(fields)
    config = CONFIG | {"vocab_size": len(fields["tokens"]), "tie_word_embeddings": True}
    folder = save_checkpoint(tmp_path / "tiny", config, random_weights(config))
    model["vocab"] = {text: token for token, text in enumerate(fields["tokens"])}
    edit_json(folder / "tokenizer.json", model=model, pre_tokenizer=pre_tokenizer, added_tokens=[])

    ours = load_vocabulary(resolve(str(folder), tmp_path).path)
    theirs = load_vocabulary(vocabulary_path(name))
    for text in TEXTS:
        assert ours.tokenize(text).tolist() == theirs.tokenize(text).tolist()


def test_a_tokenizer_that_splits_digits_gives_the_ids_of_llama_cpps_own(tmp_path):
    config = CONFIG | {"vocab_size": 49160, "tie_word_embeddings": True}
    folder = save_checkpoint(tmp_path / "tiny", config, random_weights(config))
    ours = load_vocabulary(resolve(str(folder), tmp_path).path)
    theirs = load_vocabulary(vocabulary_path("starcoder"))
    for text in TEXTS:
        assert ours.tokenize(text).tolist() == theirs.tokenize(text).tolist()


def assert_refused(model, cache_dir, reason):
    with pytest.raises(StartupError, match=reason):
        resolve(str(model), cache_dir)
    assert not list(cache_dir.glob("models/*"))


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("config", {"model_type": "qwen3", "architectures": None}, "qwen3.*convert_hf_to_gguf"),
        ("config", SMOLLM3_CHANGES | {"no_rope_layers": [1, 0, 1, 0, 1]}, "not every fourth"),
        ("config", SMOLLM3_CHANGES | {"use_sliding_window": True}, "sliding window"),
        ("config", {"architectures": ["LlamaForSequenceClassification"]}, "Classification"),
        ("config", {"hidden_act": "gelu"}, "activation is gelu"),
        ("config", {"rope_scaling": {"rope_type": "yarn"}}, "RoPE scaling is yarn"),
        ("config", {"quantization_config": {"bits": 4}}, "already quantised"),
        ("config", {"hidden_size": "64"}, "hidden_size"),
        ("config", {"num_hidden_layers": 3}, "layers.2.* is missing"),
        ("config", {"num_hidden_layers": 1}, "layers.1.* is no part"),
        ("tokenizer", {"normalizer": {"type": "NFKC"}}, "not recognised"),
        ("tokenizer", {"pre_tokenizer": {"type": "Whitespace"}}, "not recognised"),
        ("tokenizer", {"model": {"type": "Unigram", "vocab": []}}, "Unigram, not BPE"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(folder, tmp_path, file, changes, reason):
    edit_json(folder / f"{file}.json", **changes)
    assert_refused(folder, tmp_path, reason)


def test_bad_weights_are_refused(folder, tmp_path):
    assert_refused(f"{folder}:Q2_K", tmp_path, "F16, Q8_0, Q4_K_M, Q4_0, not to Q2_K")
    weights = random_weights(CONFIG)
    assert_refused(save_checkpoint(folder, CONFIG, weights, "I8"), tmp_path, "of type I8")
    weights["lm_head.weight"][0, 0] = 1e6
    assert_refused(save_checkpoint(folder, CONFIG, weights), tmp_path, "F16 cannot hold")
    file = folder / "model.safetensors"
    for size_bytes in (100_000, 100, 0):
        file.write_bytes(file.read_bytes()[:size_bytes])
        assert_refused(folder, tmp_path, "damaged or cut short")
    file.rename(folder / "model-00001-of-00002.safetensors")
    assert_refused(folder, tmp_path, "one of its shards")
