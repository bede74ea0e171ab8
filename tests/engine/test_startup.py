"""Loading a model, the start-up check, and `strata doctor`."""

from contextlib import closing
from hashlib import blake2b

import numpy as np
import pytest
from click.testing import CliRunner

from strata.cli import main
from strata.engine.setup import options
from strata.engine.setup.startup import state_fingerprint
from strata.engine.state.memory import Memory
from strata.errors import StartupError
from strata.llama import Model, binding
from strata.llama.context import Context
from strata.llama.weights import Weights
from strata.settings import Settings
from strata.store import Layout
from tests.engine.rig import join, model_of, words
from tests.support.assets import llama_cpp_source, scripted, template_path, vocabulary_path


@pytest.fixture
def spoil_segments(monkeypatch):
    """Makes every segment that ends at the given position or later lose half its tokens."""

    def spoil(from_tokens):
        cut = Memory.cut

        def wrong(self, sequence, start, end):
            return cut(self, sequence, start, end - (end - start) // 2 * (end >= from_tokens))

        monkeypatch.setattr(Memory, "cut", wrong)

    return spoil


def doctor(memory, tmp_path, *flags):
    arguments = [scripted(memory), "-t", 1, "-c", 1024, "--cache-dir", tmp_path, *flags]
    result = CliRunner().invoke(main, ["doctor", *map(str, arguments)])
    rows = {line[:16].strip(): line[17:] for line in result.stdout.splitlines()}
    return result, rows


@pytest.mark.parametrize(
    ("memory", "kind", "state", "token_bytes"),
    [
        ("hybrid", "hybrid", "layers and checkpoints", 512),
        ("lfm2", "hybrid", "layers and checkpoints", 512),
        ("sliding", "sliding window", "layers and checkpoints", 512),
        ("attention", "attention", "layers", 2048),
        ("recurrent", "recurrent", "whole snapshots", 0),
    ],
)
def test_doctor_describes_and_passes_each_memory(tmp_path, memory, kind, state, token_bytes):
    result, rows = doctor(memory, tmp_path)
    assert result.exit_code == 0, result.output
    assert (rows["memory"], rows["state"]) == (kind, state)
    assert "qwen" in rows["dialect"].lower()
    assert token_bytes <= int(rows["per token"].split()[0].replace(",", "")) < token_bytes + 64
    assert (rows["per checkpoint"] == "none needed") == (memory == "attention")
    assert rows["restore"].startswith("ok")


def test_doctor_says_whose_words_list_the_tools(tmp_path):
    template = template_path("lists-tools-only")
    _, own = doctor("attention", tmp_path, "--chat-template-file", template)
    assert (own["dialect"], own["tools listed by"]) == ("hermes", "the template")
    assert "warning" not in own

    file = tmp_path / "odd.jinja"
    file.write_text(template.read_text().replace("tool_call>", "odd_call>"))
    _, odd = doctor("attention", tmp_path, "--chat-template-file", file)
    assert odd["tools listed by"] == "Strata"
    assert "does not know" in odd["warning"]


@pytest.mark.parametrize("memory", ["hybrid", "attention", "sliding"])
def test_doctor_fails_where_a_restore_is_wrong(tmp_path, spoil_segments, memory):
    # Too long for the start-up check to see.
    spoil_segments(100)
    result, rows = doctor(memory, tmp_path)
    assert result.exit_code == 1
    assert rows["restore"].startswith("FAILED")
    assert "--snapshots whole" in result.stderr
    assert doctor(memory, tmp_path, "--snapshots", "whole")[0].exit_code == 0


@pytest.mark.parametrize("memory", ["hybrid", "attention", "sliding"])
def test_segments_that_fail_the_check_give_way_to_snapshots(start, spoil_segments, caplog, memory):
    spoil_segments(0)
    rig = start(memory)
    assert rig.engine.memory.layout is Layout.WHOLE
    assert "saving whole snapshots" in caplog.text
    first = rig.ask(words(50, 1))
    rig.ask(words(50, 2))
    second = rig.ask(join(first.tokens, words(5, 3)))
    assert second.read == 5
    rig.assert_exact(second)
    with pytest.raises(StartupError, match="--snapshots layers does not work here"):
        start(memory, snapshots="layers")


def test_the_memories_that_abort_on_a_range_are_the_known_ones():
    """If a new llama.cpp has another, its architectures belong in `_WITHOUT_SEGMENTS`."""
    sources = {path.name: path.read_text() for path in llama_cpp_source().glob("src/llama-*.cpp")}
    aborting = {name for name, text in sources.items() if "GGML_ASSERT(p0 <= 0 && p1 < 0" in text}
    assert aborting == {"llama-kv-cache-dsv4.cpp", "llama-memory-hybrid-idx.cpp"}
    assert all(f'"{name}"' in sources["llama-arch.cpp"] for name in options._WITHOUT_SEGMENTS)


def test_an_architecture_that_cannot_be_cut_is_never_tried(start, monkeypatch):
    monkeypatch.setattr(options, "_WITHOUT_SEGMENTS", {"qwen35"})
    monkeypatch.setattr("llama_cpp.llama_memory_seq_cp", None)
    rig = start()
    assert rig.engine.memory.layout is Layout.WHOLE
    rig.assert_exact(rig.ask(words(50, 1)), rig.ask(words(50, 1)))


def test_state_that_never_restores_needs_reuse_turned_off(start, monkeypatch):
    monkeypatch.setattr(Memory, "restore", lambda *_: None)
    with pytest.raises(StartupError, match="--prompt-cache 0"):
        start()
    rig = start(prompt_cache=0)
    rig.assert_exact(rig.ask(words(20, 1)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ctx_size": 8}, "--ctx-size must be at least"),
        ({"parallel": 256}, "--parallel must be"),
        ({"cache_type_k": "q3"}, "unknown cache type q3"),
        ({"cache_type_v": "q8_0"}, "needs flash attention"),
    ],
)
def test_bad_settings_get_one_clear_line(start, settings, message):
    with pytest.raises(StartupError, match=message):
        start(**settings)


def test_a_quantised_cache_restores_too(start):
    rig = start(flash_attn="auto", cache_type_k="q8_0", cache_type_v="q8_0")
    assert rig.engine.memory.layout is Layout.SEGMENTS_AND_CHECKPOINTS


def test_a_broken_model_gets_one_clear_line(tmp_path, capfd):
    (tmp_path / "text").write_text("not a model")
    (tmp_path / "cut").write_bytes(scripted().read_bytes()[:4_000_000])
    reasons = {
        tmp_path / "absent": "no such file",
        tmp_path / "text": "invalid magic",
        tmp_path / "cut": "corrupted or incomplete",
        vocabulary_path("llama-spm"): "tensor",
    }
    for path, reason in reasons.items():
        with pytest.raises(StartupError, match=f"^cannot load the model .*{reason}.*$"):
            Model(Settings(model=path))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (512, 256)),
        ({"flash_attn": "on"}, (512, 512)),
        ({"flash_attn": "on", "batch_size": 4096}, (4096, 512)),
        ({"ubatch_size": 2048}, (2048, 2048)),
        ({"ubatch_size": 2048, "batch_size": 1024}, (1024, 1024)),
    ],
)
def test_the_batch_and_its_pieces_on_a_cpu(settings, expected):
    given = Settings(model=scripted(), device=("none",), **settings)
    with closing(Weights(given, dry_run=True)) as weights:
        chosen = options.context_options(weights, given, 8192)
    assert (chosen.batch_tokens, chosen.computed_tokens) == expected


