"""The model's process: `python -m strata.cli.worker PIPE LISTENER [FOLDER]`, by descriptor."""

import faulthandler
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType

from strata.errors import StrataError
from strata.signals import STOP_SIGNALS, on_stop_signals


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
    for descriptor in filter(None, (pipe, listener, folder)):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(all_threads=False)
    outer = Connection(pipe)
    options = outer.recv()
    threading.Thread(None, _end_with, "strata-lifeline", (outer,), daemon=True).start()
    on_stop_signals(_abandon)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    from strata.api.server import run
    from strata.cli.flags import settings_from
    from strata.monitor import configure_logging
    from strata.store.folders import FolderLock

    configure_logging()
    settings = settings_from(**options)
    lock = None if folder is None else FolderLock(settings.cache_dir, folder)
    found = {"model": str(settings.model), "alias": settings.alias}
    run(settings, socket.socket(fileno=listener), lock, lambda: outer.send(found))


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except (KeyboardInterrupt, EOFError):
        pass
    except StrataError as error:
        sys.exit(f"Error: {error}")
