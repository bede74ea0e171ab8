"""Each case runs on every kind of memory, and on every protocol that can express it.

One that varies both takes a protocol for each memory, and every pair only in the long sweep.
"""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.agent import Agent, narrow
from tests.support.protocols import PROTOCOLS
from tests.support.server import serve
from tests.support.sweeps import full_only

MEMORIES = ("hybrid", "attention", "sliding")


def pytest_itemcollected(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    pair = given.get("memory"), given.get("protocol")
    if all(pair) and pair not in zip(MEMORIES, PROTOCOLS, strict=True):
        item.add_marker(full_only)


@pytest.fixture(scope="module", params=MEMORIES)
def memory(request):
    return request.param


@pytest.fixture(params=PROTOCOLS, ids=lambda protocol: protocol.name)
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def server_with(memory):
    """Gives a module's one server for these settings."""
    with ExitStack() as servers:
        yield cache(lambda **settings: servers.enter_context(serve(narrow(memory), **settings)))


@pytest.fixture
def agent(server_with, protocol):
    return Agent(server_with(), protocol)
