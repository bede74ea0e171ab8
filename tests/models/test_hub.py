"""The real Hugging Face client against a hub of our own, on loopback."""

import subprocess
import sys

import pytest
from huggingface_hub import constants

from strata.errors import StartupError
from strata.models import DEFAULT_MODEL, FALLBACK_MODEL, names
from strata.models.hub import LISTING_FILE
from tests.models.checkpoints import CONFIG, random_weights, save_checkpoint
from tests.models.mock_hub import DROP, hub
from tests.support.process import environment

__all__ = ["hub"]

GGUFS = [
    "mmproj-Q4_K_M.gguf",
    "imatrix_unsloth.gguf",
    "Big-BF16.gguf",
    "Big-IQ4_XS.gguf",
    "Big-Q4_K_M.gguf",
    "Big-Q6_K_L.gguf",
    "Big-UD-Q4_K_XL.gguf",
    "Q8_0/Big-Q8_0-00001-of-00002.gguf",
    "Q8_0/Big-Q8_0-00002-of-00002.gguf",
    "Big-Q5_0-00001-of-00003.gguf",
]
ODD_GGUFS = [
    "big-fp16.gguf",
    "Big-NVFP4.gguf",
    "Big.i1-Q4_K_M.gguf",
    "Big-APEX-I-Compact.gguf",
    "Big-APEX-I-Quality.gguf",
    "Big-APEX-Quality.gguf",
    "Big_Q3_K_S.gguf",
    "Big (new) 3.5bpw.gguf",
]
DEFAULT_REPOSITORY = DEFAULT_MODEL.partition(":")[0]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("q4_k_m", "Big-Q4_K_M.gguf"),
        ("UD-Q4_K_XL", "Big-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "Big-UD-Q4_K_XL.gguf"),
        ("Big-BF16.gguf", "Big-BF16.gguf"),
        ("Q8_0", "Q8_0/Big-Q8_0-00001-of-00002.gguf"),
        ("Big-Q8_0-00002-of-00002.gguf", "Q8_0/Big-Q8_0-00001-of-00002.gguf"),
        ("fp16", "big-fp16.gguf"),
        ("NVFP4", "Big-NVFP4.gguf"),
        ("i1-Q4_K_M", "Big.i1-Q4_K_M.gguf"),
        ("I-Compact", "Big-APEX-I-Compact.gguf"),
        ("Quality", "Big-APEX-Quality.gguf"),
        ("Q3_K_S", "Big_Q3_K_S.gguf"),
        ("Big (new) 3.5bpw", "Big (new) 3.5bpw.gguf"),
        *((quant, None) for quant in ("F16", "Q6_K", "Q4_XS", "Q5_0", "K_M", "Q.*")),
        ("mmproj-Q4_K_M.gguf", None),
    ],
)
def test_a_quantisation_is_matched_whole(quant, expected):
    assert names.chosen(names.gguf_models(GGUFS + ODD_GGUFS), quant) == expected


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("owner/big:i1-Q4_K_M", "Big.i1-Q4_K_M.gguf"),
        ("owner/big:Big (new) 3.5bpw.gguf", "Big (new) 3.5bpw.gguf"),
        ("hf.co/owner/big:fp16", "big-fp16.gguf"),
        ("hf.co/owner/big:latest", "Big-Q4_K_M.gguf"),
        ("huggingface.co/owner/big", "Big-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/big/tree/main", "Big-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/big/tree/main/Q8_0", "Big-Q8_0-00001-of-00002.gguf"),
        ("https://huggingface.co/owner/big:NVFP4", "Big-NVFP4.gguf"),
        ("https://huggingface.co/owner/big?show_file_info=Big-BF16.gguf", "Big-BF16.gguf"),
        ("https://hf.co/owner/big/resolve/main/Big-BF16.gguf?download=true", "Big-BF16.gguf"),
        ("https://hf.co/owner/big/blob/main/Big%20(new)%203.5bpw.gguf", "Big (new) 3.5bpw.gguf"),
        ("hf://owner/big/Big-BF16.gguf", "Big-BF16.gguf"),
    ],
)
def test_a_pasted_name_or_address_is_found(hub, model, expected):
    hub.add_ggufs("owner/big", GGUFS + ODD_GGUFS)
    found = hub.resolve(model)
    assert (found.path.name, found.name) == (expected, "owner/big")
    assert (hub.resolve(model), hub.paths) == (found, [])


def test_an_address_keeps_its_revision(hub):
    for repository in ("owner/big", "owner/big@old"):
        hub.add_ggufs(repository, GGUFS)
    hub.resolve("owner/big:BF16")
    assert b"@old" in hub.resolve("hf.co/owner/big/blob/old/Big-BF16.gguf").path.read_bytes()


