"""What `make dist` runs: `build.py DIST TOOLCHAIN BACKEND`.

`cpu` gives Strata, and llama-cpp-python with a library for each generation of x86-64. A GPU's back
end gives a wheel that adds one library. Build trees stay in `target/dist/`, so little is repeated.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from email import message_from_string
from email.message import Message
from pathlib import Path
from tempfile import TemporaryDirectory

import backends
import toolchain

WORK = Path(__file__).resolve().parents[1] / "target/dist"
VERSION = backends.binding_version()
WHEEL_VERSION = VERSION + backends.WHEELS_SUFFIX
SOURCE = WORK / f"llama_cpp_python-{VERSION}"
LIBRARIES = "llama_cpp/lib"

OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_NATIVE=OFF",
    # A wheel holds no links, so each further name of a library would be a copy.
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",
    # These would be linked if this machine happened to have them.
    "-DGGML_RPC_RDMA=OFF",
    "-DGGML_CUDA_NCCL=OFF",
)
# Programs that use the binding without Strata would find no back end, or one in their folder.
LOADER = """

_llama_backend_init = llama_backend_init


def llama_backend_init():
    if not _lib.ggml_backend_reg_count():
        _lib.ggml_backend_load_all_from_path(os.fsencode(_base_path))
    _llama_backend_init()
