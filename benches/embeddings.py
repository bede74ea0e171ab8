"""`python -m benches.embeddings`: embedding through OpenAI's SDK, beside llama-server.

The texts are cut from Python's own documentation, anew for each lap.
"""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import click
import numpy as np
from openai import OpenAI

from benches.__main__ import BUILT_LLAMA_SERVER
from benches.results import Figure
from benches.servers import Launch, LlamaServer, Server, StrataServer, default_threads
from strata.models import resolve
from tests.support.assets import CACHE, MINILM

WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
# Clients at once, requests, inputs in each, and words in each of those.
WORKLOADS = {
    "Batches of 64 sentences": (1, 2, 64, 16),
    "Batches of 16 passages": (1, 1, 16, 160),
    "One sentence at a time": (1, 48, 1, 16),
    "The same from four clients": (4, 96, 1, 16),
}


def _run(server: Server, clients: int, requests: list[list[str]]) -> tuple[float, np.ndarray]:
    """Tokens a second, and the embeddings."""
    with (
        OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0) as client,
        ThreadPoolExecutor(clients) as threads,
    ):
        client.embeddings.create(model="any", input="A first request opens the connection.")
        started_at = time.perf_counter()
        replies = [*threads.map(lambda r: client.embeddings.create(model="any", input=r), requests)]
        seconds = time.perf_counter() - started_at
    vectors = np.array([entry.embedding for reply in replies for entry in reply.data])
    return sum(reply.usage.prompt_tokens for reply in replies) / seconds, vectors


@click.command(context_settings={"show_default": True})
@click.option(
    "--llama-server", type=click.Path(exists=True, path_type=Path), default=BUILT_LLAMA_SERVER
)
@click.option("--laps", type=click.IntRange(1), default=5)
@click.option("--model", default=MINILM)
def main(llama_server: Path, laps: int, model: str) -> None:
    speeds: defaultdict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    least_cosine, rng = 1.0, np.random.default_rng(0)
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        path, threads = resolve(model, CACHE).path, default_threads()
        launch = Launch(model=path, ctx_size=512, threads=threads, scratch=Path(scratch))
        peer = launch, llama_server.absolute(), "--embeddings"
        servers = [
            StrataServer("strata", launch),
            LlamaServer("llama-server", *peer),
            LlamaServer("llama-server -np 16", *peer, "-np", "16", "--kv-unified"),
        ]
        for server in servers:
            stack.enter_context(closing(server))
        for lap in range(laps):
            work, vectors = {}, []
            for name, (clients, count, inputs, words) in WORKLOADS.items():
                starts = rng.integers(len(WORDS) - words, size=(count, inputs))
                work[name] = clients, [[" ".join(WORDS[s : s + words]) for s in r] for r in starts]
            for server in servers[:: -1 if lap % 2 else 1]:
                with server.running_alone():
                    runs = {name: _run(server, *given) for name, given in work.items()}
                for name, (speed, _) in runs.items():
                    speeds[name, server.name][lap] = speed
                vectors.append(np.concatenate([rows for _, rows in runs.values()]))
            cosines = ((one * other).sum(1).min() for one in vectors for other in vectors)
            least_cosine = min(least_cosine, *cosines)
    for name in WORKLOADS:
        own, *peers = (Figure(name, s.name, speeds[name, s.name]) for s in servers)
        best = min(peers, key=own.over)
        ratio = own.spread_over(best)
        click.echo(f"| {name} | {own.value:,.0f} | {best.value:,.0f} | `{best.server}` | {ratio} |")
    click.echo(f"The least cosine between two servers' embeddings of a text: {least_cosine:.6f}")


if __name__ == "__main__":
    main()
