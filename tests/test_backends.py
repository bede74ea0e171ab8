"""Choosing a back end, with stand-in toolchains on the PATH."""

import platform
import shutil
import subprocess
import sys

import pytest

from strata.system import backends
from tests.support.assets import ROOT
from tests.support.programs import program

TOOLS = {
    "nvidia-smi": "echo 'GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-1)'",
    "nvidia-smi broken": "echo 'NVIDIA-SMI has failed'; exit 9",
    "rocminfo": "echo '  Name:   gfx1100'",
    "hipconfig": 'echo "/rocm$1"',
    "vulkaninfo": "echo 'deviceType = PHYSICAL_DEVICE_TYPE_DISCRETE_GPU'",
    "vulkaninfo software": "echo 'deviceType = PHYSICAL_DEVICE_TYPE_CPU'",
    "nvcc": "",
    "glslc": "",
    "c++": "echo 'movl late_entry(%rip), %eax; ldtilecfg (%rsp)'",
    "c++ faulty": "echo 'ldtilecfg (%rsp)'",
    "c++ without AMX": "echo '.text'",
}


@pytest.fixture
def having(tmp_path, monkeypatch):
    """Leaves the machine with these programs alone."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(backends, "_find", lambda program, *_: shutil.which(program))
    monkeypatch.setattr(backends.detect, "__defaults__", (tmp_path,))

    def having(*tools):
        for tool in tools:
            path = tmp_path / tool.split()[0]
            path.write_text(f"#!/bin/sh\n{TOOLS[tool]}\n")
            path.chmod(0o755)

    return having


@pytest.mark.parametrize(
    ("tools", "name", "advice"),
    [
        ([], "cpu", None),
        (["nvidia-smi", "nvcc", "vulkaninfo", "glslc"], "cuda", None),
        (["nvidia-smi"], "cpu", "the CUDA toolkit"),
        (["nvidia-smi", "vulkaninfo", "glslc"], "vulkan", "the CUDA toolkit"),
        (["nvidia-smi broken", "nvcc"], "cpu", None),
        (["rocminfo", "hipconfig"], "rocm", None),
        (["rocminfo"], "cpu", "HIP SDK"),
        (["vulkaninfo", "glslc"], "vulkan", None),
        (["vulkaninfo"], "cpu", "glslc"),
        (["vulkaninfo software", "glslc"], "cpu", None),
    ],
)
def test_a_gpu_needs_its_driver_and_its_toolkit(having, tools, name, advice):
    having(*tools)
    backend, line = backends.detect()
    assert backend.name == name
    assert line is None if advice is None else advice in line and "\n" not in line


def test_a_card_with_no_tools_at_all_gets_advice(having, tmp_path):
    (tmp_path / "card0/device").mkdir(parents=True)
    (tmp_path / "card0/device/vendor").write_text("0x1002\n")
    assert "AMD GPU with vulkan, install vulkan-tools" in backends.unused_gpu()


def test_apple_silicon_gets_metal(having, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert backends.detect()[0].name == "metal"


def test_a_cpu_build_on_a_mac_overrules_the_bindings_choice_of_metal(tmp_path, monkeypatch):
    """The projects are nested as llama-cpp-python's are."""
    program("cmake")
    (tmp_path / "ggml").mkdir()
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(llama_cpp NONE)\n"
        'set(GGML_METAL "ON" CACHE BOOL "" FORCE)\nadd_subdirectory(ggml)\n'
    )
    (tmp_path / "ggml/CMakeLists.txt").write_text(
        'project("ggml" NONE)\noption(GGML_METAL "" ON)\nmessage(STATUS "Metal ${GGML_METAL}")\n'
    )
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    command = ["cmake", "-S", tmp_path, "-B", tmp_path / "build"]
    arguments = backends.with_toolkit("cpu").cmake_args
    assert b"Metal OFF" in subprocess.run([*command, *arguments], capture_output=True).stdout


@pytest.fixture
def built(having, tmp_path, monkeypatch):
    """Installs with a stand-in for pip, and gives what that was asked."""
    python, log = tmp_path / "python", tmp_path / "log"
    python.write_text(f'#!/bin/sh\necho "$CMAKE_ARGS $HIPCXX $*" > {log}\nexit $FAIL\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))

    def built(wish=""):
        log.write_text("")
        backends.install(tmp_path / "stamp", wish)
        return log.read_text()

    return built


def test_a_compiler_that_breaks_amx_builds_without_it(having, built):
    for sound in ("c++", "c++ without AMX"):
        having(sound)
        assert built() == ""
    having("c++ faulty")
    assert "-DCMAKE_CXX_FLAGS=-mno-amx-int8" in built()
    assert built() == ""
    having("c++")
    assert "amx" not in (line := built()) and "llama-cpp-python==" in line


def test_a_cpu_build_on_a_mac_is_made_once(built, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert "no_metal.cmake" in built("cpu")
    assert built() == ""


def test_a_change_rebuilds_and_a_choice_is_kept(having, built, monkeypatch):
    assert built() == ""
    having("nvidia-smi", "nvcc", "hipconfig")
    assert "BACKEND=cuda" in backends.unused_gpu()
    assert "-DGGML_CUDA=ON" in (line := built()) and "--no-cache-dir" in line
    having("nvidia-smi broken")
    assert built() == ""
    having("nvidia-smi")
    assert built("cuda") == ""
    assert "-DGGML_HIP=ON -DGGML_RPC=ON /rocm-l/clang" in built("rocm")
    assert built() == ""
    assert "-D" not in (line := built("cpu")) and "llama-cpp-python==" in line
    with pytest.raises(SystemExit, match=r"BACKEND=vulkan needs .*glslc"):
        built("vulkan")
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(SystemExit, match="the build for cuda failed"):
        built("auto")
    monkeypatch.delenv("FAIL")
    assert built("cpu")


def test_make_hands_its_choice_to_a_script_that_needs_nothing_installed(tmp_path):
    dry = subprocess.run(["make", "-n", "run", "BACKEND=tpu"], cwd=ROOT, capture_output=True)
    assert b"system/backends.py .venv/backend tpu" in dry.stdout
    command = [sys.executable, "-P", "-S", backends.__file__, tmp_path / "stamp", "tpu"]
    assert b"BACKEND must be one of auto" in subprocess.run(command, capture_output=True).stderr
