"""Which of llama.cpp's back ends suits this machine, and installing it.

`make` runs this file before anything is installed, so it imports only the standard library:

    DIST=FOLDER python -P python/strata/system/backends.py STAMP [BACKEND]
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

# Only a clone has it.
PROJECT = Path(__file__).parents[3] / "pyproject.toml"
_CARDS = Path("/sys/class/drm")
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_VULKAN_TOOLS = "vulkan-tools, glslc, libvulkan-dev and spirv-headers, or the Vulkan SDK"
TOOLKITS = {
    "cuda": "NVIDIA's driver and the CUDA toolkit (nvcc)",
    "rocm": "ROCm's HIP SDK (hipconfig, rocminfo)",
    "vulkan": _VULKAN_TOOLS,
    "metal": "macOS",
}
SWITCHES = {
    "cuda": "-DGGML_CUDA=ON",
    "rocm": "-DGGML_HIP=ON",
    "vulkan": "-DGGML_VULKAN=ON",
    "metal": "-DGGML_METAL=ON",
}
# pip's cache would hand back a wheel that was built for another back end.
REBUILD = "--force-reinstall", "--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python"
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
NAMES = ("auto", "cpu", "rpc", *TOOLKITS)
# The back ends for which `make dist` builds a wheel.
IN_WHEELS = ("cuda", "vulkan")
# With it, a version still satisfies the pin, and resolvers prefer it to the source archive.
WHEELS_SUFFIX = "+strata"
# In the metadata of the binding's wheel, the label of the place where the wheels are.
WHEELS_LABEL = "Strata wheels"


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
        return Backend(name, (SWITCHES[name], f"-DCMAKE_CUDA_COMPILER={nvcc}", remote))
    if name == "rocm" and (hip := _find("hipconfig", "ROCM_PATH", "/opt/rocm")):
        paths = {"HIPCXX": f"{_output(hip, '-l')}/clang", "HIP_PATH": _output(hip, "-R")}
        return Backend(name, (SWITCHES[name], remote), paths)
    if name == "vulkan" and _find("glslc", "VULKAN_SDK"):
        return Backend(name, (SWITCHES[name], remote))
    if name == "metal" and is_mac:
        return Backend(name, (SWITCHES[name], remote))
    return None


def detect() -> tuple[Backend, str | None]:
    """The best that can be built, and a line of advice if a GPU lacks its toolkit."""
    running = _drivers()
    best = next(filter(None, map(with_toolkit, [*running, "cpu"])))
    if running and best.name != running[0]:
        return best, _lacking("this machine's GPU", running[0])
    if not running and (vendor := _vendor()):
        return best, _lacking(f"the {vendor} GPU", for_gpu()[0])
    return best, None


def for_gpu() -> list[str]:
    """The back ends that could drive this machine's GPU, the best first."""
    running, vendor = _drivers(), _vendor()
    names = running or ["cuda"] * (vendor == "NVIDIA")
    return list(dict.fromkeys([*names, "vulkan"])) if names or vendor else []


def _drivers() -> list[str]:
    rocminfo = _find("rocminfo", "ROCM_PATH", "/opt/rocm")
    drivers = {
        "metal": (platform.system(), platform.machine()) == ("Darwin", "arm64"),
        "cuda": _output("nvidia-smi", "-L").startswith("GPU"),
        "rocm": bool(rocminfo and re.search(r"Name:\s+gfx", _output(rocminfo))),
        # Mesa also offers the CPU as a Vulkan device.
        "vulkan": bool(re.search("(DISCRETE|INTEGRATED)_GPU", _output("vulkaninfo", "--summary"))),
    }
    return [name for name, is_there in drivers.items() if is_there]


def _vendor() -> str | None:
    ids = {file.read_text().strip() for file in _CARDS.glob("card*/device/vendor")}
    return next((vendor for number, vendor in _VENDORS.items() if number in ids), None)


def binding_version() -> str:
    """The llama-cpp-python that this clone pins."""
    return str(re.findall(r"llama-cpp-python==([\d.]+)", PROJECT.read_text("utf-8"))[0])


def backend_wheel(folder: Path, name: str, version: str) -> Path | None:
    return next(folder.glob(f"strata_backend_{name}-{version}-*.whl"), None)


