"""The libraries as they are loaded: one copy of each, and no kernels that would end the process."""

import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from strata.errors import StartupError
from strata.llama import amx, ggml
from strata.llama.files import read_header
from strata.llama.weights import Weights
from strata.settings import Settings
from tests.support.assets import scripted


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's maps")
def test_each_library_is_loaded_once():
    names = (Path(one.path).name for one in psutil.Process().memory_maps())
    copies = Counter(name.partition(".")[0] for name in names if name.startswith("libggml"))
    assert copies["libggml"] == copies["libggml-base"] == max(copies.values()) == 1


def test_a_bad_header_gets_its_reason(tmp_path, capfd):
    (tmp_path / "text").write_text("not a model")
    with pytest.raises(StartupError, match="invalid magic"):
        read_header(tmp_path / "text")
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def kernels(monkeypatch):
    """This CPU's best kernels play the part of AMX's."""
    listed = amx._kernels()
    if not listed[0]:
        pytest.skip("this CPU repacks nothing")
    count = next(index for index in range(8) if not listed[index])
    before = listed[:count]
    monkeypatch.setattr(amx, "_NAME", ggml.buffer_type_name(listed[0]))
    amx.avoid_faulty_amx.cache_clear()
    yield listed
    for index, kernel in enumerate(before):
        listed[index] = kernel


@pytest.mark.parametrize("is_faulty", [False, True])
def test_kernels_that_end_the_trial_are_left_out(kernels, monkeypatch, caplog, is_faulty):
    best, second = kernels[:2]
    if is_faulty:
        monkeypatch.setattr(amx, "_TRIAL", ("sh", "-c", "ulimit -c 0; kill -ILL $$"))
    with closing(Weights(Settings(model=scripted()))):
        assert kernels[0] == (second if is_faulty else best)
    assert ("without AMX" in caplog.text) == is_faulty
