"""A real server inside the test's process, whose llama.cpp calls can be counted and slowed."""

import ctypes
import threading
import time
from collections import Counter, deque
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import llama_cpp

from strata.api.server import Server
from strata.engine.state.memory import Memory
from strata.monitor import Monitor
from strata.service import open_service
from strata.settings import Settings
from strata.system.listener import bind, url_of
from tests.support.batches import entries_of

# Drafts follow the clock, and so would the rounding. Their own tests choose them instead.
TEST_SETTINGS = {
    "threads": 1,
    "flash_attn": "off",
    "ctx_size": 16384,
    "cache_disk_mib": 0,
    "spec_type": "none",
}

# Servers by the address of their llama.cpp context.
_watched = {}
_real_decode = llama_cpp.llama_process


def _decode(context, kind, batch):
    server = _watched.get(ctypes.cast(context, ctypes.c_void_p).value)
    if server is None:
        return _real_decode(context, kind, batch)
    time.sleep(server.decode_delay_seconds)
    status = _real_decode(context, kind, batch)
    if status == 0:
        server.decoded_tokens += len(entries_of(batch))
        server.decoded_by_id.update(entry.token for entry in entries_of(batch))
    return status


def _take_back(memory, sequence, start, wanted):
    """`decoded_tokens` leaves out what llama.cpp evaluated for a draft and then dropped."""
    context = memory.context
    last = context.last_position(sequence)
    position = _real_take_back(memory, sequence, start, wanted)
    if server := _watched.get(ctypes.cast(context._handle, ctypes.c_void_p).value):
        server.decoded_tokens -= last - context.last_position(sequence)
    return position


_real_take_back, Memory.take_back = Memory.take_back, _take_back


@contextmanager
def _watching_new_contexts(server):
    real_init = llama_cpp.llama_init_from_model

    def init(*arguments):
        context = real_init(*arguments)
        if arguments[1].ctx_type != llama_cpp.LLAMA_CONTEXT_TYPE_MTP:
            _watched[ctypes.cast(context, ctypes.c_void_p).value] = server
        return context

    llama_cpp.llama_init_from_model, llama_cpp.llama_process = init, _decode
    try:
        yield
    finally:
        llama_cpp.llama_init_from_model = real_init


class _ScriptedSampler:
    """Makes the given choices, and then leaves them to the real sampler."""

    def __init__(self, real, choices):
        self._real, self._choices = real, deque(choices)

    def sample(self, logits, allowed=None):
        # A mask means that a grammar has just refused the last choice.
        scripted = self._choices and allowed is None
        return self._choices.popleft() if scripted else self._real.sample(logits, allowed)

    def accept(self, token):
        self._real.accept(token)


class _RecordingMonitor(Monitor):
    def __init__(self, model):
        super().__init__(model=model)
        self.endings = {}
        self.read_ahead_tokens = 0

    def finished(self, id, finished, call_names):
        self.endings[id] = finished
        super().finished(id, finished, call_names)

    def read_ahead(self, tokens, seconds):
        self.read_ahead_tokens += tokens
        super().read_ahead(tokens, seconds)


class RunningServer:
    def __init__(self, settings):
        self.decoded_tokens = 0
        self.decoded_by_id = Counter()
        self.decode_delay_seconds = 0.0
        self._scripts = deque()
        self.monitor = _RecordingMonitor(settings.alias or settings.model.stem)
        with _watching_new_contexts(self):
            self.service = open_service(settings, self.monitor)
        self.decoded_tokens = 0
        self.vocabulary = self.service.model.vocabulary
        self._real_sampler = self.service.model.sampler
        self.service.model.sampler = self._sampler
        listener = bind("127.0.0.1", 0)
        self.url = url_of(listener)
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False, verify=False)
        self._server = Server(self.service, listener)
        self._server.grace_seconds = 0
        self.app = self._server.config.app
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()

    def say(self, choices):
        """Have the next request sample this text or these ids, and then the end token."""
        ids = self.tokenize(choices) if isinstance(choices, str) else list(choices)
        if not ids or ids[-1] not in self.vocabulary.end_tokens:
            ids += self.tokenize(self.vocabulary.eos_text)
        self._scripts.append(ids)

    @property
    def last(self):
        """The newest request's `Finished` event, which has the ids on any protocol."""
        return next(reversed(self.monitor.endings.values()))

    def tokenize(self, text):
        return self.vocabulary.tokenize(text, mid_text=True).tolist()

    def text_of(self, ids):
        return b"".join(map(self.vocabulary.piece, ids)).decode(errors="replace")

    def slow_decode(self, seconds):
        self.decode_delay_seconds = seconds

    def wait_idle(self):
        self.service.wait_idle()

    def stop(self):
        self.decode_delay_seconds = 0.0
        self.http.close()
        self._server.should_exit = True
        self._thread.join()
        for context in [key for key, server in _watched.items() if server is self]:
            del _watched[context]

    def _sampler(self, sampling, prompt):
        real = self._real_sampler(sampling, prompt)
        return _ScriptedSampler(real, self._scripts.popleft()) if self._scripts else real


@contextmanager
def serve(model, **settings):
    """Nothing goes to disk unless `cache_disk_mib` is given."""
    with TemporaryDirectory() as folder:
        chosen = TEST_SETTINGS | {"cache_dir": Path(folder)} | settings
        server = RunningServer(Settings(model=model, **chosen))
        try:
            yield server
        finally:
            server.stop()
