"""Command lines that were written for llama-server."""

import shlex
from fnmatch import filter as matching

import click
import pytest

from strata.cli.command import settings_from
from strata.cli.llama_server import NOTED, REFUSED, foreign_flags
from strata.cli.serve import serve
from strata.request import Sampling
from strata.settings import Rope
from tests.models.mock_hub import hub
from tests.support.assets import scripted, template_path
from tests.support.process import STRATA, ServerProcess
from tests.support.sweeps import sweep

__all__ = ["hub"]

OPTIONS = {name: p for p in serve.params for name in (*p.opts, *p.secondary_opts)}


def parsed(*words):
    return serve.make_context("serve", list(map(str, words)))


def settings(*words):
    return settings_from(**parsed(scripted(), *words).params)


def refusal(*words):
    with pytest.raises(click.UsageError) as error:
        parsed(*words)
    return error.value.format_message()


def test_each_of_its_flags_is_taken_noted_or_refused():
    assert len(foreign_flags()) > 400
    others = {name: flag for name, flag in foreign_flags().items() if name not in OPTIONS}
    variables = {name for name in foreign_flags() if name.startswith("LLAMA_")}
    for name, flag in foreign_flags().items():
        if name in OPTIONS:
            assert OPTIONS[name].is_flag != flag.value_count, name
            assert set(flag.names) <= set(OPTIONS) | variables, name
        elif name not in ("-h", "--help", *variables):
            try:
                said = flag.judge(name, ["64"] * flag.value_count)
            except click.UsageError as error:
                said = error.message
            assert f"{name} has no effect: " in said or f"{name} is not supported: " in said
    for patterns in (*REFUSED.values(), *NOTED.values()):
        assert all(matching(others, pattern) for pattern in patterns.split()), patterns


@pytest.mark.parametrize(
    "line",
    [
        "--context-shift",
        "--reasoning-format none",
        "--reasoning-format=deepseek-legacy",
        "--samplers top_k;temperature",
        "--adaptive-target 0.5",
        "--kv-unified-per-slot 4096",
        "--no-reasoning-preserve",
        "--cors-methods GET",
        "-l 5+1",
        "--control-vector-layer-range 1 2",
    ],
)
def test_one_that_would_change_replies_or_access_is_refused(line):
    assert f"{line.split()[0].partition('=')[0]} is not supported" in refusal(*line.split())


@pytest.mark.parametrize(
    "line",
    [
        "--no-context-shift",
        "--reasoning-format deepseek",
        "--reasoning_format=auto",
        "--adaptive-target -1.00",
        "--sampling-seq edskypmxt",
        "--keep -1",
        "-dio",
    ],
)
def test_one_that_asks_for_what_strata_does_is_noted(line):
    assert settings(*line.split()) == settings()
    [note] = parsed(*line.split()).meta["strata.notes"]
    assert "has no effect" in note


def test_its_samplers_are_taken():
    line = r"""--dry-multiplier 0.8 --dry-base 2 --dry-allowed-length 3 --dry-penalty-last-n -1
        --dry-sequence-breaker a --dry-sequence-breaker none --dry-sequence-breaker '\n'
        --dry-sequence-breaker , --xtc-probability 0.5 --xtc-threshold 0.2 --top-nsigma 1.5
        --dynatemp-range 0.3 --dynatemp-exp 2 --mirostat 2 --mirostat-lr 0.25 --mirostat-ent 4
        --ignore-eos"""
    assert settings(*shlex.split(line)).sampling == Sampling(
        dry_multiplier=0.8,
        dry_base=2,
        dry_allowed_length=3,
        dry_penalty_last_n=-1,
        dry_sequence_breakers=("\n", ","),
        xtc_probability=0.5,
        xtc_threshold=0.2,
        top_n_sigma=1.5,
        dynatemp_range=0.3,
        dynatemp_exponent=2,
        mirostat=2,
        mirostat_eta=0.25,
        mirostat_tau=4,
        ignore_eos=True,
    )
    breaker = "--dry-sequence-breaker"
    assert settings(breaker, "none").sampling.dry_sequence_breakers == ()
    assert settings(breaker, r"\n", "--no-escape").sampling.dry_sequence_breakers == (r"\n",)
    assert "none empty" in refusal(breaker, "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-b 4096", {"batch_size": 4096, "ubatch_size": None}),
        ("-np 4", {"parallel": 4, "is_parallel_given": True}),
        ("-np -1", {"parallel": 4, "is_parallel_given": False}),
        (
            "--moe-cache-mib 9 --moe-cache-cpu-share 1",
            {"moe_cache_mib": 9, "moe_cache_cpu_share": 1},
        ),
        ("-t -1 -tb 3 -np -1 -n -1 -cram -1", {"threads": None, "threads_batch": 3, "parallel": 4}),
        ("-fa -ngl auto --fit 0", {"flash_attn": "on", "n_gpu_layers": None, "fit": False}),
        ("-ngl all -ncmoe 7 -nkvo -nr", {"n_gpu_layers": -1, "n_cpu_moe": 7, "kv_offload": False}),
        ("-ts 3/1 -sm row -mg 1 -dev A,B", {"tensor_split": (3, 1), "device": ("A", "B")}),
        ("-ot a=CPU,b=X -ot c=CPU", {"override_tensor": (("a", "CPU"), ("b", "X"), ("c", "CPU"))}),
        ("-fa -1 -ngl -1 -rea -1", {"flash_attn": "auto", "n_gpu_layers": None, "reasoning": None}),
        ("--no-mmap", {"load_mode": "none"}),
        ("--mlock", {"load_mode": "mmap+mlock"}),
        ("--no-mmap --mlock", {"load_mode": "mlock"}),
        ("--spec-type ngram-mod,ngram-simple", {"spec_type": "auto"}),
        ("--ctx_size 99 -a top_k", {"ctx_size": 99, "alias": "top_k"}),
        ("--rope-scale 4 --yarn-orig-ctx 8", {"rope": Rope(rope_freq_scale=0.25, yarn_orig_ctx=8)}),
    ],
)
def test_its_spellings(line, expected):
    given = settings(*shlex.split(line))
    assert {name: getattr(given, name) for name in expected} == expected


