"""The client side of a workload: a coding agent's messages, and the requests that it times."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import count

from benches.client import Json, Reply, WorkloadError, tool_call
from benches.servers import Server
from benches.token_counter import Extent, TokenCounter

Messages = list[Json]

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "write_file",
            "description": "Write a file.",
            "parameters": {
                "type": "object",
                # Not in alphabetical order, so that sorting the keys changes the call.
                "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
                "required": ["path", "content"],
            },
        },
    }
]
# The part of a long context that is one open tool loop, which a template may rewrite.
LOOP_TOKENS = 4000
REPLY_TOKENS = 2048
# Enough for a first token, where nothing goes on from the reply.
BRIEF: Json = {"max_tokens": 16}
# One token each in common vocabularies.
_WORDS = "the a file line test build value error name list code run path note read main"
_TASK = "Keep short notes in notes.txt, with one call at a time."


def filler(tokens: int, seed: object) -> str:
    return " ".join(random.Random(str(seed)).choices(_WORDS.split(), k=max(1, tokens)))


def text(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def results(turn: Json, content: str) -> Messages:
    calls = turn.get("tool_calls") or [{"id": "unparsed"}]
    return [text("tool", content) | {"tool_call_id": call["id"]} for call in calls]


def past_round(id: str, result: str) -> Messages:
    """A tool round that the client brings along, which costs a read and no generation."""
    call = tool_call(id, "write_file", json.dumps({"path": "notes.txt", "content": "Started."}))
    turn = text("assistant", "") | {"reasoning_content": "Start the notes.", "tool_calls": [call]}
    return [turn, *results(turn, result)]


class Scene:
    """The texts of one context length, sized with the model's own tokenizer."""

    def __init__(self, counter: TokenCounter, context_tokens: int, floor_tokens: int) -> None:
        self.counter, self.context_tokens = counter, context_tokens
        skeleton = [text("system", "the"), text("user", _TASK), *past_round("call00000", "the")]
        room = context_tokens - counter.count(skeleton)
        self.loop_tokens = min(LOOP_TOKENS, room // 2)
        self.system = text("system", filler(room - self.loop_tokens + 2, "system"))
        self.result_tokens = floor_tokens - counter.appended(skeleton).floor_tokens + 1

    def opening(self, task: str = "") -> Messages:
        """A conversation of the full length. Different tasks share only the system text."""
        loop = past_round("call00000", filler(self.loop_tokens, task))
        return [self.system, text("user", f"{task} {_TASK}".strip()), *loop]


@dataclass(frozen=True)
class Probe:
    reply: Reply
    extent: Callable[[], Extent]


class Agent:
    """Runs one workload on one server. Every server gets the same texts and seeds."""

    def __init__(self, server: Server, scene: Scene, name: str, pause_seconds: float = 0) -> None:
        self.server, self.scene, self.name = server, scene, name
        self.pause_seconds = pause_seconds
        self.lap = 0
        self.probes: list[Probe] = []
        self.after_probe: Callable[[Probe], None] = lambda _: None
        self._numbers = count(1)
        self._seeds = random.Random(name)

    def unique(self, tokens: int) -> str:
        """Text that no cache has seen."""
        return filler(tokens, (self.name, self.lap, self.scene.context_tokens, next(self._numbers)))

    def result(self) -> str:
        return self.unique(self.scene.result_tokens)

    def branch(self) -> Messages:
        """The shared opening, and a round that makes it a conversation of its own."""
        return [*self.scene.opening(), *past_round("call00001", self.result())]

    def in_words(self) -> Json:
        """The fields that end the tool loop with an answer."""
        if not self.scene.counter.is_scripted:
            return {"tool_choice": "none"}
        return {"logit_bias": {str(self.scene.counter.vocabulary.tokenize("<tool_call>")[0]): -100}}

    def send(self, messages: Messages, fields: Json | None = None) -> Reply:
        body = {"messages": messages, "tools": TOOLS, "max_tokens": REPLY_TOKENS}
        body["seed"] = self._seeds.randrange(2**31)
        if not self.scene.counter.is_scripted:
            body["tool_choice"] = "required"
        return self.server.chat({k: v for k, v in (body | (fields or {})).items() if v is not None})

    def measure(
        self, messages: Messages, fields: Json | None = None, *, edit_of: Messages | None = None
    ) -> Reply:
        reply, counter = self.send(messages, fields), self.scene.counter
        extent = partial(counter.changed, edit_of) if edit_of else counter.appended
        self.probes.append(Probe(reply, cache(partial(extent, messages))))
        self.after_probe(self.probes[-1])
        return reply

    def answered(self, reply: Reply, replay: Callable[[Json], Json] = dict) -> Messages:
        """A reply's turn, as `replay` sends it back, and its results."""
        if self.server.parses_calls and not reply.calls:
            raise WorkloadError("the model made no call")
        turn = replay(reply.message())
        return [turn, *results(turn, self.result())]