def test_unfitted_the_context_is_the_flag_or_the_models_own_within_a_limit():
    for ctx_size, expected in ((None, 65536), (1001, 1001)):
        model = Model(Settings(model=scripted(), ctx_size=ctx_size))
        model.close()
        assert model.context_tokens == expected
        assert model.vocabulary.piece(model.vocabulary.tokenize("<think>")[0]) == b"<think>"


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_device_whose_rounding_does_not_repeat_is_judged_by_that(
    start, spoil_segments, monkeypatch, is_spoilt
):
    """As where the CPU computes some of the experts that a GPU's cache misses."""
    logits, random = Context._logits, np.random.default_rng(0)

    def rounded(self, index):
        row = logits(self, index)
        return row + random.uniform(-0.008, 0.008, len(row)).astype(np.float32)

    monkeypatch.setattr(Context, "_logits", rounded)
    if is_spoilt:
        spoil_segments(0)
    memory = start(spec_type="auto").engine.memory
    assert (memory.layout is Layout.WHOLE) == is_spoilt
    assert memory.draft_tokens


@pytest.mark.parametrize("memory", ["hybrid", "attention", "sliding"])
def test_released_state_is_recomputed_only_for_a_sliding_window(start, memory):
    rig, model = start(memory), model_of(memory, 4096)
    layout = rig.engine.memory.layout.name
    # As e3f1fdf named it.
    parts = model.fingerprint, binding.build(), "off", "f16", "f16", layout, False
    released = blake2b(repr(parts).encode(), digest_size=16).digest()
    is_used = state_fingerprint(model, rig.engine.memory, rig.settings) == released
    assert is_used == (memory != "sliding")
