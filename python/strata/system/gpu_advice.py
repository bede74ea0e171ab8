"""What to tell a user whose llama.cpp finds no GPU. The command depends on how it was installed."""

import json
import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from strata.system import backends

_BINDING = "llama-cpp-python"
_UNUSED = "only the CPU is used, though this machine has a GPU"


def unused_gpu(installed: Sequence[str] = ()) -> str | None:
    """`installed` names the GPU back ends that llama.cpp has."""
    version = distribution(_BINDING).version
    is_wheel = version.endswith(backends.WHEELS_SUFFIX) and not backends.PROJECT.exists()
    suitable = [name for name in backends.for_gpu() if name in backends.IN_WHEELS or not is_wheel]
    if not suitable or suitable[0] in installed:
        reason = f"the {' or '.join(installed)} back end finds no GPU with a working driver"
        return f"only the CPU is used, since {reason}" if installed else None
    if is_wheel:
        return _with_a_wheel([name for name in suitable if name not in installed], version)
    best = backends.detect()[0].name
    name = suitable[0] if best == "cpu" else best
    first = f"install {backends.TOOLKITS[name]}, then " if best == "cpu" else ""
    return f"{_UNUSED}; to use it, {first}run: {_from_source(name, version)}"


def _with_a_wheel(names: Sequence[str], version: str) -> str:
    place, first = _wheels_place(), ""
    at_hand = [name for name in names if backends.backend_wheel(Path(place), name, version)]
    name = (at_hand or names)[0]
    if not at_hand and not urlsplit(place).scheme:
        first = f"put the wheel of `make dist BACKEND={name}` in that command's folder, then "
    # PyPI takes no version with a `+`, so nobody's package there can answer to this.
    command = _install("--find-links", place, f"strata-backend-{name}=={version}")
    return f"{_UNUSED}; to use it, {first}run: {command}"


def _wheels_place() -> str:
    """Where Strata's wheel was installed from, if that is on record, or else was published."""
    origin = json.loads(distribution("strata-server").read_text("direct_url.json") or "{}")
    if (url := urlsplit(origin.get("url", ""))).scheme == "file" and url.path.endswith(".whl"):
        return str(Path(url2pathname(url.path)).parent)
    links = distribution(_BINDING).metadata.get_all("Project-URL", [])
    return str(dict(link.split(", ", 1) for link in links)[backends.WHEELS_LABEL])


def _from_source(name: str, version: str) -> str:
    if backends.PROJECT.exists():
        return f"make run BACKEND={name}"
    backend = backends.with_toolkit(name)
    arguments = shlex.join(backend.cmake_args if backend else [backends.SWITCHES[name]])
    variables = {"CMAKE_ARGS": arguments, **(backend.variables if backend else {})}
    settings = " ".join(f"{key}={shlex.quote(value)}" for key, value in variables.items())
    return f"{settings} {_install(*backends.REBUILD, f'{_BINDING}=={version}')}"


def _install(*arguments: str) -> str:
    # uv's environments have no pip.
    if (distribution(_BINDING).read_text("INSTALLER") or "").strip() == "uv":
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
