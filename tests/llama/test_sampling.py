"""Samplers and vocabularies."""

import ctypes
import random
from dataclasses import replace
from functools import cache

import llama_cpp
import numpy as np
import pytest

from strata.errors import EngineError, InvalidRequestError
from strata.llama import Sampler, load_vocabulary
from strata.llama.binding import Tokenizer
from strata.llama.sampler import chain_options, recommended_options
from strata.request import Sampling
from tests.engine.rig import model_of
from tests.support.assets import vocabulary_path
from tests.support.sweeps import sweep

SIZE = 32000
NO_PROMPT = np.empty(0, np.int32)
DEFAULTS = recommended_options(lambda _: None)


@cache
def tokenizer():
    return Tokenizer(vocabulary_path("llama-spm"))


def sampler(**fields):
    sampling = Sampling(**fields)
    return Sampler(
        tokenizer(), chain_options(sampling, DEFAULTS, 4096), sampling.logit_bias, NO_PROMPT
    )


def row(**logits):
    values = np.zeros(SIZE, np.float32)
    for name, logit in logits.items():
        values[int(name[1:])] = logit
    values.flags.writeable = False
    return values


def llama_servers_chain(options, biases):
    """Put together as `common/sampling.cpp` does, with nothing of Strata in it."""
    o, vocabulary, ll = options, tokenizer(), llama_cpp
    listed = (ll.llama_logit_bias * len(biases))(*biases.items())
    breakers = (ctypes.c_char_p * 4)(*(text.encode() for text in o.dry_sequence_breakers))
    mirostat = o.seed, o.mirostat_tau, o.mirostat_eta
    samplers = [ll.llama_sampler_init_logit_bias(SIZE, len(biases), listed)]
    if o.mirostat == 1:
        samplers += (
            ll.llama_sampler_init_temp(o.temperature),
            ll.llama_sampler_init_mirostat(SIZE, *mirostat, 100),
        )
    elif o.mirostat == 2:
        samplers += (
            ll.llama_sampler_init_temp(o.temperature),
            ll.llama_sampler_init_mirostat_v2(*mirostat),
        )
    else:
        penalties = o.repeat_last_n, o.repeat_penalty, o.frequency_penalty, o.presence_penalty
        dry = o.dry_multiplier, o.dry_base, o.dry_allowed_length, o.dry_penalty_last_n
        samplers += (
            ll.llama_sampler_init_penalties(SIZE, *penalties),
            ll.llama_sampler_init_dry(vocabulary.handle, *dry, breakers, len(breakers)),
            ll.llama_sampler_init_top_n_sigma(o.top_n_sigma),
            ll.llama_sampler_init_top_k(o.top_k),
            ll.llama_sampler_init_typical(o.typical_p, 0),
            ll.llama_sampler_init_top_p(o.top_p, 0),
            ll.llama_sampler_init_min_p(o.min_p, 0),
            ll.llama_sampler_init_xtc(o.xtc_probability, o.xtc_threshold, 0, o.seed),
            ll.llama_sampler_init_temp_ext(o.temperature, o.dynatemp_range, o.dynatemp_exponent),
            ll.llama_sampler_init_dist(o.seed),
        )
    chain = ll.llama_sampler_chain_init(ll.llama_sampler_chain_default_params())
    for one in samplers:
        ll.llama_sampler_chain_add(chain, one)
    return chain


