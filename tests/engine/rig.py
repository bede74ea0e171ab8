"""An engine on a scripted model, driven with token ids and watched at `llama_process`."""

import threading
from contextlib import contextmanager
from functools import cache

import llama_cpp
import numpy as np

from strata.engine import Engine, Job
from strata.llama import Model
from strata.llama.batch import Span
from strata.llama.context import Context, ContextOptions
from strata.settings import Settings
from strata.tokens import Step
from tests.support.assets import SMALL_TOKENS, scripted
from tests.support.batches import entries_of
from tests.support.sweeps import sweep

MEMORIES = ("hybrid", "attention", "sliding", "recurrent", "lfm2")
# For what depends little on the kind of memory: one with checkpoints, and one without.
SOME_MEMORIES = sweep(("hybrid", "attention"), ("hybrid", "attention", "sliding"))
# Rounding moves these models' logits by less, and wrong state by much more.
ROUNDING = 0.03
PATIENCE_SECONDS = 120
real_decode = llama_cpp.llama_process


def words(count, seed):
    """Tokens that no other seed's begin with."""
    tokens = np.random.default_rng(seed).integers(1000, SMALL_TOKENS, count, dtype=np.int32)
    tokens[:1] = 100 + seed
    return tokens


def join(*parts):
    return np.concatenate(parts).astype(np.int32)


@cache
def model_of(memory, ctx_size):
    return Model(Settings(**files_of(memory), ctx_size=ctx_size))


def files_of(memory):
    """With `+head` after its name, the model has a draft head."""
    name, plus, _ = memory.partition("+")
    path = scripted(name, head="inside" if plus else "none")
    return {"model": path, "spec_draft_model": path if plus else None}


@cache
def _cold_context(memory):
    options = ContextOptions(
        cells=8192,
        sequences=1,
        batch_tokens=512,
        threads=1,
        flash_attention="off",
        cache_type_k="f16",
        cache_type_v="f16",
    )
    return Context(model_of(memory, 8192).weights, options)


def cold_logits(memory, tokens):
    context = _cold_context(memory)
    context.remove(0)
    for start in range(0, len(tokens), 512):
        [row] = context.decode([Span(0, start, tokens[start : start + 512], 1)])
    return row.copy()


class Client:
    """A driver that replies with the given steps, and notes what it is told."""

    made_calls = False

    def __init__(self, prompt, reply):
        self.prompt = prompt
        self.steps = [step if isinstance(step, Step) else Step([int(step)]) for step in reply]
        self.tokens = prompt
        self.job = self.reuse = self.error = self.first = self.last = None
        self.positions, self.advances, self.ends, self.lost_tokens = [], 0, 0, 0
        self.drafted_tokens = self.accepted_tokens = 0
        self.done = threading.Event()

    def started(self, reuse):
        assert self.reuse is None
        self.reuse = reuse

    def resumed(self, lost_tokens):
        self.lost_tokens += lost_tokens

    def progressed(self, position):
        self.positions.append(position)

    def advance(self, logits):
        self.last = logits.copy()
        if not self.advances:
            self.first = self.last
        step = self.steps[self.advances] if self.advances < len(self.steps) else Step()
        self.advances += 1
        self.tokens = join(self.tokens, step.tokens)
        return step

    def forced(self):
        return ()

    def drafted(self, tokens, accepted):
        self.drafted_tokens += tokens
        self.accepted_tokens += accepted

    def ended(self, error):
        self.error = error
        self.ends += 1
        self.done.set()

    @property
    def read(self):
        return len(self.prompt) - self.reuse.cached_tokens


class Rig:
    def __init__(self, memory, *, ctx_size=4096, **settings):
        defaults = {"threads": 1, "flash_attn": "off", "cache_disk_mib": 0, "spec_type": "none"}
        self.memory = memory
        self.settings = Settings(ctx_size=ctx_size, **files_of(memory) | defaults | settings)
        self.engine = Engine(model_of(memory, ctx_size), self.settings)
        self.clients = []
        # For each batch, how many tokens each sequence had in it.
        self.batches = []
        # Called on the engine's thread before each batch; a number stands in for llama.cpp's.
        self.before_batch = lambda: None

    def decode(self, context, kind, batch):
        if isinstance(status := self.before_batch(), int):
            return status
        if context != self.engine.memory.context._handle:
            return real_decode(context, kind, batch)
        owners = [entry.sequence for entry in entries_of(batch)]
        self.batches.append([owners.count(owner) for owner in dict.fromkeys(owners)])
        return real_decode(context, kind, batch)

    @property
    def decoded(self):
        return sum(map(sum, self.batches))

    def submit(self, prompt, reply=(), *, scope=b"a" * 16, driver=Client, **fields):
        client = driver(prompt, reply)
        client.job = Job(scope, prompt, client, **fields)
        self.engine.submit(client.job)
        self.clients.append(client)
        return client

    def ask(self, prompt, reply=(), **fields):
        """Run one job alone, and check its count of tokens against llama.cpp's."""
        self.batches.clear()
        client = self.submit(prompt, reply, **fields)
        self.wait()
        assert client.error is None
        assert self.decoded == client.read + len(client.tokens) - len(prompt)
        return client

    def at_batch(self, number, action):
        """Do something on the engine's thread, just before the `number`th batch from now."""
        self.batches.clear()

        def hook():
            if len(self.batches) + 1 == number:
                self.before_batch = lambda: None
                return action()
            return None

        self.before_batch = hook

    @contextmanager
    def together(self):
        """Hold the engine, so that the jobs submitted inside arrive at the same moment."""
        held, released = threading.Event(), threading.Event()

        class Holder(Client):
            def ended(self, error):
                held.set()
                released.wait(PATIENCE_SECONDS)
                super().ended(error)

        self.submit(words(1, 0), driver=Holder, cancelled=True)
        assert held.wait(PATIENCE_SECONDS)
        self.batches.clear()
        try:
            yield
        finally:
            released.set()
        self.wait()

    def wait(self):
        for client in self.clients:
            assert client.done.wait(PATIENCE_SECONDS)
        self.engine.wait_idle()
        assert all(client.ends == 1 for client in self.clients)
        self.clients.clear()
        self._check_invariants()

    def error_of(self, client):
        return np.abs(client.last - cold_logits(self.memory, client.tokens)).max()

    def assert_exact(self, *clients):
        for client in clients:
            assert client.error is None
            assert self.error_of(client) < ROUNDING

    def _check_invariants(self):
        live, memory, stats = self.engine._live, self.engine.memory, self.engine.stats()
        assert (stats.queued, stats.running) == (0, 0)
        assert stats.store.ram_bytes <= stats.store.ram_budget_bytes
        for spare in range(memory.sequences, memory.context.options.sequences):
            assert memory.context.last_position(spare) == -1
        for sequence in live._sequences:
            assert not sequence.busy
            assert memory.context.last_position(sequence.id) == len(sequence.tokens) - 1
        cells = {int(cell) for sequence in live._sequences for cell in sequence.cells}
        assert (live._map.used, live._map.span) == (len(cells), max(cells, default=-1) + 1)
