"""What agents' clients do to a conversation. Each workload times `rounds` requests or more."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benches.agent import BRIEF, Agent, Messages, text
from benches.client import Json, WorkloadError
from benches.servers import OTHER_MODEL
from benches.token_counter import arguments_of

AGENTS = 6
# Of the scripted model's 100 tokens of thinking.
THINKING_BUDGET_TOKENS = 75


@dataclass(frozen=True)
class Workload:
    title: str
    run: Callable[[Agent, int], None]
    # It only appends, to a conversation that is still live.
    appends: bool = False
    # The servers take so many turns. A close ratio needs more.
    laps: int = 1


def drop_reasoning(turn: Json) -> Json:
    kept = {key: value for key, value in turn.items() if key != "reasoning_content"}
    # For a server that leaves the thinking in the text.
    return kept | {"content": turn["content"].rpartition("</think>")[2]}


def _with_calls(turn: Json, change: Callable[[Json], Json]) -> Json:
    if "tool_calls" not in turn:
        raise WorkloadError("the server does not parse calls")
    return turn | {"tool_calls": [change(call) for call in turn["tool_calls"]]}


def _with_arguments(turn: Json, change: Callable[[Json], str]) -> Json:
    def changed(call: Json) -> Json:
        return call | {"function": call["function"] | {"arguments": change(arguments_of(call))}}

    return _with_calls(turn, changed)


def sort_keys(turn: Json) -> Json:
    return _with_arguments(turn, partial(json.dumps, sort_keys=True))


def rename_ids(turn: Json) -> Json:
    # Nine letters and digits, the one form that every template accepts.
    return _with_calls(turn, lambda call: call | {"id": secrets.token_hex(5)[:9]})


def edit_call(turn: Json) -> Json:
    return _with_arguments(turn, lambda arguments: json.dumps(arguments | {"path": "other.txt"}))


def _unless_last(number: int, rounds: int) -> Json:
    return BRIEF if number == rounds - 1 else {}


def tool_loop(
    agent: Agent,
    rounds: int,
    replay: Callable[[Json], Json] = dict,
    between: Callable[[Agent], object] = lambda _: None,
) -> None:
    # A later lap must not find its first turn cached.
    messages = agent.branch() if agent.lap else agent.scene.opening()
    reply = agent.send(messages)
    for number in range(rounds):
        messages = [*messages, *agent.answered(reply, replay)]
        between(agent)
        reply = agent.measure(messages, _unless_last(number, rounds))


def _title_and_sub_agent(agent: Agent) -> None:
    title = [text("system", "Give this conversation a title."), text("user", agent.unique(100))]
    agent.send(title, BRIEF | {"tools": None, "tool_choice": None})
    agent.send([agent.scene.system, text("user", agent.unique(100))], BRIEF)


def _round_on_the_other_model(agent: Agent) -> None:
    """It takes this model's place. Its agent's whole reply is not timed."""
    messages = [text("system", agent.unique(500)), text("user", agent.unique(100))]
    agent.send(messages, {"model": OTHER_MODEL})


def six_agents(agent: Agent, rounds: int) -> None:
    histories = [agent.branch() for _ in range(AGENTS)]
    replies = [agent.send(messages) for messages in histories]
    laps = -(-rounds // AGENTS)
    for lap in range(laps):
        for i in range(AGENTS):
            histories[i] = [*histories[i], *agent.answered(replies[i])]
            replies[i] = agent.measure(histories[i], _unless_last(lap, laps))


# The next two make some templates rewrite the open loop. A rewritten loop stays cached, so each
# round starts with a loop of its own.


def next_turn(agent: Agent, rounds: int, *, paused: bool) -> None:
    for _ in range(rounds):
        messages = agent.scene.opening(agent.unique(8))
        answer = agent.send(messages, agent.in_words()).message()
        if paused:
            agent.server.pause(agent.pause_seconds)
        agent.measure([*messages, answer, text("user", agent.result())], BRIEF)


def reminder(agent: Agent, rounds: int) -> None:
    note = text("user", "<system-reminder>The todo list is empty.</system-reminder>")
    for _ in range(rounds):
        messages = agent.scene.opening(agent.unique(8))
        agent.measure([*messages, *agent.answered(agent.send(messages)), note], BRIEF)


def changed_system(agent: Agent, rounds: int) -> None:
    """New conversations whose system text differs near its end, as a date or a folder does."""
    before, words = agent.scene.opening(), agent.scene.system["content"].split()
    agent.send(before, BRIEF)
    at = len(words) - min(1000, len(words) // 4)
    for _ in range(rounds):
        system = text("system", " ".join([*words[:at], "Today", agent.unique(8), *words[at:]]))
        changed = [system, before[1]]
        agent.measure(changed, BRIEF, edit_of=before)
        before = changed


def retry(agent: Agent, rounds: int) -> None:
    messages = agent.branch()
    agent.send(messages)
    for _ in range(rounds):
        agent.measure(messages, BRIEF, edit_of=messages)


def late_edit(agent: Agent, rounds: int) -> None:
    """Each round shortens the result before the newest turn, as clients do to save context."""
    messages = agent.branch()
    reply = agent.send(messages)
    for number in range(rounds):
        cleared = messages[-1] | {"content": f"[cleared {agent.unique(8)}]"}
        before, messages = messages, [*messages[:-1], cleared, *agent.answered(reply)]
        reply = agent.measure(messages, _unless_last(number, rounds), edit_of=before)


def budget_then_edit(agent: Agent, rounds: int) -> None:
    budget = {"reasoning_budget_tokens": THINKING_BUDGET_TOKENS}
    messages: Messages = agent.scene.opening()
    reply = agent.send(messages, budget)
    for number in range(rounds):
        faithful = [*messages, *agent.answered(reply)]
        messages = [*messages, *agent.answered(reply, edit_call)]
        reply = agent.measure(messages, budget | _unless_last(number, rounds), edit_of=faithful)


# In running order: those that leave the shared opening in every cache come first.
WORKLOADS = {
    "faithful": Workload("a client that changes nothing", tool_loop, appends=True, laps=3),
    "reasoning-dropped": Workload(
        "the reasoning is dropped", partial(tool_loop, replay=drop_reasoning), appends=True, laps=3
    ),
    "keys-sorted": Workload(
        "the arguments' keys are sorted", partial(tool_loop, replay=sort_keys), appends=True
    ),
    "ids-renamed": Workload(
        "the ids are renamed", partial(tool_loop, replay=rename_ids), appends=True
    ),
    "budget-then-edit": Workload("a call is edited after a wrap-up", budget_then_edit),
    "retry": Workload("a retry", retry),
    "late-edit": Workload("an earlier result is edited", late_edit),
    "six-agents": Workload("six agents take turns", six_agents),
    "side-requests": Workload(
        "side requests come between rounds", partial(tool_loop, between=_title_and_sub_agent)
    ),
    "restart": Workload(
        "after a restart", partial(tool_loop, between=lambda agent: agent.server.restart())
    ),
    "swap": Workload(
        "after a swap of models", partial(tool_loop, between=_round_on_the_other_model), laps=2
    ),
    "reminder": Workload("a reminder comes with the result", reminder, appends=True),
    "next-turn": Workload("the next user turn, at once", partial(next_turn, paused=False)),
    "next-turn-paused": Workload(
        "the next user turn, after a pause", partial(next_turn, paused=True)
    ),
    "changed-system": Workload("the system text changes", changed_system),
}
