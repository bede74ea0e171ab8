"""Samplers and vocabularies."""

from dataclasses import replace

import numpy as np
import pytest

from strata.errors import EngineError, InvalidRequestError
from strata.llama import Sampler, load_vocabulary
from strata.llama.binding import CANDIDATE, Chain
from strata.llama.sampler import chain_options, recommended_options
from strata.request import Sampling
from tests.engine.rig import model_of
from tests.support.assets import vocabulary_path

SIZE = 5000
DEFAULTS = recommended_options(lambda _: None)


def sampler(**fields):
    sampling = Sampling(**fields)
    return Sampler(SIZE, chain_options(sampling, DEFAULTS, 4096), sampling.logit_bias)


def row(**logits):
    values = np.zeros(SIZE, np.float32)
    for name, logit in logits.items():
        values[int(name[1:])] = logit
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0},
        {"temperature": 0, "repeat_penalty": 3.0},
        {"top_k": 3, "repeat_penalty": 2.0, "frequency_penalty": 1.0, "repeat_last_n": -1},
        {"top_k": 5, "presence_penalty": -2.0, "repeat_last_n": 4},
        {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.5},
        {"typical_p": 0.5, "temperature": 0},
    ],
)
def test_choices_equal_llama_cpps_on_the_whole_vocabulary(fields):
    ours = sampler(seed=7, **fields)
    whole = Chain(SIZE, chain_options(Sampling(seed=7, **fields), DEFAULTS, 4096))
    rng = np.random.default_rng(0)
    favoured = rng.normal(0, 2, SIZE)
    for _ in range(100):
        logits = (favoured + rng.normal(0, 1, SIZE)).astype(np.float32)
        candidates = np.zeros(SIZE, CANDIDATE)
        candidates["id"], candidates["logit"] = np.arange(SIZE), logits
        token = ours.sample(logits)
        assert token == whole.choose(candidates)
        ours.accept(token)
        whole.accept(token)


def test_only_a_seed_repeats_a_reply():
    def reply(seed):
        chosen = sampler(seed=seed)
        return [chosen.sample(row()) for _ in range(30)]

    assert reply(0) == reply(0) != reply(1)
    assert reply(2**32 - 1) == reply(2**32 - 1)
    assert reply(None) != reply(None)
    assert reply(-1) != reply(-1)


def test_a_bias_of_minus_100_bans_however_sure_the_model_is():
    logits = row(t1=500, t2=20)
    assert sampler(temperature=0, logit_bias={1: -99}).sample(logits) == 1
    assert sampler(temperature=0, logit_bias={1: -100}).sample(logits) == 2
    assert sampler(temperature=0, logit_bias={1: -100, 3: 30}).sample(logits) == 3


def test_a_constraint_outranks_logits_and_bans():
    allowed = row(t4=1, t4999=1) > 0
    assert sampler().sample(row(t1=500, t4999=50), allowed) == 4999
    assert sampler(logit_bias={4999: -100}).sample(row(t4999=50), allowed) == 4
    assert sampler(logit_bias={4: -100, 4999: -100}).sample(row(t4999=50), allowed) == 4999


def test_logits_that_are_no_numbers_are_an_error():
    with pytest.raises(EngineError):
        sampler().sample(np.full(SIZE, np.nan, np.float32))


@pytest.mark.parametrize(
    "fields", [{"logit_bias": {-1: 1}}, {"logit_bias": {10**6: 1}}, {"repeat_penalty": 0}]
)
def test_bad_sampling_fields_are_refused_by_name(fields):
    with pytest.raises(InvalidRequestError) as refusal:
        model_of("hybrid", 4096).sampler(Sampling(**fields))
    assert [refusal.value.param] == list(fields)


@pytest.mark.parametrize("value", [1e300, -1e300, 1e-300, 1e-40, float("inf"), float("nan")])
@pytest.mark.parametrize(
    "field",
    ["temperature", "top_p", "min_p", "typical_p", "repeat_penalty", "frequency_penalty"],
)
def test_extreme_numbers_give_a_token_or_a_refusal(field, value):
    try:
        chosen = sampler(**{field: value})
    except InvalidRequestError as refusal:
        assert refusal.param == field
        return
    for _ in range(3):
        chosen.accept(token := chosen.sample(row(t1=120, t2=119, t3=-5)))
        assert 0 <= token < SIZE


def test_the_request_outranks_the_gguf_which_outranks_llama_cpp():
    metadata = {
        "general.sampling.temp": "0.600000",
        "general.sampling.top_k": "20",
        "general.sampling.min_p": "nonsense",
    }
    options = chain_options(Sampling(top_k=7, seed=0), recommended_options(metadata.get), 4096)
    assert options == replace(DEFAULTS, temperature=0.6, top_k=7)


def test_sentencepiece_leaves_out_only_the_first_space_in_mid_text():
    vocabulary = load_vocabulary(vocabulary_path("llama-spm"))

    def spelled(text, **options):
        return b"".join(map(vocabulary.piece, vocabulary.tokenize(text, **options)))

    assert spelled("up</s>down") == b" up</s> down"
    assert spelled("up</s>down", mid_text=True) == b"up</s> down"
    assert spelled("up", mid_text=True) == b"up"
    assert (vocabulary.bos_text, vocabulary.eos_text) == ("<s>", "</s>")
    assert (vocabulary.leading_token, vocabulary.end_tokens) == (1, {2})
    assert vocabulary.fingerprint != model_of("hybrid", 4096).vocabulary.fingerprint


def test_any_text_comes_back_from_its_tokens():
    vocabulary = model_of("hybrid", 4096).vocabulary
    for text in ("", " é😀\n", "<|im_start|>a<think>" + "=" * 3000):
        assert b"".join(map(vocabulary.piece, vocabulary.tokenize(text))) == text.encode()
    assert vocabulary.control_tokens["<|im_end|>"] in vocabulary.end_tokens
    assert "<think>" in vocabulary.user_defined_tokens
    assert vocabulary.leading_token is None
    assert vocabulary.fingerprint == model_of("sliding", 4096).vocabulary.fingerprint
