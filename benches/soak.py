"""`make soak`: many agents on one server, through disconnects, oversized requests, a disk that
fills and empties, and kills. It must be able to mount a tmpfs.

The agents drop their reasoning, so a prompt goes on from the last reply's ids only if that turn's
record survived. The kills end halfway, so that memory has time to show a leak.
"""

import itertools
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import httpx
import psutil

from strata.cli.supervisor import CRASH_WINDOW_SECONDS, MAX_CRASHES
from strata.settings import MIB
from tests.api.past_limits import SCHEMAS
from tests.cli.loop import ToolLoop
from tests.support.assets import scripted
from tests.support.cold import TOLERANCE, WITH_IDS, ColdModel
from tests.support.process import EXACT, ServerProcess, launch
from tests.support.protocols import CHAT, user

FLAGS = (*EXACT, "--ctx-size", 8192, "--cache-ram", 64, "--cache-disk", 128)
DISK_MIB = 256
ROUNDS = 8
COLD_SHARE = 0.2
# The last quarter's memory, as a multiple of the quarter's before it.
MAX_GROWTH = 1.1


class Soak:
    def __init__(self, server: ServerProcess, folder: Path, seconds: float) -> None:
        self._server, self._folder, self._seconds = server, folder, seconds
        self._started_at, self.is_over = time.monotonic(), threading.Event()
        self.counts: Counter[str] = Counter()
        self.sampled: list[list[dict]] = []
        # The share of the run that had passed, and the model's process's RAM.
        self.memory: list[tuple[float, int]] = []

    @property
    def progress(self) -> float:
        return (time.monotonic() - self._started_at) / self._seconds

    def converse(self, agent: int) -> None:
        rng = random.Random(agent)
        for seed in itertools.count(1_000_000 * agent):
            loop = ToolLoop(seed)
            while len(loop.replies) < ROUNDS:
                if self.is_over.is_set():
                    return
                try:
                    self._round(loop, rng)
                except httpx.TransportError:
                    self.counts["requests retried after a kill"] += 1
            if rng.random() < COLD_SHARE:
                self.sampled.append(loop.replies)

    def _round(self, loop: ToolLoop, rng: random.Random) -> None:
        http, body = self._server.http, loop.body() | WITH_IDS
        if rng.random() < 0.1:
            with http.stream("POST", CHAT.path, json=body | {"stream": True}) as stream:
                list(itertools.islice(stream.iter_lines(), rng.randint(1, 30)))
            self.counts["disconnects"] += 1
        reply = http.post(CHAT.path, json=body).raise_for_status().json()
        if loop.replies:
            last = loop.replies[-1]
            ids = last["prompt_token_ids"] + last["choices"][0]["token_ids"]
            self.counts["turns lost"] += reply["prompt_token_ids"][: len(ids)] != ids
        loop.take(reply)
        self.counts["turns"] += 1

    def send_oversized(self) -> None:
        hello = CHAT.body([user("Hello")], [])
        bodies = [hello | {"json_schema": schema} for schema, _ in SCHEMAS]
        bodies.append(CHAT.body([user(f"a{' ' * 20_000_000}a")], []))
        for body in itertools.cycle(bodies):
            if self.is_over.wait(5):
                return
            with suppress(httpx.TransportError):
                status = self._server.http.post(CHAT.path, json=body).status_code
                self.counts["oversized requests"] += 1
                self.counts["oversized requests not refused"] += status != 400

    def make_trouble(self) -> None:
        """A kill never meets a full disk: a turn that could not be written is lost by then."""
        filler, numbers = self._folder / "filler", itertools.cycle((signal.SIGKILL, signal.SIGABRT))
        pause = CRASH_WINDOW_SECONDS / (MAX_CRASHES - 1) / 3
        while not self.is_over.wait(pause):
            with suppress(OSError), filler.open("wb", buffering=0) as file:
                while not self.is_over.is_set():
                    file.write(bytes(MIB))
            self.counts["times the disk was full"] += 1
            self.is_over.wait(pause)
            filler.unlink()
            if not self.is_over.wait(pause) and self.progress < 0.5:
                self._server.working.send_signal(next(numbers))
                self.counts["kills"] += 1

    def watch_memory(self) -> None:
        while self.progress < 1 and not self.is_over.wait(1):
            with suppress(psutil.Error):
                self.memory.append((self.progress, self._server.working.memory_info().rss))

    def until_one_ends(self, *works: Callable[[], None]) -> None:
        with ThreadPoolExecutor(len(works)) as pool:
            futures = [pool.submit(work) for work in works]
            for future in futures:
                future.add_done_callback(lambda _: self.is_over.set())
        for future in futures:
            future.result()

    def memory_mib(self, start: float, end: float) -> float:
        return median(size for at, size in self.memory if start <= at < end) / MIB


@click.command(context_settings={"show_default": True})
@click.option("--minutes", type=click.FloatRange(0.5), default=20)
@click.option("--agents", type=click.IntRange(1), default=16)
def main(minutes: float, agents: int) -> None:
    """Run agents against a server in trouble. Fails if a turn is lost or memory keeps growing."""
    with ExitStack() as opened:
        folder = Path(opened.enter_context(TemporaryDirectory()))
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}m", "none", folder], check=True
        )
        opened.callback(subprocess.run, ["umount", folder])
        server = opened.enter_context(launch(scripted(), *FLAGS, cache_dir=folder / "cache"))
        soak = Soak(server, folder, 60 * minutes)
        conversations = (lambda agent=agent: soak.converse(agent) for agent in range(agents))
        soak.until_one_ends(
            soak.watch_memory, soak.make_trouble, soak.send_oversized, *conversations
        )
        status = server.stop()
    with closing(ColdModel(scripted())) as cold:
        error = max((cold.error(*replies) for replies in soak.sampled), default=0)

    quarters = [soak.memory_mib(n / 4, (n + 1) / 4) for n in range(4)]
    for name, count in sorted(soak.counts.items()):
        click.echo(f"{name}: {count}")
    click.echo(
        f"conversations read cold: {len(soak.sampled)}; largest log-probability error: {error:.4f}"
    )
    click.echo(f"median RAM by quarter, MiB: {', '.join(f'{mib:.0f}' for mib in quarters)}")
    faults = {
        "a finished turn was lost": soak.counts["turns lost"],
        "an oversized request was not refused": soak.counts["oversized requests not refused"],
        "a reply differs from a cold read": error > TOLERANCE,
        "memory keeps growing": quarters[3] > MAX_GROWTH * quarters[2],
        "the server logged an exception": "Traceback" in server.log,
        f"the server's exit status was {status}": status,
    }
    if found := [fault for fault, is_there in faults.items() if is_there]:
        raise click.ClickException("; ".join(found))


if __name__ == "__main__":
    main()
