"""`strata doctor`'s steps and verdicts. tests/engine/test_startup.py has its checks of state."""

import sys

import pytest
from click.testing import CliRunner

from strata.cli import main
from strata.llama import Model
from tests.models.bert import tiny_bert
from tests.service.test_infill import MARKERS
from tests.support.assets import scripted


@pytest.fixture
def doctor(tmp_path):
    def doctor(*words):
        arguments = ["doctor", "--cache-dir", tmp_path / "cache", *words]
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.stdout.splitlines()[-1].startswith("verdict"), result.output
        assert not (tmp_path / "cache").exists()
        return result, {line[:16].strip(): line[17:] for line in result.stdout.splitlines()}

    return doctor


def small(*flags):
    return scripted("attention"), "-t", 1, "-c", 1024, "--fit", "off", *flags


def test_without_a_model_it_checks_the_installation_and_looks_for_none(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "strata.models", None)
    result, rows = doctor()
    assert result.exit_code == 0
    assert rows["verdict"].startswith("ok: the installation works")
    assert "MiB free" in rows["cache folder"] and "CPU: " in result.stdout


def test_a_broken_installation_fails_by_its_parts(doctor, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "strata.llama.binding", None)
    (tmp_path / "file").touch()
    result, rows = doctor("--cache-dir", tmp_path / "file" / "cache")
    assert result.exit_code == 1
    assert rows["llama.cpp"].startswith("FAILED")
    assert "cache folder: cannot write to" in rows["verdict"]


def test_with_a_model_it_shows_its_steps_and_tries_a_tool_call(doctor):
    result, rows = doctor(*small())
    assert result.exit_code == 0
    assert all(f"step {step} of 3" in result.stderr for step in (1, 2, 3))
    assert rows["tool call"].startswith("ok: write_file {") and "notes.txt" in rows["tool call"]
    reused, _, total = rows["next round"].split()[:3]
    assert 0 < int(total) - int(reused) < 40
    assert rows["verdict"].startswith("ok") and rows["verdict"].endswith("the model calls tools")


def test_the_verdict_says_when_the_model_makes_no_call(doctor, monkeypatch):
    sampler = Model.sampler

    def without_calls(model, sampling, prompt):
        (opener,) = model.vocabulary.tokenize("<tool_call>").tolist()
        return sampler(model, type(sampling)(temperature=0, logit_bias={opener: -1000}), prompt)

    monkeypatch.setattr(Model, "sampler", without_calls)
    result, rows = doctor(*small())
    assert result.exit_code == 0
    assert rows["tool call"].startswith("none") and "did not call a tool" in rows["verdict"]


def test_a_context_too_small_for_the_call_is_no_failure(doctor):
    result, rows = doctor(*small("-c", 64))
    assert result.exit_code == 0 and "too small" in rows["verdict"]


def test_a_template_that_cannot_be_served_fails(doctor, tmp_path):
    (tmp_path / "bad.jinja").write_text("{% if")
    result, rows = doctor(*small("--chat-template-file", tmp_path / "bad.jinja"))
    assert result.exit_code == 1
    assert rows["restore"].startswith("ok") and rows["verdict"].startswith("FAILED")


def test_models_that_do_not_chat_pass(doctor, tmp_path):
    result, rows = doctor(tiny_bert(tmp_path / "bert"))
    assert result.exit_code == 0 and "embedding model answers" in rows["verdict"]
    result, rows = doctor(scripted(template="empty", markers=MARKERS), "-c", 64, "-t", 1)
    assert result.exit_code == 0 and "no chat template" in rows["verdict"]


def test_a_named_template_is_checked_for_a_model_without_one(doctor):
    model = scripted(template="empty", markers=MARKERS)
    result, rows = doctor(model, "-c", 64, "-t", 1, "--chat-template", "chatml")
    assert result.exit_code == 0 and "too small" in rows["verdict"]
