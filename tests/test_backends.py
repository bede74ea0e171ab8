"""Choosing a back end, with stand-in toolchains on the PATH."""

import json
import platform
import re
import shutil
import subprocess
import sys
from importlib.metadata import Distribution

import pytest

from strata.system import backends, gpu_advice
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
    monkeypatch.setenv("DIST", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(backends, "_find", lambda program, *_: shutil.which(program))
    monkeypatch.setattr(backends, "_CARDS", tmp_path)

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
    assert "AMD GPU with vulkan, install vulkan-tools" in backends.detect()[1]
    assert re.search("install vulkan-tools.*: make run BACKEND=vulkan$", gpu_advice.unused_gpu())


def test_a_back_end_without_its_driver_gets_a_line(having):
    assert gpu_advice.unused_gpu() is None
    assert "the cuda back end finds no GPU" in gpu_advice.unused_gpu(["cuda"])
    having("nvidia-smi")
    assert "the cuda back end finds no GPU" in gpu_advice.unused_gpu(["cuda"])
    assert gpu_advice.unused_gpu(["vulkan"]).endswith("make run BACKEND=cuda")


@pytest.fixture
def installed(having, tmp_path, monkeypatch):
    """Gives the advice of an installation outside a clone."""
    monkeypatch.setattr(backends, "PROJECT", tmp_path / "none")
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(gpu_advice, "distribution", lambda _: Distribution.at(tmp_path))

    def installed(version, installer="pip", origin=None):
        link = f"Project-URL: {backends.WHEELS_LABEL}, https://example.org/wheels"
        (tmp_path / "METADATA").write_text(f"Version: {version}\n{link}\n")
        (tmp_path / "INSTALLER").write_text(installer)
        (tmp_path / "direct_url.json").write_text(json.dumps({"url": origin} if origin else {}))
        return gpu_advice.unused_gpu()

    return installed


def test_a_build_by_pip_is_told_to_rebuild(having, installed):
    having("nvidia-smi")
    command = "run: CMAKE_ARGS=-DGGML_CUDA=ON '/my env/python' -m pip install --force-reinstall"
    assert f"the CUDA toolkit (nvcc), then {command}" in installed("1.2")
    having("nvcc")
    assert re.search(
        r"use it, run: CMAKE_ARGS='.*/nvcc .* llama-cpp-python==1.2$", installed("1.2")
    )


def test_a_wheel_is_told_of_the_wheel_for_its_gpu(having, installed, tmp_path):
    having("rocminfo")
    assert installed("1.2+strata", "uv").endswith(
        "use it, run: uv pip install --python '/my env/python' "
        "--find-links https://example.org/wheels strata-backend-vulkan==1.2+strata"
    )
    having("nvidia-smi")
    origin = (tmp_path / "strata_server.whl").as_uri()
    assert "`make dist BACKEND=cuda`" in installed("1.2+strata", origin=origin)
    (tmp_path / "strata_backend_vulkan-1.2+strata-any.whl").touch()
    assert installed("1.2+strata", origin=origin).endswith(
        "use it, run: '/my env/python' -m pip install "
        f"--find-links {tmp_path} strata-backend-vulkan==1.2+strata"
    )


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
    python.write_text(f'#!/bin/sh\necho "$CMAKE_ARGS $HIPCXX $*" >> {log}\nexit $FAIL\n')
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
    assert "BACKEND=cuda" in gpu_advice.unused_gpu()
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


def test_wheels_at_hand_take_the_place_of_a_build(having, built, tmp_path, monkeypatch):
    pinned = f"{backends.binding_version()}+strata"

    def add_wheel(name, version=pinned):
        path = tmp_path / f"{name}-{version}-py3-none-manylinux_2_28_{platform.machine()}.whl"
        path.touch()
        return path

    add_wheel("llama_cpp_python", "0.0.1+strata")
    assert built() == ""
    binding, vulkan = add_wheel("llama_cpp_python"), add_wheel("strata_backend_vulkan")
    assert built().endswith(f"pip install {binding}\n")
    assert built() == built("rpc") == ""
    having("nvidia-smi")
    assert built("auto").endswith(f"pip install {binding} {vulkan}\n")
    assert built("vulkan") == ""
    having("nvcc")
    assert re.search(r"(?s)uninstall .*strata-backend-vulkan.*-DGGML_CUDA=ON", built("auto"))
    assert built("cpu").endswith(f"pip install {binding}\n")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_BLAS=ON")
    assert re.search("-DGGML_BLAS=ON .* --no-binary", built())


def test_make_hands_its_choice_to_a_script_that_needs_nothing_installed(tmp_path):
    dry = subprocess.run(["make", "-n", "run", "BACKEND=tpu"], cwd=ROOT, capture_output=True)
    assert b"system/backends.py .venv/backend tpu" in dry.stdout
    command = [sys.executable, "-P", "-S", backends.__file__, tmp_path / "stamp", "tpu"]
    assert b"BACKEND must be one of auto" in subprocess.run(command, capture_output=True).stderr
