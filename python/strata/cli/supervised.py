"""The model's process: `python -m strata.cli.supervised PIPE LISTENER [FOLDER]`, by descriptor."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from strata.cli.command import as_found, settings_from
from strata.cli.supervisor import Loaded
from strata.monitor import Monitor, configure_logging
from strata.store.folders import FolderLock
from strata.system.children import prepare_to_serve, run_as_child
from strata.system.signals import STOP_SIGNALS, on_stop_signals

log = logging.getLogger("strata")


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


def main(pipe: int, listener: int, folder: int | None = None) -> None:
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
    prepare_to_serve()
    # First, since llama.cpp looks for devices as it is imported.
    configure_logging(verbose=options["verbose"])
    from strata.api.server import loaded_server

    settings = settings_from(**options)
    with loaded_server(settings, Monitor(model=settings.alias), folder, listener) as server:
        loaded(Loaded(as_found(settings), server.model_files.stamps))
        if not server.should_exit:
            server.run()
    log.info("stopped")


if __name__ == "__main__":
    run_as_child(main)
