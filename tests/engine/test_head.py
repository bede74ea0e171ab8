"""The draft head's state follows the model's: its logits are those of a cold read."""

import random

import numpy as np
import pytest

from strata.engine.drafts.head import Head
from strata.engine.state import head_state
from strata.engine.state.memory import Memory
from strata.llama.batch import Span
from strata.llama.context import Context
from tests.engine.rig import ROUNDING, cold_logits, join, words
from tests.engine.test_properties import what_follows
from tests.support.drafts import dictate_drafts

with_each_head = pytest.mark.parametrize("memory", ["hybrid+head", "glm+head"])
FIXED = {"spec_type": "draft-mtp", "spec_draft_n_max": 3}


@pytest.fixture
def guessing(monkeypatch):
    """Runs a job. Gives how much it read, and the head's logits for its first guess."""
    rows, decode = [], Context.decode

    def watched(context, spans):
        logits = decode(context, spans)
        if context.options.is_head and logits:
            rows.append(logits[0].copy())
        return logits

    def guessing(rig, prompt, **fields):
        rows.clear()
        client = rig.submit(prompt, words(6, 9), **fields)
        rig.wait()
        rig.assert_exact(client)
        assert client.drafted_tokens
        return client.read, rows[0]

    monkeypatch.setattr(Context, "decode", watched)
    return guessing


def error_of(guessing, rig, prompt):
    read, row = guessing(rig, prompt)
    cold_read, cold = guessing(rig, prompt, scope=b"c" * 16, save_state=False)
    assert cold_read == len(prompt)
    return read, np.abs(row - cold).max()


@pytest.mark.parametrize(
    ("memory", "snapshots"),
    [("hybrid+head", "auto"), ("glm+head", "auto"), ("hybrid+head", "whole")],
)
@pytest.mark.parametrize("source", ["live", "ram", "disk", "fork"])
def test_after_a_restore_its_logits_are_a_cold_reads(
    start, guessing, tmp_path, memory, snapshots, source
):
    settings = FIXED | {"cache_dir": tmp_path, "cache_disk_mib": 64, "snapshots": snapshots}
    rig, prompt = start(memory, **settings), words(300, 1)
    guessing(rig, prompt, system_end=200)
    known = join(prompt, words(6, 9))
    if source == "ram":
        guessing(rig, words(20, 2))
        rig.engine._live.clear_all()
    elif source == "disk":
        rig.engine.close()
        rig = start(memory, **settings)
    elif source == "fork":
        known = prompt[:200]
    read, error = error_of(guessing, rig, join(known, words(2, 3)))
    assert read == 2
    # Attention forks anywhere, and the hidden row is kept only where a segment ends.
    assert error < ROUNDING or (source, memory) == ("fork", "glm+head")


@with_each_head
def test_state_serves_with_and_without_the_head(start, guessing, tmp_path, memory, caplog):
    settings, known = {"cache_dir": tmp_path, "cache_disk_mib": 64}, words(100, 1)
    for seed in (2, 3):
        rig = start(memory, **settings, spec_draft_model=None)
        client = rig.ask(join(known, words(5, seed)))
        assert client.read == (105 if seed == 2 else 5)
        rig.assert_exact(client)
        rig.engine.close()
        rig = start(memory, **settings, **FIXED)
        known = join(client.tokens, words(2, seed))
        read, error = error_of(guessing, rig, known)
        # So the other test would notice a head that had lost its state.
        assert read == 2 and error > 3 * ROUNDING
        known = join(known, words(6, 9))
        rig.engine.close()
    assert "draft head" not in caplog.text


def test_damaged_state_of_the_head_costs_no_read(start, guessing, monkeypatch, caplog):
    rig, prompt, cut = start("hybrid+head", **FIXED), words(100, 1), Head.cut

    def damaged(head, sequence, start, end):
        blob = cut(head, sequence, start, end)
        return blob[:-10] if start < end else blob

    monkeypatch.setattr(Head, "cut", damaged)
    guessing(rig, prompt)
    rig.engine._live.clear_all()
    assert guessing(rig, join(prompt, words(2, 3)))[0] == 2
    assert "the draft head starts afresh" in caplog.text


