"""Each case runs on every kind of memory, and on every protocol that can express it."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.agent import Agent
from tests.support.assets import scripted
from tests.support.protocols import PROTOCOLS
from tests.support.server import serve


@pytest.fixture(scope="module", params=["hybrid", "attention", "sliding"])
def memory(request):
    return request.param


@pytest.fixture(params=PROTOCOLS, ids=lambda protocol: protocol.name)
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def server_with(memory):
    """Gives a module's one server for these settings."""
    with ExitStack() as servers:
        yield cache(lambda **settings: servers.enter_context(serve(scripted(memory), **settings)))


@pytest.fixture
def agent(server_with, protocol):
    return Agent(server_with(), protocol)
