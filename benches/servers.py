"""The servers under test: how each is started, and what can be seen of it from outside."""

import json
import os
import re
import resource
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from threading import Event, Thread

import psutil

from benches.client import Client, Json, Reply, WorkloadError
from tests.support.process import STRATA, ServerProcess, wait_for

OTHER_MODEL = "other"

_BLOCK_BYTES = 512
_POLL_SECONDS = 0.2
_IDLE_CPU_SECONDS = 0.02


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What every local server gets alike."""

    model: Path
    ctx_size: int
    threads: int
    scratch: Path


@dataclass
class Usage:
    peak_memory_bytes: int | None = None
    written_bytes: int | None = None


class Server:
    """A server that someone else runs, known only by its URL."""

    parses_calls = True

    def __init__(self, name: str, url: str, api_key: str | None = None, model: str = "") -> None:
        self.name, self.url, self.description = name, url, url
        self.client = Client(url, api_key)
        self._model = model

    def chat(self, body: Json) -> Reply:
        return self.client.chat({"model": self._model or self._first_model()} | body)

    def metrics(self) -> dict[str, float]:
        """Strata's counters that have no label. Another server has none."""
        page = self.client.get("/metrics")
        found = re.findall(r"^strata_(\w+)_total (\S+)", page.text if page else "", re.M)
        return {name: float(value) for name, value in found}

    def pause(self, seconds: float) -> None:
        """The user reads an answer."""
        time.sleep(seconds)

    def restart(self) -> None:
        raise WorkloadError("a server given by URL cannot be restarted")

    @contextmanager
    def running_alone(self) -> Iterator[Usage]:
        """This server's turn. The usage is filled in when it ends."""
        yield Usage()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Within its turn, while something else is timed."""
        yield

    def close(self) -> None:
        self.client.close()

    def _first_model(self) -> str:
        listing = self.client.get("/v1/models")
        if listing is None:
            raise WorkloadError(f"{self.description} does not answer /v1/models")
        self._model = listing.json()["data"][0]["id"]
        return self._model


class LocalServer(Server):
    """A child process. It is frozen outside its turns, so that it takes no time from another."""

    def __init__(self, name: str, command: list[object], env: dict[str, str] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        super().__init__(name, f"http://127.0.0.1:{port}", model="bench")
        self._command = [*command, "--host", "127.0.0.1", "--port", port]
        self._env = env or {}
        words = [word.name if isinstance(word, Path) else str(word) for word in command]
        self.description = " ".join([*(f"{k}={v}" for k, v in self._env.items()), *words])
        self._child: ServerProcess | None = None
        # By earlier processes of this server.
        self._written_bytes = 0

    def pause(self, seconds: float) -> None:
        """Waiting on would change nothing once the process is idle, so the pause ends there."""
        deadline, used = time.monotonic() + seconds, self._cpu_seconds()
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            before, used = used, self._cpu_seconds()
            if used - before < _IDLE_CPU_SECONDS:
                return

    def restart(self) -> None:
        # A process that has ended has no counters, but its parent is told the total.
        blocks = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock
        self._started.stop()
        blocks = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock - blocks
        self._written_bytes += blocks * _BLOCK_BYTES
        self._start()

    @contextmanager
    def running_alone(self) -> Iterator[Usage]:
        if self._child is None or self._child.process.poll() is not None:
            self._start()
        self._process.resume()
        # Work that fell due while it was frozen belongs to no workload.
        self.pause(60)
        usage, done, written = Usage(), Event(), self._total_written_bytes()
        watcher = Thread(target=self._watch_memory, args=(usage, done), daemon=True)
        watcher.start()
        try:
            yield usage
        finally:
            done.set()
            watcher.join()
            with suppress(psutil.Error):
                if written is not None:
                    usage.written_bytes = (self._total_written_bytes() or 0) - written
                self._process.suspend()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.suspend()
        try:
            yield
        finally:
            self._process.resume()

    def close(self) -> None:
        super().close()
        if self._child is not None:
            # A frozen child would not notice that its parent is gone.
            with suppress(psutil.Error):
                self._process.resume()
            self._child.kill()

    @property
    def _started(self) -> ServerProcess:
        assert self._child is not None
        return self._child

    @property
    def _process(self) -> psutil.Process:
        return self._started.working

    def _start(self) -> None:
        child = self._child = ServerProcess(self._command, self._env)
        wait_for(lambda: self._ready() or child.process.poll() is not None, f"{self.name} to start")
        if child.process.poll() is not None:
            child.kill()
            raise WorkloadError(f"it did not start: {child.log[-300:].strip()}")

    def _ready(self) -> bool:
        time.sleep(0.05)
        return self.client.get("/v1/models") is not None

    def _cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system

    def _total_written_bytes(self) -> int | None:
        # macOS has no such counter.
        counters = getattr(self._process, "io_counters", None)
        return self._written_bytes + counters().write_bytes if counters else None

    def _watch_memory(self, usage: Usage, done: Event) -> None:
        while True:
            # It is gone for a moment during a restart.
            with suppress(psutil.Error):
                resident = self._process.memory_info().rss
                usage.peak_memory_bytes = max(usage.peak_memory_bytes or 0, resident)
            if done.wait(_POLL_SECONDS):
                return


class StrataServer(LocalServer):
    def __init__(self, name: str, launch: Launch, *flags: str, **env: str) -> None:
        self._cache_dir = Path(mkdtemp(dir=launch.scratch))
        command: list[object] = [Path(STRATA[0]), *STRATA[1:], "serve", launch.model]
        command += ["--ctx-size", launch.ctx_size, "--threads", launch.threads, *flags]
        super().__init__(name, command, env)
        self._command += ["--cache-dir", self._cache_dir]

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._cache_dir)


class LlamaServer(LocalServer):
    """On its defaults: four slots in one unified cache, checkpoints, and a prompt cache in RAM."""

    def __init__(self, name: str, launch: Launch, path: Path, *flags: str) -> None:
        command: list[object] = [path, "--model", launch.model, "--ctx-size", launch.ctx_size]
        command += ["--threads", launch.threads, "--offline", *flags]
        super().__init__(name, command)


class RouterServer(LocalServer):
    """Two copies of the model, and room for one. Its processes come and go, so none is frozen."""

    def __init__(self, name: str, launch: Launch, llama_server: Path | None = None) -> None:
        self._folder = folder = Path(mkdtemp(dir=launch.scratch))
        (models := folder / "models").mkdir()
        (models / "bench.gguf").symlink_to(launch.model)
        shutil.copyfile(launch.model, models / f"{OTHER_MODEL}.gguf")
        own = [Path(STRATA[0]), *STRATA[1:], "serve", "--cache-dir", folder / "cache"]
        command: list[object] = [llama_server, "--offline"] if llama_server else own
        command += ["--models-dir", models, "--models-max", 1]
        command += ["--ctx-size", launch.ctx_size, "--threads", launch.threads]
        super().__init__(name, command)

    @contextmanager
    def running_alone(self) -> Iterator[Usage]:
        if self._child is None:
            self._start()
        yield Usage()

    def frozen(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        # llama-server's instances would outlive a kill.
        if self._child is not None:
            self._child.stop()
        super().close()
        shutil.rmtree(self._folder)


class PythonServer(LocalServer):
    """llama-cpp-python's own, which leaves thinking and calls in the text and sends no usage."""

    parses_calls = False

    def __init__(self, name: str, launch: Launch) -> None:
        options = {
            "n_ctx": launch.ctx_size,
            "n_threads": launch.threads,
            "n_threads_batch": launch.threads,
            "n_gpu_layers": -1,
            "flash_attn": True,
            # The default computes logits for every token of a prompt.
            "logits_all": False,
        }
        command: list[object] = [Path(sys.executable), "-m", "llama_cpp.server"]
        command += ["--model", launch.model, *(f"--{k}={v}" for k, v in options.items())]
        super().__init__(name, command)

    def chat(self, body: Json) -> Reply:
        start = len(self._started.log)
        reply = super().chat(body | {"messages": [_calls_as_text(m) for m in body["messages"]]})
        found = re.search(r"prompt eval time = .* / +(\d+) tokens", self._started.log[start:])
        reply.read_tokens = int(found[1]) if found else None
        return reply


def _calls_as_text(message: Json) -> Json:
    """That server hands arguments to the template as a string, on which Qwen3.5's raises."""
    calls = "".join(json.dumps(call["function"]) for call in message.get("tool_calls", ()))
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": message["content"] + calls}


def default_threads() -> int:
    """Physical cores, of those that this process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or 1, usable or 1)
