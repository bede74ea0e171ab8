"""Which of llama.cpp's back ends suits this machine, and building it.

`make` runs this file before anything is installed, so it imports only the standard library:

    python -P python/strata/system/backends.py STAMP [auto|cpu|cuda|rocm|vulkan|metal|rpc]
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

_CARDS = Path("/sys/class/drm")
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_VULKAN_TOOLS = "vulkan-tools, glslc, libvulkan-dev and spirv-headers, or the Vulkan SDK"
_TOOLKITS = {
    "cuda": "NVIDIA's driver and the CUDA toolkit (nvcc)",
    "rocm": "ROCm's HIP SDK (hipconfig, rocminfo)",
    "vulkan": _VULKAN_TOOLS,
    "metal": "macOS",
}
# llama.cpp fills a table and loads it as AMX's set-up. Some GCCs, such as 12.2, think that only its
# first bytes are read and drop the rest, so that a quantised model dies of an illegal instruction.
_AMX_PROBE = """
#ifdef __AMX_INT8__
#include <immintrin.h>
extern int late_entry;
void load() { int table[16] = {1}; table[8] = late_entry; _tile_loadconfig(table); }
#endif
"""
_WITHOUT_AMX = ("-DCMAKE_C_FLAGS=-mno-amx-int8", "-DCMAKE_CXX_FLAGS=-mno-amx-int8")
# llama-cpp-python forces Metal on, whatever is given with -D. CMake runs this file after that.
_WITHOUT_METAL = (
    f"-DCMAKE_PROJECT_ggml_INCLUDE={Path(__file__).resolve().with_name('no_metal.cmake')}"
)
NAMES = ("auto", "cpu", "rpc", *_TOOLKITS)


@dataclass(frozen=True)
class Backend:
    name: str
    cmake_args: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


def with_toolkit(name: str) -> Backend | None:
    """None if the toolkit is not installed."""
    is_mac = platform.system() == "Darwin"
    remote = "-DGGML_RPC=ON"
    if name in ("cpu", "rpc"):
        return Backend(name, (remote,) * (name == "rpc") + (_WITHOUT_METAL,) * is_mac)
    if name == "cuda" and (nvcc := _find("nvcc", "CUDA_HOME", "/usr/local/cuda", "/opt/cuda")):
        return Backend(name, ("-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}", remote))
    if name == "rocm" and (hip := _find("hipconfig", "ROCM_PATH", "/opt/rocm")):
        paths = {"HIPCXX": f"{_output(hip, '-l')}/clang", "HIP_PATH": _output(hip, "-R")}
        return Backend(name, ("-DGGML_HIP=ON", remote), paths)
    if name == "vulkan" and _find("glslc", "VULKAN_SDK"):
        return Backend(name, ("-DGGML_VULKAN=ON", remote))
    if name == "metal" and is_mac:
        return Backend(name, ("-DGGML_METAL=ON", remote))
    return None


def detect(cards: Path = _CARDS) -> tuple[Backend, str | None]:
    """The best that can be built, and a line of advice if a GPU lacks its toolkit."""
    rocminfo = _find("rocminfo", "ROCM_PATH", "/opt/rocm")
    drivers = {
        "metal": (platform.system(), platform.machine()) == ("Darwin", "arm64"),
        "cuda": _output("nvidia-smi", "-L").startswith("GPU"),
        "rocm": bool(rocminfo and re.search(r"Name:\s+gfx", _output(rocminfo))),
        # Mesa also offers the CPU as a Vulkan device.
        "vulkan": bool(re.search("(DISCRETE|INTEGRATED)_GPU", _output("vulkaninfo", "--summary"))),
    }
    running = [name for name, is_there in drivers.items() if is_there]
    best = next(filter(None, map(with_toolkit, [*running, "cpu"])))
    if running and best.name != running[0]:
        return best, _lacking("this machine's GPU", running[0])
    vendors = {_VENDORS.get(file.read_text().strip()) for file in cards.glob("card*/device/vendor")}
    if not running and (vendor := next((v for v in _VENDORS.values() if v in vendors), None)):
        return best, _lacking(f"the {vendor} GPU", "cuda" if vendor == "NVIDIA" else "vulkan")
    return best, None


def unused_gpu() -> str | None:
    """For a llama.cpp that finds no GPU: what to do, if the machine has one."""
    best, advice = detect()
    if best.name == "cpu":
        return advice
    arguments = shlex.join(best.cmake_args)
    return (
        f"llama.cpp finds no GPU, though this machine has one: `make run BACKEND={best.name}` "
        f'builds for it, as does reinstalling llama-cpp-python with CMAKE_ARGS="{arguments}"'
    )


def _miscompiles_amx() -> bool:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    assembly = _output(
        *compiler, "-O2", "-march=native", "-S", "-o-", "-xc++", "-", given=_AMX_PROBE
    )
    return "ldtilecfg" in assembly and "late_entry" not in assembly


def _lacking(gpu: str, name: str) -> str:
    return f"to use {gpu} with {name}, install {_TOOLKITS[name]}, and run `make run` again"


def _find(program: str, variable: str, *homes: str) -> str | None:
    folders = [str(Path(home, "bin")) for home in (os.environ.get(variable), *homes) if home]
    return shutil.which(program) or shutil.which(program, path=os.pathsep.join(folders))


def _output(*command: str, given: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=given.encode(), capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def install(stamp: Path, wish: str = "") -> None:
    """Build llama.cpp unless `stamp` names that build. Without a wish, the last one holds."""
    last_wish, _, built = (stamp.read_text() if stamp.exists() else "auto").partition("\n")
    is_asked, wish = bool(wish), wish.lower() or last_wish
    if wish not in NAMES:
        sys.exit(f"BACKEND must be one of {', '.join(NAMES)}")
    backend, advice = detect() if wish == "auto" else (with_toolkit(wish), None)
    if backend is None:
        sys.exit(f"BACKEND={wish} needs {_TOOLKITS[wish]}")
    # A driver can be missing for a while, as after an update.
    if wish == "auto" and not is_asked and (before := built.partition(" ")[0]) in _TOOLKITS:
        is_step_down = backend.name in ("cpu", "vulkan")
        backend = (with_toolkit(before) if is_step_down else None) or backend
    if advice:
        print(advice, file=sys.stderr)
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8")
    requirement = re.findall(r"llama-cpp-python==[\d.]+", project)[0]
    wanted = f"{backend.name} {requirement}"
    if _miscompiles_amx():
        backend = replace(backend, cmake_args=backend.cmake_args + _WITHOUT_AMX)
        wanted += " without AMX"
    if _WITHOUT_METAL in backend.cmake_args:
        wanted += " without Metal"
    # The first plain build comes with Strata's other dependencies.
    if wanted != built and (built or backend.cmake_args):
        stamp.write_text(f"{wish}\nunfinished")
        _build(backend, requirement)
    stamp.write_text(f"{wish}\n{wanted}")


def _build(backend: Backend, requirement: str) -> None:
    print(f"building llama.cpp for {backend.name}, which takes a while", file=sys.stderr)
    arguments = f"{shlex.join(backend.cmake_args)} {os.environ.get('CMAKE_ARGS', '')}".strip()
    # pip's cache would hand back a wheel that was built for another back end.
    options = "--force-reinstall", "--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python"
    command = [sys.executable, "-m", "pip", "install", *options, requirement]
    variables = os.environ | backend.variables | {"CMAKE_ARGS": arguments}
    if subprocess.run(command, env=variables).returncode:
        needs = f"it needs {_TOOLKITS[backend.name]}; " if backend.name in _TOOLKITS else ""
        sys.exit(f"the build for {backend.name} failed: {needs}BACKEND=cpu builds without a GPU")


if __name__ == "__main__":
    install(Path(sys.argv[1]), *sys.argv[2:3])
