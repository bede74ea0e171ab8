import pytest

from strata.store import Layout, RecordStore, StateStore
from tests.store.fakes import FakeEngine, settings_in


@pytest.fixture
def opened():
    """The stores that a test has opened, which are closed after it."""
    stores = []
    yield stores
    for store in stores:
        store.close()


@pytest.fixture
def start(tmp_path, opened):
    """Starts an engine on the test's cache folder."""

    def start(layout=Layout.SEGMENTS_AND_CHECKPOINTS, fingerprint=b"model", **settings):
        opened.append(StateStore(layout, fingerprint, settings_in(tmp_path, **settings)))
        return FakeEngine(opened[-1], layout)

    return start


@pytest.fixture
def open_records(tmp_path, opened):
    def open_records(**settings):
        opened.append(RecordStore(settings_in(tmp_path, **settings)))
        return opened[-1]

    return open_records
