"""llama-server, to compare replies with."""

import shutil
import socket
from contextlib import contextmanager

from tests.support.assets import CACHE
from tests.support.process import ServerProcess, wait_for
from tests.support.programs import program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def llama_server(model, *flags):
    binary, port = (
        shutil.which(CACHE / "llama/bin/llama-server") or program("llama-server"),
        free_port(),
    )
    peer = ServerProcess(
        [binary, "-m", model, *flags, "--offline", "--host", "127.0.0.1", "--port", port]
    )
    try:
        peer.url = peer.http.base_url = f"http://127.0.0.1:{port}"
        peer.wait_for_log("listening on")
        wait_for(lambda: peer.http.get("/health").is_success, "llama-server")
        yield peer
    finally:
        peer.kill()
