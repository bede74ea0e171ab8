"""Variables, key files, slips and the help."""

import re

import pytest
from click.testing import CliRunner

from strata.cli import main
from strata.cli.flags import GROUPS
from strata.llama.chain import ChainOptions
from strata.request import Sampling
from tests.cli import generated
from tests.cli.test_llama_server import refusal, settings
from tests.support.assets import scripted
from tests.support.server import serve


def test_what_is_generated_is_up_to_date():
    for path, text in generated.files().items():
        assert path.read_text() == text, "run `python -m tests.cli.generated`"


def test_each_sampler_has_a_flag_that_shows_its_real_default():
    flags = {flag.name: flag for group in GROUPS.values() for flag in group}
    assert set(Sampling.__struct_fields__) - set(flags) == {"logit_bias", "infill"}
    for name, default in vars(ChainOptions()).items():
        if name not in ("seed", "dry_sequence_breakers", "infill"):
            assert float(flags[name].shown) == default, name


def test_a_variable_is_split_only_at_commas(monkeypatch, tmp_path):
    adapter, keys = tmp_path / "my adapter.gguf", tmp_path / "our keys"
    adapter.touch()
    keys.write_text("c")
    monkeypatch.setenv("STRATA_API_KEY", "correct horse a staple, b")
    monkeypatch.setenv("STRATA_API_KEY_FILE", str(keys))
    monkeypatch.setenv("STRATA_LORA", str(adapter))
    monkeypatch.setenv("STRATA_LORA_SCALED", f"{adapter}:0.5")
    given = settings()
    assert given.api_keys == ("correct horse a staple", "b", "c")
    assert given.lora == ((adapter, 1), (adapter, 0.5))
    with serve(scripted(), api_keys=given.api_keys) as server:
        for key, status in (("correct horse a staple", 200), ("a", 401)):
            response = server.http.get("/props", headers={"Authorization": f"Bearer {key}"})
            assert response.status_code == status


@pytest.mark.parametrize(
    ("variable", "value"), [("KEY", ""), ("KEY", " "), ("KEY", ","), ("KEY_FILE", "")]
)
def test_an_empty_variable_does_not_leave_the_server_open(monkeypatch, variable, value):
    monkeypatch.setenv(f"STRATA_API_{variable}", value)
    assert "empty" in refusal()


@pytest.mark.parametrize(
    "saved",
    [b"# ours, all\na b\n\nc#d==\n", b"\xef\xbb\xbfa b \r\n  # ours\r\nc#d==", b"a b\rc#d==\r"],
)
def test_keys_come_from_every_file_as_people_save_it(tmp_path, saved):
    (tmp_path / "one").write_bytes(saved)
    (tmp_path / "two").write_text("QUJD=")
    files = "--api-key-file", tmp_path / "one", "--api-key-file", tmp_path / "two"
    assert settings(*files, "--api-key", "e").api_keys == ("e", "a b", "c#d==", "QUJD=")


@pytest.mark.parametrize(
    "line",
    [
        *("carol # laptop", "carol,d2", "carol;d2", "carol\td2", '"carol"', "API_KEY=carol"),
        *("laptop: carol", "API key", "carol\u200b", "\ufeffcarol"),
    ],
)
def test_an_ambiguous_line_is_refused_by_its_number(tmp_path, line):
    (tmp_path / "keys").write_text(f"a\n\n{line}\n", "utf-8")
    said = refusal("--api-key-file", tmp_path / "keys")
    assert f"line 3 of {tmp_path / 'keys'}" in said and "carol" not in said


@pytest.mark.parametrize(
    ("saved", "cause"),
    [(b"# none\n", "has no key"), ("a".encode("utf-16"), "not UTF-8"), (b"a\0", "not UTF-8")],
)
def test_a_file_without_a_usable_key_does_not_leave_the_server_open(tmp_path, saved, cause):
    (tmp_path / "keys").write_bytes(saved)
    assert cause in refusal("--api-key-file", tmp_path / "keys")


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("--ctx", "--ctx-size"),
        ("-ngll", "-ngl"),
        ("--ngl", "-ngl"),
        ("-temp", "--temp"),
        ("--paralel", "--parallel"),
    ],
)
def test_a_slip_gets_the_flag_that_was_meant(slip, meant):
    assert refusal(slip, 99).endswith(f"No such option '{slip}'. Did you mean {meant}?")


def test_a_value_is_never_taken_for_a_flag():
    given = settings("-a", "--top_k", "-c4096", "--reasoning-budget-message", "-- time=up")
    assert (given.alias, given.ctx_size) == ("--top_k", 4096)
    assert given.reasoning_budget_message == "-- time=up"


def test_the_help_has_an_example_and_then_groups_with_the_common_flags_first():
    text = CliRunner().invoke(main, ["serve", "--help"], prog_name="strata").output
    headings = re.findall(r"^(\S.*):$", text, re.M)
    assert headings == ["Example", *GROUPS, "Other"] and headings[1] == "Common"
    assert "Example:\n  strata serve " in text and "Common:\n  -c, --ctx-size" in text