"""
# By CUDA's major version: NVIDIA's wheels of what the back end calls, and their folders.
CUDA_LIBRARIES = {
    "12": {"nvidia-cuda-runtime-cu12": "cuda_runtime", "nvidia-cublas-cu12": "cublas"},
    "13": {"nvidia-cuda-runtime": "cu13", "nvidia-cublas": "cu13"},
}
# They come with the binding, the driver, or NVIDIA's wheels.
NOT_BUNDLED = "libggml-base.so", "libvulkan.so.*", "libcuda*.so.*", "libcublas*.so.*"


def run(*command: object) -> None:
    if subprocess.run([str(word) for word in command]).returncode:
        sys.exit(f"{command[0]} failed")


def fetch_source() -> None:
    with TemporaryDirectory(dir=WORK) as folder:
        archive_only = "--no-deps", "--no-binary", "llama-cpp-python"
        run("pip", "download", *archive_only, "--dest", folder, f"llama-cpp-python=={VERSION}")
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        Path(folder, SOURCE.name).rename(SOURCE)


def compile_libraries(tree: Path, targets: list[str], *options: str) -> list[Path]:
    extra = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    run("cmake", "-G", "Ninja", "-S", SOURCE, "-B", tree, *OPTIONS, *options, *extra)
    run("cmake", "--build", tree, "--target", *targets)
    return sorted(tree.rglob("lib*.so"))


def add_libraries(root: Path, libraries: list[Path], *search: str) -> None:
    (root / LIBRARIES).mkdir(parents=True)
    for library in libraries:
        copy = shutil.copy(library, root / LIBRARIES)
        run("strip", copy)
        # CMake's own search path names the build tree. This kind precedes LD_LIBRARY_PATH, which
        # may lead to another llama.cpp, or by an empty entry to the working directory.
        run("patchelf", "--force-rpath", "--set-rpath", ":".join(["$ORIGIN", *search]), copy)


def lay_out_binding(root: Path, tree: Path, dist: Path) -> Message:
    options = "-DGGML_CPU_ALL_VARIANTS=ON", "-DGGML_RPC=ON"
    libraries = compile_libraries(tree, ["llama", "mtmd"], *options)
    if backends.miscompiles_amx("-mamx-tile", "-mamx-int8"):
        print("leaving out the library for AMX, which this compiler breaks", file=sys.stderr)
        libraries = [path for path in libraries if "sapphirerapids" not in path.name]
    shutil.copytree(SOURCE / "llama_cpp", root / "llama_cpp")
    with (root / "llama_cpp/llama_cpp.py").open("a") as module:
        module.write(LOADER)
    add_libraries(root, libraries)
    metadata = message_from_string((SOURCE / "PKG-INFO").read_text("utf-8"))
    del metadata["Version"]
    metadata.set_payload("llama-cpp-python, with a library for each generation of CPU.")
    # Start-up names this place to a machine that lacks its GPU's wheel.
    metadata["Project-URL"] = f"{backends.WHEELS_LABEL}, {os.environ.get('DIST_URL') or dist}"
    return metadata


def lay_out_backend(root: Path, tree: Path, name: str) -> Message:
    backend = backends.with_toolkit(name) or sys.exit(f"{name} needs {backends.TOOLKITS[name]}")
    options = *backend.cmake_args, "-DGGML_CPU=OFF", "-DGGML_RPC=OFF"
    built = compile_libraries(tree, [f"ggml-{name}"], *options)
    metadata = Message()
    metadata["Metadata-Version"] = "2.1"
    metadata["Name"] = f"strata_backend_{name}"
    metadata["Summary"] = f"llama.cpp's {name} back end, for Strata"
    metadata["License"] = "MIT"
    metadata["Requires-Dist"] = f"llama-cpp-python=={WHEEL_VERSION}"
    folders = []
    if name == "cuda":
        found = re.search(r"CUDAToolkit.*\[v(\d+)\.(\d+)", (tree / "CMakeCache.txt").read_text())
        major, minor = found.groups()
        for package, folder in CUDA_LIBRARIES[major].items():
            metadata["Requires-Dist"] = f"{package}~={major}.{minor}"
            folders.append(f"$ORIGIN/../../nvidia/{folder}/lib")
    add_libraries(root, [path for path in built if path.name == f"libggml-{name}.so"], *folders)
    return metadata


def pack(root: Path, metadata: Message, dist: Path, not_bundled: tuple[str, ...]) -> None:
    """auditwheel adds the libraries that a system may lack, and tags the wheel for its glibc."""
    name, metadata["Version"] = metadata["Name"], WHEEL_VERSION
    about = root / f"{name}-{metadata['Version']}.dist-info"
    shutil.copytree(SOURCE / "vendor/llama.cpp/licenses", about / "licenses")
    shutil.copy(SOURCE / "vendor/llama.cpp/LICENSE", about / "licenses/LICENSE-llama.cpp")
    shutil.copy(SOURCE / "LICENSE.md", about / "licenses/LICENSE-llama-cpp-python")
    (about / "METADATA").write_text(metadata.as_string(), "utf-8")
    (about / "WHEEL").write_text(
        "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-linux_x86_64\n"
    )
    run("wheel", "pack", root, "--dest-dir", root.parent)
    for earlier in dist.glob(f"{name}-*.whl"):
        earlier.unlink()
    excluded = (f"--exclude={library}" for library in not_bundled)
    run("auditwheel", "repair", *excluded, "--wheel-dir", dist, *root.parent.glob("*.whl"))


def build_strata(dist: Path) -> None:
    """maturin tags it for the glibc that it needs."""
    for earlier in dist.glob("strata_server-*.whl"):
        earlier.unlink()
    tagged = "--release", "--strip", "--compatibility", "pypi"
    run("maturin", "build", *tagged, "--target-dir", WORK / "rust", "--out", dist)


def main(dist: Path, kind: str, backend: str) -> None:
    if backend not in ("cpu", *backends.IN_WHEELS):
        sys.exit(f"for `make dist`, BACKEND must be one of cpu, {', '.join(backends.IN_WHEELS)}")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("`make dist` builds only on and for x86-64 Linux")
    toolchain.activate(kind, backend, WORK / backend)
    if not SOURCE.exists():
        fetch_source()
    tree = WORK / backend / f"{VERSION}-{kind}"
    with TemporaryDirectory(dir=WORK) as folder:
        root = Path(folder, "root")
        if backend == "cpu":
            pack(root, lay_out_binding(root, tree, dist), dist, ())
            build_strata(dist)
        else:
            pack(root, lay_out_backend(root, tree, backend), dist, NOT_BUNDLED)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
