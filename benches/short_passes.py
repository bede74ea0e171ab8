"""What a server spends outside llama.cpp, on the models of `shapes.py`.

New text is the model's thinking under a `cache_salt` of its own, so that nothing can be drafted
from an earlier lap. No request has a seed, as none from an agent does.
"""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from weakref import WeakKeyDictionary

from benches.agent import BRIEF, Agent, Messages, text
from benches.client import Json, Reply, WorkloadError
from benches.results import Figures
from benches.servers import Server
from benches.shapes import PAYLOAD

CONTEXT_TOKENS = 30_000
PREPARED_TOKENS = 100_000
_COLD_TOKENS = 8192
_NEW_TOKENS = 128
_AGENTS = 4
# Qwen3.5's model card, for coding.
_CARD: Json = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0, "seed": None}

NEW_TEXT, FOUR, TOP_K_0 = "new text", "new text, four replies", ", `top_k` 0"
ROUND, COPY = f"a tool round at {CONTEXT_TOKENS:,} tokens, in s", "that round's copy"
COLD = f"a cold prefill of {_COLD_TOKENS:,} tokens"
PREPARING = f"a reply's speed while {PREPARED_TOKENS:,} tokens are prepared, in %"
OWN_TIME, REUSED = ": Strata's own time a pass, in ms", ": passes that reuse their graph, in %"

_loops: WeakKeyDictionary[Server, Messages] = WeakKeyDictionary()


def _counted(agent: Agent, name: str, measure: Callable[[], float]) -> Figures:
    """With what Strata's metrics say of the passes meanwhile."""
    before = agent.server.metrics()
    figures = {name: measure()}
    grown = {key: value - before[key] for key, value in agent.server.metrics().items()}
    if passes := grown.get("decode_passes"):
        name = name.removesuffix(", in s")
        figures[name + OWN_TIME] = 1000 * grown["between_passes_seconds"] / passes
        figures[name + REUSED] = 100 * grown["passes_reused"] / grown["passes"]
    return figures


def _think(agent: Agent, topic: str, sampling: Json) -> Reply:
    fields = _CARD | sampling | {"tools": None, "max_tokens": _NEW_TOKENS, "cache_salt": topic}
    return agent.send([text("user", topic)], fields)


def new_text(agent: Agent, _rounds: int) -> Figures:
    def one(sampling: Json) -> float:
        return _think(agent, agent.unique(16), sampling).tokens_per_second

    def four(sampling: Json) -> float:
        topics = [agent.unique(16) for _ in range(_AGENTS)]
        with ThreadPoolExecutor(_AGENTS) as pool:
            start = time.perf_counter()
            replies = list(pool.map(lambda topic: _think(agent, topic, sampling), topics))
            return sum(reply.written_tokens for reply in replies) / (time.perf_counter() - start)

    agent.send([text("user", agent.unique(16))], BRIEF)
    return (
        _counted(agent, NEW_TEXT, lambda: one({}))
        | _counted(agent, NEW_TEXT + TOP_K_0, lambda: one({"top_k": 0}))
        | _counted(agent, FOUR, lambda: four({}))
        | _counted(agent, FOUR + TOP_K_0, lambda: four({"top_k": 0}))
    )


def tool_loop(agent: Agent, _rounds: int) -> Figures:
    """Each lap is one more round of a client that changes nothing. Its call repeats the last."""
    if agent.server not in _loops:
        opening = agent.branch()
        _loops[agent.server] = opening + agent.answered(agent.send(opening, _CARD))
    messages, replies = _loops[agent.server], []

    def one_round() -> float:
        replies.append(agent.send(messages, _CARD))
        return replies[0].last_token_seconds

    figures = _counted(agent, ROUND, one_round)
    [reply] = replies
    messages += agent.answered(reply)
    return figures | {COPY: PAYLOAD / (reply.last_token_seconds - reply.thought_seconds)}


def cold_prefill(agent: Agent, _rounds: int) -> Figures:
    messages = [text("system", agent.unique(_COLD_TOKENS)), text("user", "Go.")]
    reply = agent.send(messages, {"tools": None, "max_tokens": 2})
    return {COLD: agent.scene.counter.count(messages) / reply.first_token_seconds}


def preparing(agent: Agent, _rounds: int) -> Figures:
    """Long conversations are counted without a pause: that is all of preparing, and no prefill."""
    pieces = PREPARED_TOKENS // 500
    turns = [text(("user", "assistant")[n % 2], agent.unique(500)) for n in range(pieces + 1)]
    body, done = json.dumps({"model": "bench", "messages": turns}).encode(), Event()

    def prepare() -> None:
        while not done.is_set():
            salt = b'{"cache_salt": "%f",' % time.perf_counter()
            if not agent.server.client.post("/v1/messages/count_tokens", salt + body[1:]):
                raise WorkloadError("it does not count tokens")

    alone = _think(agent, agent.unique(16), {}).tokens_per_second
    with ThreadPoolExecutor(1) as pool:
        prepared = pool.submit(prepare)
        try:
            beside = _think(agent, agent.unique(16), {}).tokens_per_second
        finally:
            done.set()
        prepared.result()
    return {PREPARING: 100 * beside / alone}
