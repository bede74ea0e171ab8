import threading

import llama_cpp
import pytest

from tests.engine.rig import Rig, real_decode


@pytest.fixture
def start(monkeypatch):
    """Starts engines. Only the newest one's batches are counted."""
    rigs = []

    def start(memory="hybrid", **settings):
        monkeypatch.setattr(llama_cpp, "llama_process", real_decode)
        rigs.append(rig := Rig(memory, **settings))
        engine_thread = rig.engine._thread

        def decode(context, kind, batch):
            is_watched = threading.current_thread() is engine_thread
            return (rig.decode if is_watched else real_decode)(context, kind, batch)

        monkeypatch.setattr(llama_cpp, "llama_process", decode)
        return rig

    yield start
    for rig in rigs:
        rig.engine.close()
