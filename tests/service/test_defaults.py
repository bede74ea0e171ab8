"""The server's own defaults for the sampler and the template, and what changes its state."""

import os
from itertools import combinations

import gguf
import numpy as np
import pytest

from strata.errors import StartupError
from strata.llama import sampler
from strata.llama.files import files_of, fingerprint
from strata.request import Sampling
from strata.settings import Rope
from tests.support.assets import scripted
from tests.support.replies import every_logprob
from tests.support.server import serve

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": True}


def chat(server, **fields):
    response = server.http.post("/v1/chat/completions", json=HELLO | fields)
    assert response.is_success, response.text
    return response.json()


def test_defaults_reach_the_sampler_unless_the_request_has_its_own(monkeypatch):
    seen, chain = [], sampler.Chain
    monkeypatch.setattr(sampler, "Chain", lambda size, o: seen.append(o) or chain(size, o))
    defaults = Sampling(temperature=0.3, top_k=7, presence_penalty=1.5, seed=11)
    with serve(scripted(), sampling=defaults, n_predict=3) as server:
        assert chat(server)["usage"]["completion_tokens"] == 3
        reply = chat(server, top_k=2, presence_penalty=0, seed=-1, max_tokens=5)
        assert reply["usage"]["completion_tokens"] == 5
    first, second = ((o.temperature, o.top_k, o.presence_penalty, o.seed == 11) for o in seen)
    assert (first, second) == ((0.3, 7, 1.5, True), (0.3, 2, 0, False))


@pytest.mark.parametrize("default", [True, False])
@pytest.mark.parametrize("as_option", [True, False])
def test_thinking_follows_the_default_unless_the_request_says(default, as_option):
    given = {"chat_template_kwargs": {"enable_thinking": default}}
    with serve(scripted(), **(given if as_option else {"reasoning": default})) as server:

        def thinks(path, **fields):
            assert server.http.post(path, json=HELLO | {"max_tokens": 1} | fields).is_success
            return "</think>" not in server.text_of(server.last.prompt_ids)

        assert thinks("/v1/chat/completions") == thinks("/v1/messages") == default
        assert not thinks("/v1/chat/completions", reasoning_effort="none")
        assert thinks("/v1/chat/completions", chat_template_kwargs={"enable_thinking": True})
        assert thinks("/v1/messages", thinking={"type": "adaptive"})
        assert not thinks("/v1/messages", thinking={"type": "disabled"})


def test_ignoring_the_end_token_runs_to_the_limit():
    with serve(scripted(), sampling=Sampling(ignore_eos=True)) as server:
        end = str(next(iter(server.vocabulary.end_tokens)))
        asked = {"max_tokens": 5, "reasoning_effort": "none", "logit_bias": {end: 100}}
        assert chat(server, **asked)["choices"][0]["finish_reason"] == "length"
        assert chat(server, **asked, ignore_eos=False)["choices"][0]["finish_reason"] == "stop"


def write_adapter(path, architecture="qwen3"):
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for part, shape in (("a", (8, 256)), ("b", (128, 8))):
        values = random.standard_normal(shape, np.float32) / 8
        writer.add_tensor(f"blk.0.attn_v.weight.lora_{part}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_adapters_and_rope_change_the_logits_and_share_no_state(tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf")
    variants = [
        {},
        {"lora": ((adapter, 1.0),)},
        {"lora": ((adapter, 0.5),)},
        {"rope": Rope(rope_freq_base=100)},
        {"rope": Rope(rope_scaling="yarn", rope_freq_scale=0.25, yarn_orig_ctx=64)},
    ]
    cached, logprobs = [], []
    for settings in (*variants, variants[1]):
        with serve(scripted("attention"), cache_dir=tmp_path, cache_disk_mib=64, **settings) as s:
            reply = chat(s, **GREEDY)
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0)
        logprobs.append([token["logprob"] for token in every_logprob(reply["choices"][0])])
    assert cached == [False] * len(variants) + [True]
    *fresh, again = map(np.array, logprobs)
    least = min(np.abs(one - other).sum() for one, other in combinations(fresh, 2))
    assert least > 0.05
    assert np.abs(again - fresh[1]).sum() < 0.02


def test_another_models_adapter_gets_one_line(tmp_path):
    lora = ((write_adapter(tmp_path / "adapter.gguf", "llama"), 1.0),)
    with pytest.raises(StartupError, match=r"cannot load the adapter .*mismatch"):
        serve(scripted("attention"), lora=lora).__enter__()


def test_a_split_models_fingerprint_covers_every_part(tmp_path):
    first, second = (tmp_path / f"m-0000{n}-of-00002.gguf" for n in (1, 2))
    first.write_bytes(b"header")
    prints = set()
    for weights in (b"old", b"new"):
        second.write_bytes(weights)
        os.utime(second, (1, 1))
        prints.add(fingerprint(files_of(first)))
    assert len(prints) == 2
