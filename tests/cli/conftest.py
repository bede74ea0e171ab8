from tests.api.conftest import running, server
from tests.store.conftest import open_records, opened, start

__all__ = ["open_records", "opened", "running", "server", "start"]