@pytest.mark.parametrize("revisions", [("old", "main"), ("main", "old")])
def test_each_revision_has_its_own_cached_model(hub, revisions):
    for repository in ("owner/big", "owner/big@old"):
        hub.add_ggufs(repository, GGUFS)
    for offline in (False, True):
        for revision in revisions:
            found = hub.resolve(f"hf.co/owner/big/blob/{revision}/Big-BF16.gguf", offline=offline)
            assert (b"@old" in found.path.read_bytes()) == (revision == "old")


@pytest.mark.parametrize(
    "address", ["hf.co/owner", "hf.co/datasets/owner/big", "https://models.invalid/a/b.gguf"]
)
def test_another_address_is_refused_unasked(hub, address):
    with pytest.raises(StartupError, match="not the address of a model on Hugging Face"):
        hub.resolve(address)
    assert hub.paths == []


def test_a_name_is_not_taken_for_a_longer_one_that_is_cached(hub):
    hub.add_ggufs("owner/big", ODD_GGUFS)
    assert hub.resolve("owner/big:I-Quality").path.name == "Big-APEX-I-Quality.gguf"
    assert hub.resolve("owner/big:Quality").path.name == "Big-APEX-Quality.gguf"


def test_a_split_model_is_fetched_whole_and_then_needs_no_hub(hub):
    hub.add_ggufs("owner/big", GGUFS)
    code = "import pathlib, strata.models; strata.models.resolve('owner/big:Q8_0', pathlib.Path())"
    inherited = {k: v for k, v in environment().items() if not k.startswith("HF_")}
    # This position makes the hub's client draw its bar though there is no terminal.
    variables = inherited | hub.variables | {"TQDM_POSITION": "-1"}
    first = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert b"100%" in first.stderr
    assert hub.downloads() == {name for name in GGUFS if "Q8_0" in name}

    found = hub.resolve("owner/big:Q8_0")
    assert (found.path.name, hub.paths) == ("Big-Q8_0-00001-of-00002.gguf", [])
    assert hub.resolve("owner/big", offline=True) == found
    assert hub.resolve("owner/big").path.name == "Big-Q4_K_M.gguf"


def test_what_another_program_downloaded_needs_no_hub(hub):
    hub.add_ggufs("owner/big", GGUFS)
    found = hub.resolve("owner/big")
    (hub.home / "hub/models--owner--big" / LISTING_FILE).unlink()
    assert (hub.resolve("owner/big"), hub.paths) == (found, [])
    assert (hub.resolve("owner/big:Q4_K_M"), hub.paths) == (found, [])
    assert hub.resolve("owner/big", head=True, offline=True) == found


HEADS = ["MTP/Big-Q4_K_M.gguf", "dspark-Big-Q4_K_M.gguf", "mtp-Big-Q4_0.gguf"]


@pytest.mark.parametrize(
    ("quants", "expected"),
    [
        ("BF16 Q8_0 UD-IQ2_M UD-Q4_K_XL", "UD-Q4_K_XL"),
        ("BF16 IQ4_XS Q8_0", "IQ4_XS"),
        ("BF16 F32 Q2_K Q6_K", "Q6_K"),
        ("BF16 MTP-Q4_K_M", "MTP-Q4_K_M"),
        ("F16 MXFP4", "MXFP4"),
        ("FP16 I-Compact", "I-Compact"),
        ("fp16 nvfp4 q8_0", "nvfp4"),
    ],
)
def test_a_bare_repository_gives_about_four_bits_and_never_a_draft_head(quants, expected):
    files = [*HEADS, *(f"Big-{quant}.gguf" for quant in quants.split())]
    assert names.chosen(names.gguf_models(files), None) == f"Big-{expected}.gguf"


@pytest.mark.parametrize("quant", ["UD-Q4_K_XL", "Q6_K"])
def test_a_bare_repository_is_asked_once(hub, quant):
    hub.add_ggufs("owner/big", ["Big-BF16.gguf", f"Big-{quant}.gguf"])
    assert hub.resolve("owner/big:BF16").path.name == "Big-BF16.gguf"
    assert hub.resolve("owner/big").path.name == f"Big-{quant}.gguf"
    assert (hub.resolve("owner/big").path.name, hub.paths) == (f"Big-{quant}.gguf", [])