def _wheels_at_hand(wish: str, buildable: str) -> list[Path]:
    """Those of `make dist` that give what a build would. A user's own options need a build."""
    folder, version = Path(os.environ.get("DIST", "")), binding_version() + WHEELS_SUFFIX
    binding = next(folder.glob(f"llama_cpp_python-{version}-*_{platform.machine()}.whl"), None)
    if not binding or platform.system() != "Linux" or os.environ.get("CMAKE_ARGS"):
        return []
    if (name := buildable if wish == "auto" else wish) in TOOLKITS:
        return [binding, wheel] if (wheel := backend_wheel(folder, name, version)) else []
    others = (backend_wheel(folder, name, version) for name in for_gpu() if wish == "auto")
    return [binding, *filter(None, others)][:2]


def miscompiles_amx(*target: str) -> bool:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    assembly = _output(*compiler, "-O2", *target, "-S", "-o-", "-xc++", "-", given=_AMX_PROBE)
    return "ldtilecfg" in assembly and "late_entry" not in assembly


def _lacking(gpu: str, name: str) -> str:
    return f"to use {gpu} with {name}, install {TOOLKITS[name]}, and run `make run` again"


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
    """Install llama.cpp unless `stamp` names that build. Without a wish, the last one holds."""
    last_wish, _, built = (stamp.read_text() if stamp.exists() else "auto").partition("\n")
    is_asked, wish = bool(wish), wish.lower() or last_wish
    if wish not in NAMES:
        sys.exit(f"BACKEND must be one of {', '.join(NAMES)}")
    backend, advice = detect() if wish == "auto" else (with_toolkit(wish), None)
    # A driver can be missing for a while, as after an update.
    if wish == "auto" and not is_asked and (before := built.partition(" ")[0]) in TOOLKITS:
        is_step_down = backend is None or backend.name in ("cpu", "vulkan")
        backend = (with_toolkit(before) if is_step_down else None) or backend
    wheels = _wheels_at_hand(wish, backend.name if backend else "")
    if advice and len(wheels) < 2:
        print(advice, file=sys.stderr)
    if wheels:
        wanted = " ".join(["wheels", *(f"{one.name} {one.stat().st_mtime}" for one in wheels)])
        if wanted != built:
            _begin(stamp, wish, built)
            # pip would keep another build of the same version.
            if not (_pip("uninstall", "--yes", "llama-cpp-python") and _pip("install", *wheels)):
                sys.exit(f"cannot install the wheels in {wheels[0].parent}")
        stamp.write_text(f"{wish}\n{wanted}")
        return
    if backend is None:
        sys.exit(f"BACKEND={wish} needs {TOOLKITS[wish]}")
    requirement = f"llama-cpp-python=={binding_version()}"
    wanted = f"{backend.name} {requirement}"
    if miscompiles_amx("-march=native"):
        backend = replace(backend, cmake_args=backend.cmake_args + _WITHOUT_AMX)
        wanted += " without AMX"
    if _WITHOUT_METAL in backend.cmake_args:
        wanted += " without Metal"
    # The first plain build comes with Strata's other dependencies.
    if wanted != built and (built or backend.cmake_args):
        _begin(stamp, wish, built)
        _build(backend, requirement)
    stamp.write_text(f"{wish}\n{wanted}")


def _begin(stamp: Path, wish: str, built: str) -> None:
    stamp.write_text(f"{wish}\nunfinished")
    if "strata_backend_" in built or built == "unfinished":
        _pip("uninstall", "--yes", "--quiet", *(f"strata-backend-{name}" for name in IN_WHEELS))


def _pip(*arguments: str | Path, **variables: str) -> bool:
    command = [sys.executable, "-m", "pip", *arguments]
    return subprocess.run(command, env=os.environ | variables).returncode == 0


def _build(backend: Backend, requirement: str) -> None:
    print(f"building llama.cpp for {backend.name}, which takes a while", file=sys.stderr)
    arguments = f"{shlex.join(backend.cmake_args)} {os.environ.get('CMAKE_ARGS', '')}".strip()
    if not _pip("install", *REBUILD, requirement, CMAKE_ARGS=arguments, **backend.variables):
        needs = f"it needs {TOOLKITS[backend.name]}; " if backend.name in TOOLKITS else ""
        sys.exit(f"the build for {backend.name} failed: {needs}BACKEND=cpu builds without a GPU")


if __name__ == "__main__":
    install(Path(sys.argv[1]), *sys.argv[2:3])
