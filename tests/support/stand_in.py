"""A device that is not host memory, without a GPU: ggml's RPC back end, served on loopback.

It is built as a plug-in for the installed llama.cpp, and says nothing of speed.
"""

import os
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import llama_cpp

from tests.support.assets import CACHE, llama_cpp_source, once
from tests.support.process import ServerProcess, wait_for

LIBRARIES = Path(llama_cpp.__file__).parent / "lib"
PLUG_IN = "libggml-rpc.so"


@dataclass
class StandIn:
    address: str
    variables: dict[str, str]
    server: ServerProcess


def _build(folder):
    source = llama_cpp_source()
    rpc = [source / f"ggml/src/ggml-rpc/{name}.cpp" for name in ("ggml-rpc", "log", "transport")]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-DNDEBUG", "-pthread"]
    compiler += [f"-I{source}/ggml/include", f"-I{source}/ggml/src", f"-L{LIBRARIES}"]
    folder.mkdir()
    # The server looks for a wheel's back ends beside itself.
    for variant in LIBRARIES.glob("libggml-cpu-*.so"):
        (folder / variant.name).symlink_to(variant)
    for output, words in {
        PLUG_IN: ["-shared", "-fPIC", "-DGGML_BACKEND_DL", *rpc],
        "server": [source / "tools/rpc/rpc-server.cpp", "-lggml"],
    }.items():
        linking = ["-lggml-base", f"-Wl,-rpath,{LIBRARIES}", "-o", folder / output]
        subprocess.run([*compiler, *words, *linking], check=True)


@contextmanager
def stand_in():
    """It serves one process at a time."""
    folder = once(CACHE / f"rpc-{version('llama-cpp-python')}", _build)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"GGML_BACKEND_PATH": str(folder / PLUG_IN)}
    command = [folder / "server", "-H", "127.0.0.1", "-p", port, "-d", "CPU", "-t", 1]
    server = ServerProcess(command, variables | {"LD_LIBRARY_PATH": str(LIBRARIES)})

    def is_listening():
        assert server.process.poll() is None, server.log
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_listening, "the RPC server")
        yield StandIn(f"127.0.0.1:{port}", variables, server)
    finally:
        server.kill()
