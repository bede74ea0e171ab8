"""The wheels of `make dist`, installed as a user would: outside the clone, and with no compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import LlamaFileType

from strata.llama.quantize import quantize
from tests.cli.loop import FLAGS, ToolLoop
from tests.support.assets import ROOT, scripted
from tests.support.process import environment, launch
from tests.support.programs import program, unavailable

DIST = ROOT / os.environ.get("DIST", "dist")
MARKER = "__attribute__((constructor)) void mark() { creat(MARK, 0600); }"


def wheel(name):
    return next(DIST.glob(f"{name}-*.whl"), None) or unavailable(f"{DIST} has no {name}")


class Installation:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.strata = folder / "bin/strata"
        self.variables = {"PATH": str(folder / "bin"), "PYTHONPATH": ""}
        (folder / "bin").mkdir()

    def run(self, *command, **variables):
        env = environment(self.variables | variables)
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def with_pip(self):
        self.run(sys.executable, "-m", "venv", "venv")
        self.run(self.python, "-m", "pip", "install", "--find-links", DIST, wheel("strata_server"))
        self.strata.symlink_to(self.python.with_name("strata"))
        return self

    def with_uv(self):
        uv = self.folder / "bin/uv"
        uv.symlink_to(Path(sys.executable).with_name("uv"))
        places = {"UV_TOOL_DIR": str(self.folder), "UV_TOOL_BIN_DIR": self.variables["PATH"]}
        options = "--python", sys.executable, "--find-links", DIST
        self.run(uv, "tool", "install", *options, wheel("strata_server"), **places)
        return self

    def serve_a_loop(self, model, cache_dir, command=None, **variables):
        """Gives the server's log."""
        command, loop = command or [self.strata], ToolLoop(0)
        env = self.variables | variables
        with launch(model, *FLAGS, cache_dir=cache_dir, env=env, command=command) as server:
            assert [loop.play(server), loop.play(server)] == [False, True]
            assert server.stop() == 0
        return server.log


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("pip")).with_pip()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "quantised.gguf"
    quantize(scripted(), path, LlamaFileType.MOSTLY_Q4_0)
    return path


@pytest.mark.parametrize(("cpu", "variant"), [("Nehalem", "sse42"), ("Haswell", "haswell")])
def test_an_older_cpu_gets_its_own_library(installed, model, tmp_path, cpu, variant):
    # qemu does not follow a process into its children, so Strata starts those with this script.
    python = tmp_path / "python"
    emulated = shlex.join([program("qemu-x86_64"), "-cpu", cpu, str(installed.python)])
    python.write_text(f'#!/bin/sh\nexec {emulated} "$@"\n')
    python.chmod(0o755)
    main = f"import sys; sys.executable = {str(python)!r}; from strata.cli import main; main()"
    # In case this machine's variables pin NumPy's kernels to a newer CPU.
    command = [python, "-P", "-c", main]
    log = installed.serve_a_loop(model, tmp_path / "cache", command, OPENBLAS_CORETYPE=cpu)
    assert f", {variant} kernels)" in log


def test_libraries_in_the_working_directory_are_not_loaded(installed, model, tmp_path):
    mark, decoy = tmp_path / "loaded", tmp_path / "decoy.so"
    options = "-shared", "-fPIC", "-include", "fcntl.h", f'-DMARK="{mark}"', "-xc", "-"
    subprocess.run([program("cc"), *options, "-o", decoy], input=MARKER.encode(), check=True)
    for name in ("", "-base", "-cpu", "-cpu-haswell", "-cuda", "-vulkan", "-blas"):
        shutil.copy(decoy, tmp_path / f"libggml{name}.so")
    there = program("env"), "-C", tmp_path
    # An empty entry, which `LD_LIBRARY_PATH=/x:$LD_LIBRARY_PATH` leaves, is the working directory.
    installed.serve_a_loop(model, tmp_path / "c", [*there, installed.strata], LD_LIBRARY_PATH="/x:")
    binding = *there, installed.python, "-c"
    installed.run(*binding, f"import llama_cpp; llama_cpp.Llama({str(model)!r})")
    assert not mark.exists()
    installed.run(*binding, "import llama_cpp; llama_cpp.llama_cpp._lib.ggml_backend_load_all()")
    assert mark.exists()


@pytest.mark.parametrize("install", [Installation.with_pip, Installation.with_uv])
def test_the_command_of_start_up_adds_vulkan_which_needs_no_driver(model, tmp_path, install):
    wheel("strata_backend_vulkan")
    installed = install(Installation(tmp_path))
    finder = tmp_path / "bin/vulkaninfo"
    finder.write_text("#!/bin/sh\necho PHYSICAL_DEVICE_TYPE_DISCRETE_GPU\n")
    finder.chmod(0o755)
    log = installed.serve_a_loop(model, tmp_path / "before")
    installed.run("/bin/sh", "-c", re.search("to use it, run: (.*)", log)[1])

    # Mesa's llvmpipe will do, but llama.cpp takes it only by its number.
    listed = installed.run(installed.strata, "serve", "--list-devices", GGML_VK_VISIBLE_DEVICES="0")
    assert listed.startswith("Vulkan0: ")
    without = {"GGML_VK_VISIBLE_DEVICES": "0", "VK_ICD_FILENAMES": str(tmp_path / "none")}
    log = installed.serve_a_loop(model, tmp_path / "after", **without)
    assert "the vulkan back end finds no GPU with a working driver" in log
