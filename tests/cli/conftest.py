from tests.api.conftest import running, server
from tests.store.conftest import open_records, start

__all__ = ["open_records", "running", "server", "start"]
