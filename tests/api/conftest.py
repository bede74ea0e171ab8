import pytest

from tests.support.assets import scripted
from tests.support.server import serve


@pytest.fixture(scope="package")
def running():
    with serve(scripted("hybrid"), heartbeat_seconds=0.05, ctx_size=4096) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.slow_decode(0)
    running.wait_idle()
