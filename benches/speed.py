"""Speed apart from the cache: raw prefill and decode, parallel agents, and idle neighbours."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benches import short_passes, writing
from benches.agent import BRIEF, Agent, past_round, text
from benches.results import Figures

PREFILL = "cold prefill, tokens/s"
DECODE = "decode, tokens/s"
PARALLEL = "four agents, tokens/s"
IDLE = "time beside idle conversations / alone"

GPU_SHAPES = ("35B-A3B", "35B-A3B-head", "27B", "27B-head")
SHAPES = ("thin", *GPU_SHAPES)
PARTS = ("cache", "short-passes", "trained", "gpu")

_PROMPT_TOKENS = 1024
_DECODE_TOKENS = 128
_PARALLEL_AGENTS = 4
_PARALLEL_ROUNDS = 2
_IDLE_CONVERSATIONS = 3


def raw(agent: Agent, _rounds: int) -> Figures:
    counter = agent.scene.counter
    fields = {"tools": None, "tool_choice": None, "max_tokens": _DECODE_TOKENS}
    endless = {"logit_bias": {str(token): -100 for token in counter.vocabulary.end_tokens}}
    agent.send([text("user", agent.unique(8))], fields | BRIEF)
    # In the system text, so that a template's default one is no cached prefix.
    messages = [text("system", agent.unique(_PROMPT_TOKENS)), text("user", "Tell a story.")]
    reply = agent.send(messages, fields | endless)
    return {
        PREFILL: counter.count(messages) / reply.first_token_seconds,
        DECODE: reply.tokens_per_second,
    }


def parallel(agent: Agent, _rounds: int) -> Figures:
    """Faithful loops, each read once before the clock starts, so that only batching differs."""
    team = [Agent(agent.server, agent.scene, f"{agent.name} {i}") for i in range(_PARALLEL_AGENTS)]
    openings = {member: member.branch() for member in team}

    def loop(member: Agent) -> int:
        messages, tokens = openings[member], 0
        for _ in range(_PARALLEL_ROUNDS):
            reply = member.send(messages)
            tokens += reply.written_tokens
            messages += member.answered(reply)
        return tokens

    with ThreadPoolExecutor(len(team)) as pool:
        list(pool.map(lambda member: member.send(openings[member], BRIEF), team))
        start = time.perf_counter()
        tokens = sum(pool.map(loop, team))
        return {PARALLEL: tokens / (time.perf_counter() - start)}


def idle(agent: Agent, rounds: int) -> Figures:
    """The same rounds, before and after other conversations were read and left."""

    def active_seconds() -> float:
        # The sum, since a server may pay for its neighbours once, in the first round.
        total = 0.0
        for _ in range(rounds):
            messages = [*agent.scene.opening(), *past_round("call00001", agent.unique(256))]
            total += agent.send(messages, {"max_tokens": _DECODE_TOKENS}).last_token_seconds
        return total

    # Twice, since the first branch from a prefix may cost a read that later ones do not.
    for _ in range(2):
        agent.send(agent.branch(), BRIEF)
    alone = active_seconds()
    for _ in range(_IDLE_CONVERSATIONS):
        system = text("system", agent.unique(agent.scene.context_tokens * 3 // 2))
        agent.send([system, text("user", "Wait.")], BRIEF)
    return {IDLE: active_seconds() / alone}


@dataclass(frozen=True)
class SpeedTest:
    run: Callable[[Agent, int], Figures]
    # Tests in a row that have the same model share its servers.
    model: str
    # For each of `--rounds`. A close ratio needs more.
    laps: int = 1

    @property
    def part(self) -> str:
        if self.model in GPU_SHAPES:
            return "gpu"
        return {"thin": "short-passes", "trained": "trained"}.get(self.model, "cache")


def _on_shape(shape: str) -> dict[str, SpeedTest]:
    return {
        f"{shape}-new": SpeedTest(short_passes.new_text, shape, laps=3),
        f"{shape}-cold": SpeedTest(short_passes.cold_prefill, shape),
        f"{shape}-loop": SpeedTest(short_passes.tool_loop, shape, laps=2),
    }


# `idle` comes first, while its server holds nothing else.
SPEED_TESTS = {
    "idle": SpeedTest(idle, "fixture"),
    "parallel": SpeedTest(parallel, "fixture"),
    "misses": SpeedTest(writing.misses, "fixture", laps=5),
    "raw": SpeedTest(raw, "small"),
    **_on_shape("thin"),
    "thin-preparing": SpeedTest(short_passes.preparing, "thin", laps=2),
    **{name: test for shape in GPU_SHAPES for name, test in _on_shape(shape).items()},
    "round": SpeedTest(writing.agent_round, "trained", laps=4),
    "prose": SpeedTest(writing.prose, "trained", laps=4),
    "four-agents": SpeedTest(writing.four_agents, "trained", laps=2),
}
