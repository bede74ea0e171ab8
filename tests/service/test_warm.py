"""Conversations stay warm across user turns, other agents and restarts, at a bounded cost."""

from itertools import pairwise

import pytest

from tests.support.agent import SLACK_TOKENS, Agent, filler, forgetful, narrow, results, thought
from tests.support.process import wait_for
from tests.support.protocols import system, user
from tests.support.server import serve
from tests.support.sweeps import sweep

START = [system(filler(sweep(200, 600))), user("Write the notes.")]
FULL_ATTENTION_LAYERS = {"hybrid": 1, "attention": 4, "sliding": 1}


def finished_turn(agent):
    """A tool loop and its answer, the same in every run, and the user's next message."""
    messages, _ = agent.loop(START, 3, extra={"temperature": 0})
    answer = agent.ask(messages, say=thought("All written.", "Done."))
    return [*messages, forgetful(answer.turn), user("Now the tests.")], answer


def test_the_next_user_turn_is_read_ahead(server_with, protocol):
    agent = Agent(server_with(), protocol)
    messages, answer = finished_turn(agent)
    following = agent.ask(messages)
    following.assert_floor()
    assert "All written." not in following.prompt
    assert following.body["strata"]["read_ahead_tokens"] == answer.read_ahead_tokens > 100

    unhurried = Agent(server_with(read_ahead=False), protocol)
    messages, answer = finished_turn(unhurried)
    assert answer.read_ahead_tokens == 0
    assert unhurried.ask(messages).prompt_ids == following.prompt_ids


def test_keeping_old_reasoning_needs_no_read_ahead(server_with):
    agent = Agent(server_with(old_reasoning="keep"))
    messages, answer = finished_turn(agent)
    following = agent.ask(messages)
    following.assert_floor()
    assert answer.read_ahead_tokens == 0
    assert "All written." in following.prompt


def test_six_agents_take_turns(server_with):
    agent = Agent(server_with())
    chats = [agent.loop([START[0], user(f"Task {number}.")], 1)[0] for number in range(6)]
    for messages in chats * sweep(1, 3):
        answer = agent.ask(messages)
        answer.assert_floor()
        messages += [forgetful(answer.turn), *results(answer.turn)]


def test_a_restart_loses_nothing(memory, tmp_path):
    settings = {"cache_dir": tmp_path, "cache_disk_mib": 1024}
    with serve(narrow(memory), **settings) as server:
        agent = Agent(server, salt="kept")
        looping, _ = agent.loop([START[0], user("Another task.")], 3)
        answered, _ = finished_turn(agent)
    with serve(narrow(memory), **settings) as server:
        agent = Agent(server, salt="kept")
        agent.ask(looping).assert_floor()
        agent.ask(answered).assert_floor()
        fresh = agent.ask([START[0], user("A new chat.")])
        assert fresh.cached_tokens >= agent.position(fresh, "A new chat.") - SLACK_TOKENS


def test_a_system_text_that_differs_far_in(server_with):
    agent = Agent(server_with())

    def chat(day):
        text = f"{filler(2700)}\n{day} it is. {filler(200, 1)}"
        answer = agent.ask([system(text), START[1]], max_tokens=1)
        return answer, len(answer.prompt_ids) - agent.position(answer, day)

    chat("Monday")
    second, floor = chat("Tuesday")
    assert second.read_tokens <= floor + agent.server.service.settings.checkpoint_every
    third, floor = chat("Friday")
    assert third.read_tokens <= floor + SLACK_TOKENS


def test_ram_grows_by_the_round_and_not_by_the_context(memory):
    with serve(narrow(memory)) as server:
        agent, messages, sizes = Agent(server), [system(filler(sweep(1500, 3000))), START[1]], []
        for _ in range(sweep(5, 12)):
            messages, _ = agent.loop(messages, 1)
            sizes.append(server.service.engine.stats().store.ram_bytes)
    growth = [after - before for before, after in pairwise(sizes)]
    assert max(growth) <= 1.1 * growth[0]
    assert 0 < growth[0] < sizes[0] / 2


def test_ram_stays_within_its_budget(memory):
    with serve(narrow(memory), cache_ram_mib=2) as server:
        agent, messages = Agent(server), START
        for _ in range(sweep(12, 25)):
            messages, answer = agent.loop(messages, 1)
            assert server.service.engine.stats().store.ram_bytes <= 2 * 2**20
    assert answer.cached_tokens > 0


@pytest.mark.parametrize("memory", sweep(["hybrid"], FULL_ATTENTION_LAYERS))
def test_state_is_written_when_idle_and_once(memory, tmp_path):
    with serve(narrow(memory), cache_dir=tmp_path, cache_disk_mib=1024) as server:
        agent, stats = Agent(server), server.service.engine.stats
        # Under 2,048 tokens, at which a busy server writes too.
        messages, _ = agent.loop(START, 6)
        assert stats().store.written_bytes == 0
        wait_for(lambda: stats().store.written_bytes, "the idle engine to write")
        _, answer = agent.loop(messages, sweep(8, 44))
        server.service.close()
        written = stats().store.written_bytes
    # Two KV heads of 64 half floats for keys and for values, in each layer of full attention.
    tokens = len(answer.prompt_ids) + len(answer.reply_ids)
    kv_bytes = tokens * 512 * FULL_ATTENTION_LAYERS[memory]
    # Byte 10 of a state file tells a checkpoint from a segment.
    files = [path.read_bytes() for path in tmp_path.rglob("*.state")]
    kept = sum(len(data) for data in files if data[10] == 1)
    assert kv_bytes < written <= 1.5 * kv_bytes + kept
