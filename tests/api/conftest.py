from uuid import uuid4

import anthropic
import openai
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


@pytest.fixture
def gpt(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0)


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="any", max_retries=0, timeout=60)


@pytest.fixture
def own():
    """Arguments that give a test a cache of its own."""
    return {"model": "m", "extra_body": {"cache_salt": uuid4().hex}}
