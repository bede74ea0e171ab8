"""Many agents on a quarter of the RAM that their state needs, with clients that hang up."""

import json
import logging
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from tests.support.agent import Agent, filler, forgetful, narrow, results
from tests.support.cold import TOLERANCE, WITH_IDS, ColdModel
from tests.support.protocols import CHAT, Turn, system, user
from tests.support.server import serve
from tests.support.sweeps import sweep

AGENTS, ROUNDS = sweep((6, 6), (16, 20))
# A quarter of the KV and one checkpoint of each conversation.
RAM_MIB = sweep({"hybrid": 1}, {"hybrid": 4, "attention": 11, "sliding": 4})
LONG_TOKENS = sweep(1500, 3000)


def complete(agent, messages, **extra):
    """`Agent.ask` waits for an idle server, which this one never is."""
    response = agent.server.http.post(CHAT.path, json=agent.body(messages, extra=WITH_IDS | extra))
    assert response.status_code == 200, response.text
    return CHAT.parse(response.json())


def hang_up(agent, messages, chunks, **extra):
    """Leave after that many chunks. Returns the text so far."""
    body, text = agent.body(messages, extra={"stream": True} | extra), ""
    with agent.server.http.stream("POST", CHAT.path, json=body) as response:
        for line in filter(None, response.iter_lines()):
            if (chunks := chunks - 1) < 0 or line.endswith("[DONE]"):
                break
            text += (
                json.loads(line.removeprefix("data:"))["choices"][0]["delta"].get("content") or ""
            )
    return text


def work(agent, seed, rounds, messages):
    rng, bodies = random.Random(seed), []
    for _ in range(rounds):
        if rng.random() < 0.2:
            hang_up(agent, messages, rng.randint(0, 12))
        reply = complete(agent, messages)
        bodies.append(reply.body)
        messages += [forgetful(reply.turn), *results(reply.turn)]
    return bodies


def resend_a_long_read(agent, protocol=CHAT):
    """How often a token was evaluated that only this prompt has, many times."""
    server, messages = agent.server, [user("Count:" + " window" * LONG_TOKENS)]
    [token] = server.tokenize(" window")
    before = server.decoded_by_id[token]
    body = protocol.body(messages, []) | {"cache_salt": agent.salt}
    with server.http.stream("POST", protocol.path, json=body | {"stream": True}):
        while server.decoded_by_id[token] - before < LONG_TOKENS // 3:
            time.sleep(0.002)
    assert server.http.post(protocol.path, json=body).status_code == 200
    return server.decoded_by_id[token] - before


def go_on_from_a_cut_answer(agent):
    start = [system(filler(100)), user("Say something.")]
    whole = complete(agent, start, max_tokens=1)
    text = hang_up(agent, start, 16, **agent.answer_in_words())
    reply = complete(agent, [*start, Turn(text), user("Go on.")])
    prompt = agent.server.text_of(reply.body["prompt_token_ids"])
    assert text.strip()
    assert f"{text.strip()}<|im_end|>\n<|im_start|>user\nGo on." in prompt
    assert reply.cached_tokens >= whole.prompt_tokens


def test_a_long_read_survives_a_disconnect(server_with, protocol):
    server = server_with()
    settings = server.service.settings
    server.slow_decode(0.02)
    assert resend_a_long_read(Agent(server), protocol) <= LONG_TOKENS + settings.batch_size
    server.slow_decode(0)


@pytest.mark.parametrize("memory", RAM_MIB)
def test_many_agents(memory, caplog):
    model = narrow(memory, think_tokens=6, call_tokens=6)
    settings = {"cache_ram_mib": RAM_MIB[memory], "cache_disk_mib": 1024, "old_reasoning": "keep"}
    chats = [[system(filler(200, number)), user("Go.")] for number in range(AGENTS)]
    with serve(model, **settings) as server, ThreadPoolExecutor(AGENTS + 2) as pool:
        agent = Agent(server)

        def half(seed):
            return [
                pool.submit(work, agent, f"{seed} {n}", ROUNDS // 2, chat)
                for n, chat in enumerate(chats)
            ]

        first = [future.result() for future in half(0)]
        warm_bytes = resident_bytes()
        running = half(1)
        resent, cut = (
            pool.submit(resend_a_long_read, agent),
            pool.submit(go_on_from_a_cut_answer, agent),
        )
        second = [future.result() for future in running]
        cut.result()
        assert resent.result() <= LONG_TOKENS + server.service.settings.batch_size
        server.wait_idle()
        store = server.service.engine.stats().store
        assert store.ram_bytes <= RAM_MIB[memory] * 2**20
        assert store.written_bytes > 0
        # This includes the replies that the test keeps, with their ids and log-probabilities.
        assert resident_bytes() - warm_bytes < 64 * 2**20
    assert [r for r in caplog.records if r.levelno >= logging.ERROR] == []
    with closing(ColdModel(model)) as cold:
        assert max(cold.error(*a, *b) for a, b in zip(first, second, strict=True)) < TOLERANCE


def resident_bytes():
    return psutil.Process().memory_info().rss
