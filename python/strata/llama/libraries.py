"""Loading llama.cpp's back ends, from its own folder only.

A build from source has them linked in. A wheel has a library for each GPU back end and for each
generation of CPU, and llama.cpp, left alone, would look for those in the working directory.
"""

import os
import re

from llama_cpp import llama_cpp

from strata.errors import StartupError
from strata.llama import ggml
from strata.llama.log import Transcript

_FOLDER = llama_cpp._base_path


def gpu_backends() -> list[str]:
    """Those that are installed, whether or not they have found a device."""
    files = {"cuda": "cuda", "rocm": "hip", "vulkan": "vulkan"}
    return [name for name, file in files.items() if any(_FOLDER.glob(f"*ggml-{file}.*"))]


def _load() -> str | None:
    with Transcript() as said:
        if not ggml.backend_count():
            ggml.load_backends(os.fsencode(_FOLDER))
    if not ggml.backend_named(b"CPU"):
        raise StartupError(f"{_FOLDER} has no library for this CPU: install llama-cpp-python again")
    llama_cpp.llama_backend_init()
    found = re.search(r"loaded CPU backend from .*ggml-cpu-([\w.]+)\.\w+", "\n".join(said.lines))
    return found[1] if found else None


# The generation whose library was chosen, such as `haswell`. A build from source has no choice.
CPU_VARIANT = _load()
