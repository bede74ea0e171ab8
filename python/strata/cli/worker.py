"""The model's process: `python -m strata.cli.worker PIPE LISTENER [FOLDER]`, by descriptor."""

import faulthandler
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from strata.cli.command import settings_from
from strata.cli.supervisor import Loaded
from strata.errors import StrataError
from strata.monitor import configure_logging
from strata.store.folders import FolderLock
from strata.system.signals import STOP_SIGNALS, on_stop_signals

# A busy thread keeps the GIL for this long while the engine waits. The default is a GPU's pass.
_SWITCH_SECONDS = 0.0002
_OPEN_FILES = 4096


def _abandon(_number: int, _frame: FrameType | None) -> None:
    """Until there is state to save, a signal simply abandons the start."""
    # A terminal's signal comes twice: straight, and from the outer process.
    on_stop_signals(lambda number, frame: None)
    raise KeyboardInterrupt


def _end_with(outer: Connection) -> None:
    """The pipe closes when the outer process ends, however it does."""
    with suppress(EOFError, OSError):
        outer.recv()
    os._exit(1)


def _allow_more_open_files() -> None:
    """macOS starts a process with 256, which a full queue's connections would exceed."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def main(pipe: int, listener: int, folder: int | None = None) -> None:
    for descriptor in filter(None, (pipe, listener, folder)):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(all_threads=False)
    _allow_more_open_files()
    outer = Connection(pipe)
    options = outer.recv()
    threading.Thread(None, _end_with, "strata-lifeline", (outer,), daemon=True).start()
    on_stop_signals(_abandon)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    lock = None if folder is None else FolderLock(options["cache_dir"], folder)
    serve_here(options, socket.socket(fileno=listener), lock, outer.send)


def serve_here(
    options: dict[str, Any],
    listener: socket.socket,
    folder: FolderLock | None,
    loaded: Callable[[Loaded], None] = lambda _: None,
) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    # First, since llama.cpp looks for devices as it is imported.
    configure_logging(verbose=options["verbose"])
    from strata.api.server import run

    settings = settings_from(**options)
    found = {name: getattr(settings, name) for name in ("alias", "mmproj", "spec_draft_model")}
    found["model"] = str(settings.model)
    run(settings, listener, folder, lambda stamps: loaded(Loaded(found, stamps)))


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except (KeyboardInterrupt, EOFError):
        pass
    except StrataError as error:
        sys.exit(f"Error: {error}")
