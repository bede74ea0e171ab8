"""Random work against naive models of it."""

import random

import numpy as np
import pytest

from strata.engine import scheduler
from strata.engine.state.cells import CellMap
from strata.store.state import ram_limit
from strata.tokens import Step
from tests.engine.rig import MEMORIES, join, words
from tests.engine.test_reuse import MODES
from tests.support.drafts import as_on_a_gpu, dictate_drafts, dictate_proposals
from tests.support.sweeps import sweep

CONTEXT_TOKENS = 700


def random_job(rig, rng, known):
    """Continue, retry, edit or fork a known conversation."""
    most_steps = 20 if rig.engine.memory.draft_tokens else 6
    history, longest = rng.choice(known), rig.settings.ctx_size - 250
    if rng.random() < 0.4 or len(history) > longest:
        history = history[: rng.randrange(min(len(history), longest) + 1)]
    added = rng.choice([0, 1, 20, 70, 200]) if len(history) else 30
    prompt = join(history, words(added, rng.randrange(4)))
    reply = [
        Step(words(size, rng.randrange(4)).tolist(), rng.choice([None, None, 0, size]))
        for size in rng.choices([1, 1, 1, 8], k=rng.randrange(most_steps))
    ]
    return rig.submit(
        prompt,
        reply,
        system_end=rng.choice([None, min(30, len(prompt))]),
        last_user_start=rng.choice([None, len(history)]),
        save_state=rng.random() < 0.9,
        read_ahead=rng.random() < 0.15,
    )


def what_follows(job):
    return [*job.prompt, *(token for step in job.driver.steps for token in step.tokens)]


ALL_MIXES = [(*mode, spec_type) for mode in MODES for spec_type in ("none", "auto")]
MIXES = [
    ("hybrid", "auto", "auto"),
    ("attention", "auto", "auto"),
    ("sliding", "auto", "auto"),
    ("recurrent", "auto", "auto"),
    ("hybrid", "whole", "none"),
]


@pytest.mark.parametrize(("memory", "snapshots", "spec_type"), sweep(MIXES, ALL_MIXES))
def test_any_mix_of_jobs_gets_the_logits_of_a_cold_read(
    start, memory, snapshots, spec_type, request, monkeypatch
):
    run_a_mix(start, memory, snapshots, spec_type, request, monkeypatch)


@pytest.mark.parametrize("memory", ["hybrid+head", "glm+head"])
def test_so_does_one_with_a_draft_head(start, memory, request, monkeypatch, caplog):
    """Here a hybrid rolls a short draft back, and replays a long one."""
    run_a_mix(start, memory, "auto", "auto", request, monkeypatch)
    assert "draft head" not in caplog.text


@pytest.mark.parametrize("memory", sweep(["hybrid"], ["hybrid", "attention", "sliding"]))
def test_so_does_one_with_flash_attention_and_the_disk(
    start, memory, request, monkeypatch, tmp_path
):
    settings = {"flash_attn": "on", "cache_dir": tmp_path, "cache_disk_mib": 64}
    rig = run_a_mix(start, memory, "auto", "auto", request, monkeypatch, **settings)
    assert rig.engine.stats().store.written_bytes > 0


@pytest.mark.parametrize("memory", sweep(["hybrid+head"], [*MEMORIES, "hybrid+head", "glm+head"]))
def test_so_does_one_that_is_planned_as_on_a_gpu(start, memory, request, monkeypatch):
    """Drafts are padded to steady sizes, and a recurrent state is copied before each."""
    as_on_a_gpu(monkeypatch)
    run_a_mix(start, memory, "auto", "auto", request, monkeypatch, dictate=dictate_proposals)