def test_a_flag_beats_the_variable_of_its_other_spelling(monkeypatch):
    monkeypatch.setenv("STRATA_CPU_MOE", "1")
    monkeypatch.setenv("STRATA_MMAP", "1")
    given = settings("-ncmoe", "3", "-lm", "dio")
    assert (given.n_cpu_moe, given.load_mode) == (3, "dio")


def test_a_model_is_named_once(monkeypatch):
    monkeypatch.setenv("STRATA_MODEL", "from/variable")
    assert parsed().params["model"] == "from/variable"
    assert parsed("-m", "a.gguf").params["model"] == "a.gguf"
    assert parsed("-hf", "a/b:Q4_0", "-hff", "Q8/c.gguf").params["model"] == "a/b:Q8/c.gguf"
    url = "https://huggingface.co/a/b"
    assert parsed("-hf", url, "-hff", "c.gguf").params["model"] == f"{url}:c.gguf"
    assert "name one model" in refusal("a", "-m", "b")


OFF = """--chat-template-kwargs '{"enable_thinking":false}'"""
# The flags that these models' publishers give, with the sampler's settings and the prompt's text.
CARDS = {
    "Qwen3.5": (
        "-hf owner/model:UD-Q6_K_XL --ctx-size 16384 --temp 1.0 --top-p 0.95 --top-k 20 "
        f"--min-p 0.00 --presence-penalty 1.5 --alias unsloth/Qwen3.5-9B-GGUF {OFF}",
        {"temperature": 1, "top_k": 20, "min_p": 0, "presence_penalty": 1.5},
        "Qwen3.5-4B",
        "<think>\n\n</think>",
    ),
    "Qwen3": (
        "-hf owner/model --jinja -ngl 99 -fa -sm row --temp 0.6 --top-k 20 --top-p 0.95 --min-p 0 "
        "-c 40960 -n 32768 --no-context-shift --rope-scaling yarn --rope-scale 4 "
        "--yarn-orig-ctx 32768 --reasoning-format deepseek",
        {"temperature": 0.6, "top_k": 20, "n_predict": 32768},
        "Qwen-Qwen3-0.6B",
        "assistant\n",
    ),
    "gpt-oss": (
        "-hf owner/model --ctx-size 0 --jinja -ub 2048 -b 2048 --n-cpu-moe 16 --temp 1.0 --top-k 0 "
        """--top-p 1.0 --chat-template-kwargs '{"reasoning_effort": "high"}'""",
        {"temperature": 1, "top_k": 0, "top_p": 1},
        "openai-gpt-oss-120b",
        "Reasoning: high",
    ),
    "GLM-4.7-Flash": (
        "--model MODEL --alias unsloth/GLM-4.7-Flash --threads -1 --fit on --seed 3407 --temp 1.0 "
        "--top-p 0.95 --min-p 0.01 --ctx-size 16384 --jinja --kv-unified --cache-type-k q8_0 "
        "--cache-type-v q8_0 --flash-attn on --batch-size 4096 --ubatch-size 1024 --reasoning off",
        {"temperature": 1, "min_p": 0.01, "seed": 3407},
        "GLM-4.7-Flash",
        "<|assistant|></think>",
    ),
    "Gemma 4": (
        "--hf-repo owner/model --hf-file Q6/m-UD-Q6_K_XL.gguf --no-mmproj --temp 1.0 --top-p 0.95 "
        """--top-k 64 --chat-template-kwargs '{"enable_thinking":true}'""",
        {"temperature": 1, "top_k": 64},
        "google-gemma-4-31B-it",
        "<|think|>",
    ),
}


@pytest.mark.parametrize("card", sweep(["Qwen3", "gpt-oss"], CARDS))
def test_a_model_cards_line_starts_and_its_defaults_hold(card, hub, tmp_path):
    line, sampling, template, text = CARDS[card]
    hub.repositories["owner/model"] = {"Q6/m-UD-Q6_K_XL.gguf": scripted().read_bytes()}
    words = [scripted() if word == "MODEL" else word for word in shlex.split(line)]
    words += ["--port", 0, "--cache-dir", tmp_path, "--chat-template-file", template_path(template)]
    server = ServerProcess([*STRATA, "serve", *words], hub.variables)
    try:
        server.wait_until_serving()
        params = server.http.get("/props").json()["default_generation_settings"]["params"]
        assert {name: params[name] for name in sampling} == sampling
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        assert text in server.http.post("/apply-template", json=body).json()["prompt"]
        assert server.http.post("/chat/completions", json=body | {"max_tokens": 2}).is_success
    finally:
        server.kill()
    assert ("--jinja has no effect" in server.log) == ("--jinja" in line)
