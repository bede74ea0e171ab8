"""From a command line, a folder and a preset to the models and their settings."""

import logging
import os

import pytest

from strata.cli.catalog import catalog_of
from strata.cli.command import TYPED
from strata.cli.serve import serve
from strata.errors import StartupError
from strata.router.messages import CommandLine
from tests.service.test_infill import MARKERS
from tests.support.assets import scripted

# With each kind of line that llama-server's README shows.
PRESET = """version = 1

; For all models.
[*]
c = 8192
n-gpu-layers = 8
temp = 0.6 # as its card says

[large]
chat-template = chatml
ngl = 123
jinja = true
LLAMA_ARG_CACHE_RAM = 0
LLAMA_ARG_NO_KV_OFFLOAD = 1
load-on-startup = true
stop-timeout = 5

[größer]
  model = "{models}/small.gguf"
  alias = a, b
  tags = code
  top_k=7
  no-repack = false
  flash-attn = on
  chat-template-kwargs = {{"enable_thinking": false}}
  sleep-idle-seconds = 30
"""


def catalog(*words):
    context = serve.make_context("serve", [str(word) for word in words])
    found = catalog_of(CommandLine(context.params, context.meta[TYPED]), [], is_start=True)
    return {entry.card.id: entry for entry in found.entries}


@pytest.fixture
def with_preset(models, tmp_path):
    def with_preset(text, *flags, encoding="utf-8", newline="\n"):
        (path := tmp_path / "models.ini").write_text(text, encoding, newline=newline)
        return catalog("--models-dir", models, "--models-preset", path, *flags)

    return with_preset


def test_the_command_line_beats_a_section_which_beats_the_section_for_all(with_preset, models):
    entries = with_preset(PRESET.format(models=models), "--temp", 0.2, "--cache-type-k", "f16")
    large, small, other = (entry.options for entry in entries.values())
    assert [one["n_gpu_layers"] for one in (large, small, other)] == [123, 8, 8]
    assert {(one["ctx_size"], one["sampling"].temperature) for one in (large, other)} == {
        (8192, 0.2)
    }
    assert (large["cache_ram_mib"], large["kv_offload"], small["kv_offload"]) == (0, False, True)
    assert (other["sampling"].top_k, other["repack"], other["flash_attn"]) == (7, True, "on")
    assert other["chat_template_kwargs"] == {"enable_thinking": False}
    assert [entry.loads_at_start for entry in entries.values()] == [True, False, False]
    last = entries["größer"]
    assert (last.card.aliases, last.card.tags, last.sleep_idle_seconds) == (
        ("a", "b"),
        ("code",),
        30,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_preset_as_windows_saves_it(with_preset, models, encoding):
    text = PRESET.format(models=models)
    assert with_preset(text, encoding=encoding, newline="\r\n") == with_preset(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[a]\n\nctx-size 5", "line 3: 'ctx-size 5' is neither"),
        ("version = 1\n[a\nc = 5", "line 2: "),
        ("[a]\nctx-sise = 5", "line 2: there is no option 'ctx-sise'"),
        ("[*]\nc = 5\nnp = many", "line 3: .*'many'"),
        ("[a]\n\n; größer", "line 3: this is not UTF-8"),
    ],
)
def test_a_bad_preset_gets_a_message_with_its_line(with_preset, text, words):
    with pytest.raises(StartupError, match=f"models.ini, {words}"):
        with_preset(text, encoding="cp1252")


@pytest.mark.parametrize(
    "line", ["c = -", "mlock = maybe", "context-shift = 1", "model = gone.gguf", "mmproj = gone"]
)
def test_a_bad_value_costs_only_its_own_model(with_preset, line):
    entries = with_preset(f"[large]\n{line}")
    assert (entries["large"].options, entries["small"].card.error) == (None, None)
    assert "models.ini, line 2: " in entries["large"].card.error


def test_a_preset_cannot_change_the_server(with_preset, caplog):
    caplog.set_level(logging.INFO, "strata")
    entries = with_preset(
        "[*]\nhost = 0.0.0.0\nhelp = 1\n[large]\napi-key = hush\nlist-devices = 1"
    )
    assert (entries["large"].options["host"], entries["large"].options["api_keys"]) == (
        "127.0.0.1",
        (),
    )
    assert "line 5: api-key has no effect here" in caplog.text
    assert "hush" not in caplog.text


def test_slips_are_named_and_cost_no_model_its_file(with_preset, models, caplog):
    entries = with_preset(
        f"c = 2048\n[*]\nmodel = {models}/small.gguf\n[Large]\nc = 5\n[Large]\nalias = small"
    )
    files = {id: os.path.split(entry.options["model"])[1] for id, entry in entries.items()}
    assert files == {"large": "large.gguf"} | dict.fromkeys(
        ["small", "default", "Large"], "small.gguf"
    )
    assert [entry.options["twin_name"] for entry in entries.values()] == [
        "",
        "",
        "default",
        "Large",
    ]
    assert "line 6: this [Large] replaces the one above" in caplog.text
    assert "'small' stays with small" in caplog.text
    assert list(with_preset("c = 2048")) == ["large", "small"]
    assert "line 1: [default] is left out" in caplog.text


def test_a_folders_models_have_their_parts_and_projectors(models, tmp_path):
    files = [
        *("one.gguf", "._one.gguf", "mmproj-stray.gguf", "notes.txt"),
        *("sees/sees-Q8_0.gguf", "sees/mmproj-F16.gguf", "sees/mtp-sees.gguf"),
        *("split/x-00001-of-00002.gguf", "split/x-00002-of-00002.gguf"),
        *("two/y-Q4_0.gguf", "two/y-Q8_0.gguf", "half/z-00001-of-00002.gguf"),
        *("twoo/y-Q4_0.gguf", "twoo/w.gguf", "one/q4.gguf"),
    ]
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        os.link(models / "small.gguf", tmp_path / name)
    entries = catalog("--models-dir", tmp_path)
    assert list(entries) == [
        "one",
        "one/q4",
        "sees",
        "split",
        "y-Q4_0",
        "y-Q8_0",
        "w",
        "twoo/y-Q4_0",
    ]
    assert [entry.card.sees_images for entry in entries.values()].count(True) == 1
    assert entries["sees"].options["spec_draft_model"] == tmp_path / "sees/mtp-sees.gguf"
    assert entries["split"].card.size_bytes == 2 * entries["one"].card.size_bytes
    assert not catalog("--models-dir", tmp_path, "--no-mmproj")["sees"].card.sees_images


def test_models_on_the_command_line(models, tmp_path):
    os.link(models / "large.gguf", twin := tmp_path / "small.gguf")
    entries = catalog(models / "large.gguf", models / "small.gguf", twin)
    assert list(entries) == ["large", "small", str(twin)]
    assert all(entry.loads_at_start for entry in entries.values())
    assert list(catalog(twin, "--sleep-idle-seconds", 5, "--alias", "mine")) == ["mine"]
    with pytest.raises(StartupError, match="no model at"):
        catalog(twin, tmp_path / "gone.gguf")
    with pytest.raises(StartupError, match="--alias suits only one model"):
        catalog(twin, models / "large.gguf", "--alias", "mine")


def test_a_card_says_before_any_load_whether_there_is_a_template(with_preset):
    plain = f"model = {scripted('hybrid', template='empty', markers=MARKERS)}"
    entries = with_preset(f"[plain]\n{plain}\n[given]\n{plain}\nchat-template = chatml")
    assert [id for id, entry in entries.items() if not entry.card.has_template] == ["plain"]