@pytest.mark.parametrize("is_on_host", sweep([False], [False, True]))
@pytest.mark.parametrize("memory", sweep(["sliding"], ["sliding", "lfm2-sliding"]))
def test_so_does_one_that_reuses_the_cells_of_its_windows(
    start, memory, is_on_host, request, monkeypatch
):
    """The conversations are longer than the cache for windows, and a GPU keeps idle ones live."""

    def started(*given, **settings):
        rig = start(*given, **settings | {"ctx_size": 1400, "ubatch_size": 64})
        rig.engine.memory.is_on_host = rig.engine._live._may_move = is_on_host
        return rig

    spec_type = "auto" if memory == "sliding" else "none"
    run_a_mix(started, memory, "auto", spec_type, request, monkeypatch, first_tokens=800)


def run_a_mix(
    start,
    memory,
    snapshots,
    spec_type,
    request,
    monkeypatch,
    dictate=dictate_drafts,
    first_tokens=60,
    **settings,
):
    # Pieces so small that saves and restores fall between other jobs' passes.
    monkeypatch.setattr(ram_limit, "_LEAST_PIECE_BYTES", 1)
    monkeypatch.setattr(ram_limit, "_MOST_PIECE_BYTES", 32 * 1024)
    monkeypatch.setattr(scheduler, "_LEAST_LOAD_SECONDS", 0)
    monkeypatch.setattr(scheduler, "_MOST_LOAD_SECONDS", 0)
    monkeypatch.setattr(scheduler, "_LAST_STRETCH_TOKENS", 0)
    seed = request.config.getoption("--hypothesis-seed", None) or 0
    rng = random.Random(f"{memory} {snapshots} {seed}")
    rig = start(
        memory,
        snapshots=snapshots,
        spec_type=spec_type,
        ctx_size=CONTEXT_TOKENS,
        parallel=3,
        batch_size=128,
        checkpoint_every=100,
        live_ckpt_min=4,
        cache_ram_mib=rng.choice([1] if settings else [1, 2, 4]),
        **settings,
    )
    dictate(monkeypatch, what_follows, wrong_share=0.2)
    known, reused, drafted, accepted = [words(first_tokens, 5)], 0, 0, 0
    for _ in range(8):
        with rig.together():
            clients = [random_job(rig, rng, known) for _ in range(rng.randint(1, 5))]
            victim = rng.choice(clients).job
            rig.at_batch(rng.randint(1, 12), lambda job=victim: rig.engine.cancel(job))
        answered = [client for client in clients if client.advances > len(client.steps)]
        assert all(c in answered or c.job.cancelled or c.job.read_ahead for c in clients)
        rig.assert_exact(*answered)
        known = known[-4:] + [t for client in clients for t in (client.prompt, client.tokens)]
        reused += sum(client.reuse.cached_tokens for client in answered)
        drafted += sum(client.drafted_tokens for client in answered)
        accepted += sum(client.accepted_tokens for client in answered)
        if rng.random() < 0.3:
            gone = rng.choice(known)
            rig.engine.forget(victim.scope, gone, rng.randrange(len(gone)))
    assert reused > 0
    assert 0 < accepted < drafted if spec_type == "auto" else drafted == 0
    return rig


@pytest.mark.parametrize("seed", range(5))
def test_the_cell_map_hands_out_the_lowest_free_cells(seed):
    rng, cells, held = random.Random(seed), CellMap(200), []
    for _ in range(500):
        used = {int(cell) for group in held for cell in group}
        assert (cells.used, cells.span) == (len(used), max(used, default=-1) + 1)
        assert cells.count_distinct(held) == len(used)
        free = sorted(set(range(200)) - used)
        count = rng.choice([0, 1, 1, 7, 30])
        if held and (count > len(free) or rng.random() < 0.45):
            cells.release(held.pop(rng.randrange(len(held))))
        elif held and rng.random() < 0.2:
            held.append(rng.choice(held)[:count])
            cells.share(held[-1])
        else:
            held.append(np.array([cells.allocate_one()]) if count == 1 else cells.allocate(count))
            assert np.array_equal(held[-1], free[:count])
