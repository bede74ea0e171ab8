"""The compiler and the libraries that a wheel is built with.

A wheel needs a glibc as new as the one that it was linked against. So where `micromamba` is
installed, the compiler is conda-forge's, with glibc 2.28: NumPy's wheels need that anyway.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_COMPILER = ("gxx_impl_linux-64=14", "sysroot_linux-64=2.28")
_TOOLKITS = {
    "cpu": (),
    # Of one release of the SDK. A newer glslang writes shaders that the optimiser refuses.
    "vulkan": (
        "shaderc=2026.2",
        "glslang=16.3",
        "spirv-tools=2026.2",
        "spirv-headers=1.4.350",
        "libvulkan-headers=1.4.341",
        "libvulkan-loader=1.4.341",
    ),
    "cuda": (
        "cuda-version=12.9",
        "cuda-nvcc-impl",
        "cuda-cudart-dev",
        "cuda-driver-dev",
        "libcublas-dev",
    ),
}
# Old systems lack a new libstdc++, so each library gets its own. That copy must not meet another,
# such as the one that a GPU's driver loads.
_OWN_RUNTIME = {
    "CXXFLAGS": "-fno-gnu-unique",
    "LDFLAGS": "-static-libstdc++ -Wl,--exclude-libs,ALL -Wl,-Bsymbolic",
}


def activate(kind: str, backend: str, folder: Path) -> None:
    """Set this process's variables. `kind` is `conda`, or `system`, which changes nothing."""
    if kind == "system":
        return
    if kind != "conda" or not shutil.which("micromamba"):
        sys.exit("TOOLCHAIN must be system, or conda, which needs micromamba")
    prefix = folder / "conda"
    packages, stamp = [*_COMPILER, *_TOOLKITS[backend]], prefix / "packages"
    if not stamp.exists() or stamp.read_text().split() != packages:
        # The build trees go too, since CMake remembers what the old tools could do.
        shutil.rmtree(folder, ignore_errors=True)
        create = "micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge"
        subprocess.run([*create, "--prefix", prefix, *packages], check=True)
        stamp.write_text(" ".join(packages))
    programs = prefix / "bin"
    os.environ.update(
        _OWN_RUNTIME,
        PATH=f"{programs}:{os.environ['PATH']}",
        CC=f"{programs}/x86_64-conda-linux-gnu-gcc",
        CXX=f"{programs}/x86_64-conda-linux-gnu-g++",
        CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=f"{programs}/x86_64-conda-linux-gnu-gcc",
        CUDAHOSTCXX=f"{programs}/x86_64-conda-linux-gnu-g++",
        CMAKE_PREFIX_PATH=f"{prefix}:{prefix}/targets/x86_64-linux",
        AUDITWHEEL_LD_LIBRARY_PATH=f"{prefix}/lib",
    )