@pytest.mark.parametrize("memory", ["hybrid+head", "experts+head", "glm+head"])
def test_each_drafted_token_has_the_logits_of_a_step_by_step_run(start, memory, monkeypatch):
    """Two sequences at once, each with a backlog. The reference takes one token a batch."""
    memory, texts = start(memory, **FIXED).engine.memory, {0: words(9, 1), 1: words(6, 2)}
    head, steps, decode = memory.head, [], Context.decode

    def watched(context, spans):
        rows = decode(context, spans)
        if context is head.context and rows:
            steps.append([row.copy() for row in rows])
        return rows

    memory.evaluate([Span(id, 0, text[:-1], 1) for id, text in texts.items()])
    with monkeypatch.context() as patched:
        patched.setattr(Context, "decode", watched)
        drafts = head.draft({id: int(text[-1]) for id, text in texts.items()}, 3)
    for id, text in texts.items():
        memory.truncate(id, 0)
        hidden = np.zeros((1, head.weights.hidden_width), np.float32)
        for at, token in enumerate([*text, *drafts[id][:2]]):
            tokens = np.array([token], np.int32)
            [row] = head.context.decode([Span(id, at, tokens, 1, hidden)])
            if (step := at - len(text) + 1) < 0:
                memory.context.decode([Span(id, at, tokens, 1)])
                hidden = memory.context.hidden_rows(0, 1).copy()
            else:
                assert np.abs(row - steps[step][id]).max() < ROUNDING
                assert row.argmax() == drafts[id][step]
                hidden = head.context.hidden_rows(0, 1).copy()


def test_the_backlog_keeps_no_batch_of_rows_alive(start):
    memory = start("hybrid+head", **FIXED).engine.memory
    memory.evaluate([Span(0, 0, words(200, 1), 1)])
    memory.head.catch_up(0)
    [row] = memory.head._backlogs[0].rows
    assert row.base is None


def test_another_heads_state_is_left_out():
    model, head = np.arange(50, dtype=np.uint8), np.ones(7, np.uint8)
    blob = np.concatenate([model, head_state.head_trailer(head, b"a" * 16)])
    assert [part.tolist() for part in head_state.split(blob, b"a" * 16)] == [[*model], [*head]]
    own, other = head_state.split(blob, b"b" * 16)
    assert own.tolist() == [*model] and other is None


@pytest.mark.parametrize("seed", range(3))
def test_parallel_drafts_of_unequal_lengths_are_rolled_back_rightly(start, monkeypatch, seed):
    rig, rng = start("hybrid+head", spec_type="auto"), random.Random(seed)
    rig.engine.memory.head_tokens = 0
    dictate_drafts(monkeypatch, what_follows, wrong_share=0.4, longest=3)
    rolled_back, take_back = [], Memory.take_back

    def noting(memory, sequence, start, wanted):
        if sequence not in memory._shadow_of:
            rolled_back.append(rig.batches[-1])
        return take_back(memory, sequence, start, wanted)

    monkeypatch.setattr(Memory, "take_back", noting)
    # They start in another order than that of their sequences.
    with rig.together():
        lengths = [300, *rng.sample([10, 20, 280], 3)]
        clients = [rig.submit(words(n, i), words(24, i + 4)) for i, n in enumerate(lengths)]
    rig.assert_exact(*clients)
    # Only some orders of llama.cpp's cells show the fault, so the batches are checked too.
    crowded = [sizes for sizes in rolled_back if len(sizes) > 2]
    assert crowded and all(len(set(sizes)) == 1 for sizes in crowded)


@pytest.mark.parametrize("seed", range(4))
def test_a_rollback_outlasts_the_batches_of_other_sequences(start, seed):
    """llama.cpp applies it only in that sequence's next pass, and moves its state meanwhile."""
    memory, rng = start("hybrid+head", spec_type="auto").engine.memory, random.Random(seed)
    texts, ends = [words(200, id) for id in range(4)], [0] * 4
    for _ in range(30):
        ids = sorted(rng.sample(range(4), rng.randint(1, 4)))
        sizes = [rng.randint(1, 4) for _ in ids]
        has_drafts = rng.random() < 0.6
        if has_drafts and len(ids) > 2:
            sizes = sizes[:1] * len(ids)
        pairs = list(zip(ids, sizes, strict=True))
        memory.evaluate([Span(i, ends[i], texts[i][ends[i] :][:n], 0) for i, n in pairs])
        for id, size in pairs:
            kept = rng.randint(1, size) if has_drafts else size
            if kept < size:
                memory.take_back(id, ends[id], ends[id] + kept)
            ends[id] += kept
    for id, end in enumerate(ends):
        [row] = memory.evaluate([Span(id, end, texts[id][end : end + 1], 1)])
        assert np.abs(row - cold_logits("hybrid+head", texts[id][: end + 1])).max() < ROUNDING
