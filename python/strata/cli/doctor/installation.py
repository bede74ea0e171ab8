"""What can be checked without a model, and without the network."""

import platform
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryFile

from strata import __version__
from strata.cli.doctor.output import conclude, show
from strata.errors import StartupError
from strata.settings import MIB


def check_installation(cache_dir: Path, rpc_servers: Sequence[str]) -> None:
    show("strata", f"{__version__} on Python {platform.python_version()}, {platform.platform()}")
    checks: dict[str, Callable[[], list[str]]] = {
        "llama.cpp": _llama_cpp,
        "server": _server,
        "devices": lambda: _devices(rpc_servers),
        "cache folder": lambda: _cache_folder(cache_dir),
    }
    faults = []
    for name, check in checks.items():
        try:
            for line in check():
                show(name, line)
        except (ImportError, OSError, RuntimeError, StartupError) as error:
            show(name, f"FAILED: {error}")
            faults.append(f"{name}: {error}")
    conclude(faults, "the installation works; `strata doctor MODEL` also checks a model")


def _llama_cpp() -> list[str]:
    from strata.llama import CPU_VARIANT
    from strata.llama.binding import build

    return [f"{build()}, {CPU_VARIANT} kernels" if CPU_VARIANT else build()]


def _server() -> list[str]:
    import strata.api.server  # noqa: F401

    return ["its libraries and its Rust core load"]


def _devices(rpc_servers: Sequence[str]) -> list[str]:
    from strata.cli.devices import device_lines

    return device_lines(rpc_servers)


def _cache_folder(path: Path) -> list[str]:
    # The server would make the folder, but a check should leave nothing.
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    try:
        TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise StartupError(f"cannot write to {path}: {error.strerror}; see --cache-dir") from error
    return [f"{path} ({shutil.disk_usage(nearest).free // MIB:,} MiB free)"]
