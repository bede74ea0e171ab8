"""Starting a model's process, and how it ended."""

import faulthandler
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

from strata.errors import StrataError

# A busy thread keeps the GIL for this long while the engine waits. The default is a GPU's pass.
_SWITCH_SECONDS = 0.0002
_OPEN_FILES = 4096
# The exit status of a process whose model's file has changed, which is no failure.
FILE_CHANGED = 75
_HINTS = {
    "SIGKILL": ", as when the system runs out of memory",
    "SIGILL": ": llama.cpp may have been built for another processor",
}


def start_child(
    module: str, descriptors: Sequence[int], *, start_new_session: bool = False
) -> subprocess.Popen[bytes]:
    """The module gets the descriptors' numbers as its arguments."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, descriptors)],
        pass_fds=descriptors,
        # Or llama.cpp attaches a debugger to itself when it aborts, which can take minutes.
        env={"GGML_NO_BACKTRACE": "1", **os.environ},
        start_new_session=start_new_session,
    )


def run_as_child(main: Callable[..., None]) -> None:
    """The other side of `start_child`: `main` gets those descriptors."""
    descriptors = [int(word) for word in sys.argv[1:]]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(all_threads=False)
    try:
        main(*descriptors)
    except (KeyboardInterrupt, EOFError):
        pass
    except StrataError as error:
        sys.exit(f"Error: {error}")


def prepare_to_serve() -> None:
    """For any process that takes requests."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    if sys.platform == "win32":
        return
    import resource

    # macOS starts a process with 256, which a full queue's connections would exceed.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def fate(status: int) -> str:
    if status == 0:
        return "was ended by SIGTERM or a like signal, as when memory runs low"
    if status == FILE_CHANGED:
        return "ended, since a file of the model has changed"
    if status > 0:
        return f"ended with status {status}"
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"was ended by {name}{_HINTS.get(name, '')}"