def chosen_from_the_whole_row(chain, logits):
    entries = np.zeros(SIZE, [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
    entries["id"], entries["logit"] = np.arange(SIZE), logits
    array = llama_cpp.llama_token_data_array(
        entries.ctypes.data_as(llama_cpp.llama_token_data_p), SIZE, -1, False
    )
    llama_cpp.llama_sampler_apply(chain, ctypes.pointer(array))
    return array.data[array.selected].id


# Each field's usual values, and the chance that a case sets it at all.
FIELDS = {
    "temperature": (0.7, [0, 0.3, 1, 1.5]),
    "top_k": (0.9, [0, 0, 0, 0, 1, 3, 20, 200, 10**6]),
    "top_p": (0.7, [1, 1, 0.999, 0.95, 0.5, 0]),
    "min_p": (0.7, [0, 0, 0, 0.001, 0.3, 1]),
    "typical_p": (0.1, [0.5, 0.9]),
    "top_n_sigma": (0.1, [0.5, 2]),
    "repeat_penalty": (0.3, [0.5, 1.1, 3]),
    "repeat_last_n": (0.3, [-1, 0, 4]),
    "presence_penalty": (0.3, [-2, 1.5]),
    "frequency_penalty": (0.3, [-0.5, 1]),
    "dry_multiplier": (0.15, [0.8, 5]),
    "dry_allowed_length": (0.5, [1]),
    "dry_penalty_last_n": (0.5, [-1, 8]),
    "xtc_probability": (0.1, [0.5, 1]),
    "dynatemp_range": (0.1, [0.2]),
    "mirostat": (0.05, [1, 2]),
}


@pytest.mark.parametrize("first_seed", range(0, sweep(200, 8000), 200))
def test_any_settings_give_the_tokens_of_llama_cpps_own_chain(first_seed):
    for seed in range(first_seed, first_seed + 200):
        pick, rng = random.Random(seed), np.random.default_rng(seed)
        fields = {k: pick.choice(v) for k, (share, v) in FIELDS.items() if pick.random() < share}
        # From nearly flat rows to those that one token rules.
        favoured = rng.normal(0, pick.choice([0.5, 2, 4, 8]), SIZE)
        best = np.argsort(-favoured)[:6].tolist()
        biases = {
            token: pick.uniform(-9, 9) for token in pick.sample([*best, 0, SIZE - 1], seed % 3)
        }
        prompt = np.array(pick.choices(best, k=pick.choice([0, 5, 100])), np.int32)
        options = chain_options(Sampling(seed=seed, **fields), DEFAULTS, 4096)
        ours, theirs = (
            Sampler(tokenizer(), options, biases, prompt),
            llama_servers_chain(options, biases),
        )
        for token in prompt.tolist():
            llama_cpp.llama_sampler_accept(theirs, token)
        for _ in range(12):
            logits = (favoured + rng.normal(0, 0.5, SIZE)).astype(np.float32)
            token = ours.sample(logits)
            assert token == chosen_from_the_whole_row(theirs, logits), (seed, fields)
            ours.accept(token)
            llama_cpp.llama_sampler_accept(theirs, token)
        llama_cpp.llama_sampler_free(theirs)


def test_penalties_see_the_end_of_the_prompt_but_not_its_images():
    def chosen(*prompt):
        options = chain_options(
            Sampling(temperature=0, presence_penalty=5, repeat_last_n=2), DEFAULTS, 4096
        )
        return Sampler(tokenizer(), options, {}, np.array(prompt, np.int32)).sample(row(t1=9, t2=8))

    assert (chosen(3, 4), chosen(3, 1, 4), chosen(1, 3, 4), chosen(1, -7, -8, 4)) == (1, 2, 1, 2)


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
    "fields",
    [
        {"logit_bias": {-1: 1}},
        {"logit_bias": {10**6: 1}},
        {"repeat_penalty": 0},
        {"dry_multiplier": -1},
        {"mirostat": 3},
        {"dry_sequence_breakers": ("",)},
    ],
)
def test_bad_sampling_fields_are_refused_by_name(fields):
    with pytest.raises(InvalidRequestError) as refusal:
        model_of("hybrid", 4096).sampler(Sampling(**fields), NO_PROMPT)
    assert [refusal.value.param] == list(fields)


@pytest.mark.parametrize("value", [1e300, -1e300, 1e-300, 1e-40, float("inf"), float("nan")])
@pytest.mark.parametrize("field", [k for k, v in vars(DEFAULTS).items() if isinstance(v, float)])
@pytest.mark.parametrize(
    "others",
    [
        {},
        {"top_k": 0},
        {"mirostat": 1},
        {"mirostat": 2},
        {"dry_multiplier": 1, "xtc_probability": 1, "dynatemp_range": 1},
    ],
)
def test_extreme_numbers_give_a_token_or_a_refusal(field, value, others):
    try:
        chosen = sampler(**others | {field: value})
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
        "general.sampling.mirostat": "7",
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
