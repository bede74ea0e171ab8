"""The server of `strata launch`: `python -m strata.cli.background FOLDER OFFSET WORDS...`.

It is `strata serve WORDS...`, detached from the terminal. It stops when none is left of the
processes in the folder's list of agents, from the offset on.

A launch holds the folder's gate while it joins that list, and until a server has the port. The
server holds the gate from its decision to stop until it is gone. So no agent joins a server that is
stopping, and no two servers start.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import click
import filelock
import psutil

from strata.cli import main
from strata.cli.recipes import own_folder
from strata.system.signals import IS_POSIX

_GATE, _AGENTS, _LOG = "gate", "agents", "server.log"
_POLL_SECONDS = 0.1
_CONNECT_TIMEOUT_SECONDS = 2
# As the agent's child, the server would be killed along with that one's process tree.
_DETACH = "import subprocess, sys; print(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid)"


def join(host: str, port: int, prepare: Callable[[], Sequence[str]]) -> Callable[[], None] | None:
    """Have a server on the port for as long as this process lives.

    If it must be started, `prepare` gives its words, and the result shows its log's new lines.
    """
    folder = own_folder(f"port-{port}")
    gate = filelock.FileLock(folder / _GATE)
    try:
        held = gate.acquire(timeout=1)
    except filelock.Timeout:
        click.echo("Waiting for another launch's server to start or stop.", err=True)
        held = gate.acquire()
    with held:
        with (folder / _AGENTS).open("a") as agents:
            offset = agents.tell()
            print(os.getpid(), file=agents)
        if _is_listening(host, port):
            return None
        show_log = _start(folder, [str(offset), *prepare()])
        while not _is_listening(host, port):
            show_log()
            time.sleep(_POLL_SECONDS)
        return show_log


def _is_listening(host: str, port: int) -> bool:
    with suppress(OSError, UnicodeError):
        socket.create_connection((host, port), _CONNECT_TIMEOUT_SECONDS).close()
        return True
    return False


def _start(folder: Path, words: Sequence[str]) -> Callable[[], None]:
    path, shown_bytes = folder / _LOG, 0
    server = [sys.executable, "-P", "-m", __name__, str(folder), *words]
    with path.open("wb") as log:
        pid = subprocess.check_output(
            [sys.executable, "-ISc", _DETACH, *server],
            stdin=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    click.echo(f"Starting a server, which logs to {path}", err=True)

    def show_log() -> None:
        nonlocal shown_bytes
        is_running = _living([], [pid])
        new = path.read_bytes()[shown_bytes:]
        shown_bytes += len(new)
        click.echo(new, nl=False, err=True)
        if not is_running:
            raise click.ClickException("the server did not start")

    return show_log


def _living(known: list[psutil.Process], pids: Iterable[bytes]) -> list[psutil.Process]:
    """A `Process` is not fooled when its id is given to another."""
    processes, living = list(known), []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def _stop_after_the_agents(folder: Path, offset: int) -> None:
    agents: list[psutil.Process] = []
    with (folder / _AGENTS).open("rb") as pids:
        pids.seek(offset)
        while True:
            while agents := _living(agents, pids):
                time.sleep(_POLL_SECONDS)
            with filelock.FileLock(folder / _GATE):
                if not (agents := _living(agents, pids)):
                    # On Windows, `kill` would end the process before it has saved its state.
                    if IS_POSIX:
                        os.kill(os.getpid(), signal.SIGTERM)
                    else:
                        signal.raise_signal(signal.SIGTERM)
                    threading.Event().wait()


if __name__ == "__main__":
    watched = Path(sys.argv[1]), int(sys.argv[2])
    threading.Thread(None, _stop_after_the_agents, "strata-agents", watched, daemon=True).start()
    main(["serve", *sys.argv[3:]], "strata")
