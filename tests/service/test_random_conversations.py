"""Random conversations, forks, edits and evictions: right ids, right logits, honest counts."""

import ctypes
import json
import random
from contextlib import closing
from dataclasses import dataclass, replace

import jinja2
import llama_cpp
import pytest

from strata.settings import Settings
from tests.support.agent import TOOLS, Agent, filler, forgetful, narrow, results, with_arguments
from tests.support.assets import template_path
from tests.support.cold import TOLERANCE, WITH_IDS, ColdModel
from tests.support.protocols import CHAT, Turn, system, user
from tests.support.server import serve
from tests.support.sweeps import full_only, sweep

STEPS = sweep(16, 45)
MAX_MESSAGES = 14


@dataclass(frozen=True)
class Line:
    """A conversation as the client sends it, and with the reasoning that the model should see."""

    sent: tuple
    seen: tuple

    def plus(self, *messages):
        return Line(self.sent + messages, self.seen + messages)

    def changed(self, index, change):
        return Line(
            *((*m[:index], change(m[index]), *m[index + 1 :]) for m in (self.sent, self.seen))
        )


def reference_text(messages):
    """Qwen3.5's template over the whole conversation, with nothing of Strata in between."""
    body = CHAT.body(messages, TOOLS)
    for message in body["messages"]:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = json.dumps
    template = environment.from_string(template_path("Qwen3.5-4B").read_text())
    return template.render(body, add_generation_prompt=True)


def edit(rng, line):
    index = rng.choice([i for i, m in enumerate(line.sent) if not isinstance(m, Turn)])
    text = filler(rng.randint(1, 40), rng.random())
    line = line.changed(index, lambda message: replace(message, text=text))
    # A later turn has only the reasoning that the client sends.
    return Line(line.sent, (*line.seen[:index], *line.sent[index:]))


def next_line(rng, lines):
    if not lines or rng.random() < 0.1:
        start = (system(filler(150, rng.randint(0, 1))), user(filler(20, rng.random())))
        return Line(start, start)
    line = lines[-1] if rng.random() < 0.5 else rng.choice(lines)
    last_turn = max(i for i, message in enumerate(line.sent) if isinstance(message, Turn))
    move = rng.random()
    if move < 0.15:
        return edit(rng, line)
    if move < 0.25 and line.sent[last_turn].calls:
        path = f"edited{rng.randint(0, 10**6)}"
        return line.changed(last_turn, lambda turn: with_arguments(turn, path=path))
    if move < 0.35 or len(line.sent) > MAX_MESSAGES:
        return Line(line.sent[:last_turn], line.seen[:last_turn])
    return line


def worst_error(memory, seed, **settings):
    rng, model = random.Random(seed), narrow(memory, think_tokens=8, call_tokens=8)
    settings |= {
        "cache_ram_mib": sweep(2, 6),
        "checkpoint_every": 128,
        "live_ckpt_min": 4,
        "parallel": 2,
    }
    lines, worst, reused = [], 0.0, 0
    with serve(model, **settings) as server, closing(ColdModel(model)) as cold:
        agent = Agent(server)
        for step in range(STEPS):
            line = next_line(rng, lines)
            extra = (
                WITH_IDS | {"seed": step} | (agent.answer_in_words() if rng.random() < 0.3 else {})
            )
            answer = agent.ask(line.sent, extra=extra)
            assert answer.prompt == reference_text(line.seen)
            assert answer.body["prompt_token_ids"] == answer.prompt_ids
            assert len(answer.prompt_ids) < 2000
            worst = max(worst, cold.error(answer.body))
            reused += answer.cached_tokens
            turn, text = answer.turn, filler(rng.randint(1, 150), rng.random())
            sent = forgetful(turn) if rng.random() < 0.7 else turn
            line = Line((*line.sent, sent), (*line.seen, turn))
            lines.append(line.plus(*(results(turn, text) or [user(text)])))
        store = server.service.engine.stats().store
        drafted = sum(ending.accepted_tokens for ending in server.monitor.endings.values())
    # RAM ran short: with a disk the state went there, and without one it was lost.
    assert (store.written_bytes if "cache_disk_mib" in settings else store.evictions) > 0
    assert (drafted > 0) == ("spec_type" in settings)
    assert reused > STEPS * 200
    return worst


def test_with_drafts_disk_and_flash_attention_cached_state_changes_only_rounding(memory):
    defaults = {name: getattr(Settings, name) for name in ("spec_type", "cache_disk_mib")}
    assert worst_error(memory, memory, flash_attn="on", **defaults) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "snapshots"),
    [
        ("hybrid", "layers"),
        ("sliding", "whole"),
        pytest.param("hybrid", "whole", marks=full_only),
        pytest.param("sliding", "layers", marks=full_only),
        pytest.param("attention", "layers", marks=full_only),
        pytest.param("attention", "whole", marks=full_only),
    ],
)
def test_cached_state_changes_only_rounding(kind, snapshots):
    assert worst_error(kind, f"{kind} {snapshots}", snapshots=snapshots) < TOLERANCE


def test_a_broken_restore_is_noticed(monkeypatch):
    """Part of one layer's recurrent state is zeroed in every checkpoint that is restored."""
    real_set = llama_cpp.llama_state_seq_set_data_ext

    def set_faded(context, data, size, sequence, flags):
        if flags and size > 50_000:
            ctypes.memset(ctypes.cast(data, ctypes.c_void_p).value + size - 25_000, 0, 25_000)
        return real_set(context, data, size, sequence, flags)

    real_ask = Agent.ask

    def ask(*arguments, **options):
        # Not before the first request: the start-up check would notice, and fall back.
        monkeypatch.setattr(llama_cpp, "llama_state_seq_set_data_ext", set_faded)
        return real_ask(*arguments, **options)

    monkeypatch.setattr(Agent, "ask", ask)
    assert worst_error("hybrid", "hybrid layers") > TOLERANCE