SIDECARS = [
    *("mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "4B/mmproj-F32.gguf"),
    *("mmproj-Big-9B-f16.gguf", "mmproj-Big-27B-f16.gguf", "other/mmproj-Q4_K_M.gguf"),
    *("mtp-m-Q4_0.gguf", "mtp-m-Q8_0.gguf", "mtp-m-BF16.gguf", "MTP/m-Q4_K_M.gguf"),
]


@pytest.mark.parametrize(
    ("model", "projector", "head"),
    [
        ("m-Q4_K_M.gguf", "mmproj-F16.gguf", "mtp-m-Q4_0.gguf"),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", "mmproj-F16.gguf", "mtp-m-Q8_0.gguf"),
        ("4B/m-BF16.gguf", "4B/mmproj-F32.gguf", "mtp-m-BF16.gguf"),
        ("Big-27B-Q4_K_M.gguf", "mmproj-Big-27B-f16.gguf", "mtp-m-Q4_0.gguf"),
    ],
)
def test_the_projector_and_the_head_are_the_models_own(model, projector, head):
    assert names.sidecar(SIDECARS, names.PROJECTOR, model) == projector
    assert names.sidecar(SIDECARS, names.HEAD, model) == head


@pytest.mark.parametrize(("kind", "file"), [("projector", "mmproj-F16"), ("head", "mtp-m-Q4_0")])
def test_a_sidecar_comes_with_its_model_or_when_asked_for(hub, kind, file):
    def found(repository, wanted):
        path = getattr(hub.resolve(repository, **{kind: wanted}), kind)
        return path and path.stem

    for repository in ("owner/a", "owner/b"):
        hub.add_ggufs(repository, ["m-Q4_K_M.gguf", *SIDECARS])
    assert (found("owner/a", None), hub.downloads()) == (file, {"m-Q4_K_M.gguf", f"{file}.gguf"})
    assert (found("owner/a", None), hub.paths) == (file, [])
    assert (found("owner/b", False), hub.downloads()) == (None, {"m-Q4_K_M.gguf"})
    assert (found("owner/b", None), hub.paths) == (None, [])
    assert found("owner/b", True) == file


def refusal(hub, model, **options):
    with pytest.raises(StartupError) as raised:
        hub.resolve(model, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("path", ["~no-such-user/m.gguf", "m" * 300], ids=["home", "long"])
def test_a_path_that_cannot_be_looked_at_is_refused(hub, path):
    assert refusal(hub, path).startswith(f"cannot read {path}: ")


def test_refusals_are_one_line(hub):
    hub.add_ggufs("owner/big", GGUFS)
    assert refusal(hub, "owner/big:Q2_K") == (
        "owner/big has no Q2_K; it has BF16, IQ4_XS, Q4_K_M, Q6_K_L, Q8_0, UD-Q4_K_XL"
    )
    assert "refuses owner/other (HTTP 403)" in refusal(hub, "owner/other")
    assert len(hub.paths) == 1


@pytest.mark.parametrize("model", ["owner/big", "owner/big:Q8_0", None])
def test_offline_with_nothing_cached_names_what_was_given(hub, monkeypatch, caplog, model):
    repository = "owner/big" if model else DEFAULT_REPOSITORY
    words = f"{repository} is not cached, and {{}} forbids a download"
    assert (refusal(hub, model, offline=True), hub.paths) == (words.format("--offline"), [])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (refusal(hub, model), hub.paths) == (words.format("HF_HUB_OFFLINE"), [])
    assert "instead" not in caplog.text


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.repositories["owner/t5"] = {
        "config.json": b'{"model_type": "t5"}',
        "model.safetensors": b"",
    }
    assert "it is t5" in refusal(hub, "owner/t5")
    assert hub.downloads() == {"config.json"}


@pytest.mark.parametrize(
    ("stage", "fault"), [("listing", DROP), ("listing", 429), ("listing", 503), ("file", 502)]
)
def test_a_failure_of_the_network_is_retried_and_never_changes_the_model(hub, stage, fault):
    hub.add_ggufs(DEFAULT_REPOSITORY, GGUFS)
    hub.faults["GET", stage] = [fault] * 4
    assert refusal(hub, None).startswith(f"cannot download {DEFAULT_REPOSITORY}: ")
    assert all(DEFAULT_REPOSITORY in path for path in hub.paths)
    hub.faults["GET", stage] = [fault]
    assert hub.resolve(None).path.name == "Big-Q4_K_M.gguf"


@pytest.mark.parametrize("refused", ["listing", "file"])
def test_the_default_falls_back_loudly_when_it_is_refused(hub, tmp_path, caplog, refused):
    folder = save_checkpoint(tmp_path / "m", CONFIG, random_weights(CONFIG))
    hub.add_folder("HuggingFaceTB/SmolLM3-3B", folder)
    hub.add_ggufs(DEFAULT_REPOSITORY, GGUFS)
    hub.faults["GET" if refused == "listing" else "HEAD", refused] = [403]
    fallback = hub.resolve(None)
    assert f"serving {FALLBACK_MODEL} instead" in caplog.text
    assert fallback.path.name.endswith("Q4_0.gguf")
    assert fallback.path.parent == hub.home / "strata" / "models"
    assert hub.resolve(None, offline=True) == fallback

    caplog.clear()
    assert hub.resolve(None).path.name == "Big-Q4_K_M.gguf"
    assert "instead" not in caplog.text
