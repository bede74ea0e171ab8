"""`make soak`: many agents on three models with room for two, through disconnects, oversized
requests, a disk that fills and empties, and kills. It must be able to mount a tmpfs.

The agents drop their reasoning, so a prompt goes on from the last reply's ids only if that turn's
record survived. The kills end halfway, so that memory has time to show a leak.
"""

import itertools
import random
import shutil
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
from tests.support.assets import CACHE, scripted
from tests.support.cold import TOLERANCE, WITH_IDS, ColdModel
from tests.support.process import EXACT, ServerProcess, launch
from tests.support.protocols import CHAT, RESPONSES, user

FLAGS = (*EXACT, "--ctx-size", 8192, "--cache-ram", 64, "--cache-disk", 128)
LOG = CACHE / "soak.log"
DISK_MIB = 256
ROUNDS = 8
COLD_SHARE = 0.2
# The last quarter's memory, as a multiple of the quarter's before it.
MAX_GROWTH = 1.1
# The agents share the first three. The last never has a conversation.
*KEYS, STRANGER = "ann", "bob", "cy", "eve"


def _key(name: str) -> dict[str, str]:
    return {"x-api-key": name}


class Soak:
    def __init__(self, server: ServerProcess, folder: Path, seconds: float) -> None:
        listing = server.http.get("/v1/models", headers=_key(STRANGER)).json()
        self._models = [model["id"] for model in listing["data"]]
        self._last_body: dict | None = None
        self.processes: set[psutil.Process] = set()
        self._server, self._folder, self._seconds = server, folder, seconds
        self._started_at, self.is_over = time.monotonic(), threading.Event()
        self.counts: Counter[str] = Counter()
        self.sampled: list[list[dict]] = []
        # The share of the run that had passed, and the RAM of all the server's processes.
        self.memory: list[tuple[float, int]] = []

    @property
    def progress(self) -> float:
        return (time.monotonic() - self._started_at) / self._seconds

    def converse(self, agent: int) -> None:
        rng = random.Random(agent)
        for seed in itertools.count(1_000_000 * agent):
            loop, key = ToolLoop(seed), rng.choice(KEYS)
            loop.model = rng.choice(self._models)
            while len(loop.replies) < ROUNDS:
                if self.is_over.is_set():
                    return
                try:
                    self._round(loop, _key(key), rng)
                except httpx.HTTPError as error:
                    self._note_retry(error)
            if rng.random() < COLD_SHARE:
                self.sampled.append(loop.replies)

    def _note_retry(self, error: httpx.HTTPError) -> None:
        if isinstance(error, httpx.HTTPStatusError) and "process" not in error.response.text:
            raise RuntimeError(error.response.text) from error
        self.counts["requests retried after a kill"] += 1

    def _round(self, loop: ToolLoop, key: dict[str, str], rng: random.Random) -> None:
        http, body = self._server.http, loop.body() | WITH_IDS
        if rng.random() < 0.1:
            streamed = body | {"stream": True}
            with http.stream("POST", CHAT.path, json=streamed, headers=key) as stream:
                list(itertools.islice(stream.iter_lines(), rng.randint(1, 30)))
            self.counts["disconnects"] += 1
        reply = http.post(CHAT.path, json=body, headers=key).raise_for_status().json()
        self._last_body = body
        if loop.replies:
            last = loop.replies[-1]
            ids = last["prompt_token_ids"] + last["choices"][0]["token_ids"]
            self.counts["turns lost"] += reply["prompt_token_ids"][: len(ids)] != ids
        loop.take(reply)
        self.counts["turns"] += 1

    def look_for_leaks(self) -> None:
        """With a key of its own, at what the other keys have just done."""
        while not self.is_over.wait(10):
            try:
                self.counts["leaks between keys"] += bool(self._last_body) and self._finds_a_leak()
                self.counts["looks for a leak"] += 1
            except httpx.HTTPError as error:
                self._note_retry(error)

    def _finds_a_leak(self) -> bool:
        def sent(method: str, path: str, key: str, body: dict | None = None) -> httpx.Response:
            response = self._server.http.request(method, path, json=body, headers=_key(key))
            return response if response.status_code == 404 else response.raise_for_status()

        body = self._last_body | {"strata_checkpoint": False, "max_tokens": 1}
        report = sent("POST", CHAT.path, STRANGER, body).json()["strata"]
        note = RESPONSES.body([user("A note.")], [], max_tokens=16)
        note |= {"model": body["model"], "store": True}
        stored = f"{RESPONSES.path}/{sent('POST', RESPONSES.path, KEYS[0], note).json()['id']}"
        is_hidden = all(sent(m, stored, STRANGER).status_code == 404 for m in ("GET", "DELETE"))
        self.counts["deletions"] += sent("DELETE", stored, KEYS[0]).is_success
        rows = sent("GET", "/strata/requests", STRANGER).json()["requests"]
        sees_others = any(row["reply_tokens"] > 1 for row in rows)
        return report["cached_tokens"] or report["match"] != "none" or sees_others or not is_hidden

    def send_oversized(self) -> None:
        hello = CHAT.body([user("Hello")], [])
        bodies = [hello | {"json_schema": schema} for schema, _ in SCHEMAS]
        bodies.append(CHAT.body([user(f"a{' ' * 20_000_000}a")], []))
        for body in itertools.cycle(bodies):
            if self.is_over.wait(5):
                return
            body["model"] = random.choice(self._models)
            try:
                response = self._server.http.post(CHAT.path, json=body, headers=_key(STRANGER))
                if response.status_code != 400:
                    response.raise_for_status()
                    self.counts["oversized requests not refused"] += 1
                self.counts["oversized requests"] += 1
            except httpx.HTTPError as error:
                self._note_retry(error)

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
                with suppress(psutil.Error):
                    largest = max(self._workers(), key=lambda one: one.memory_info().rss)
                    largest.send_signal(next(numbers))
                    self.counts["kills"] += 1

    def watch_memory(self) -> None:
        while self.progress < 1 and not self.is_over.wait(1):
            with suppress(psutil.Error):
                self.processes.update(workers := self._workers())
                every = [psutil.Process(self._server.pid), *workers]
                self.memory.append((self.progress, sum(one.memory_info().rss for one in every)))

    def _workers(self) -> list[psutil.Process]:
        return psutil.Process(self._server.pid).children()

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
@click.option("--models", type=click.IntRange(1), default=3, help="With one there is no router.")
def main(minutes: float, agents: int, models: int) -> None:
    """Run agents against a server in trouble. Fails if a turn is lost or memory keeps growing."""
    with ExitStack() as opened:
        folder = Path(opened.enter_context(TemporaryDirectory()))
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}m", "none", folder], check=True
        )
        opened.callback(subprocess.run, ["umount", folder])
        copies = Path(opened.enter_context(TemporaryDirectory()))
        files = [shutil.copyfile(scripted(), copies / f"model-{n}.gguf") for n in range(models)]
        flags = *FLAGS, "--models-max", 2, "--api-key", ",".join([*KEYS, STRANGER])
        server = opened.enter_context(launch(*files, *flags, cache_dir=folder / "cache"))
        opened.callback(lambda: LOG.write_text(server.log))
        soak = Soak(server, folder, 60 * minutes)
        conversations = (lambda agent=agent: soak.converse(agent) for agent in range(agents))
        others = soak.watch_memory, soak.make_trouble, soak.send_oversized, soak.look_for_leaks
        soak.until_one_ends(*others, *conversations)
        status = server.stop()
    with closing(ColdModel(scripted())) as cold:
        error = max((cold.error(*replies) for replies in soak.sampled), default=0)

    quarters = [soak.memory_mib(n / 4, (n + 1) / 4) for n in range(4)]
    for name, count in sorted(soak.counts.items()):
        click.echo(f"{name}: {count}")
    click.echo(
        f"conversations read cold: {len(soak.sampled)}; largest log-probability error: {error:.4f}"
    )
    click.echo(f"workers: {len(soak.processes)}")
    click.echo(f"median RAM by quarter, MiB: {', '.join(f'{mib:.0f}' for mib in quarters)}")
    faults = {
        "a finished turn was lost": soak.counts["turns lost"],
        "an oversized request was not refused": soak.counts["oversized requests not refused"],
        "a key saw another's data": soak.counts["leaks between keys"],
        "a worker was left behind": any(process.is_running() for process in soak.processes),
        "a reply differs from a cold read": error > TOLERANCE,
        "memory keeps growing": quarters[3] > MAX_GROWTH * quarters[2],
        f"the server logged an exception: see {LOG}": "Traceback" in server.log,
        f"the server's exit status was {status}": status,
    }
    if found := [fault for fault, is_there in faults.items() if is_there]:
        raise click.ClickException("; ".join(found))


if __name__ == "__main__":
    main()
