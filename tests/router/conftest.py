import shutil
from contextlib import suppress

import psutil
import pytest

from tests.support.assets import scripted
from tests.support.process import wait_for


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with two hybrids, which differ in their layers and their replies."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(scripted(), folder / "large.gguf")
    shutil.copy(scripted(think_tokens=10, width=128), folder / "small.gguf")
    return folder


def statuses(server, **options):
    listed = server.http.get("/models", **options).json()["data"]
    return {model["id"]: model["status"]["value"] for model in listed}


def wait_for_status(server, **wanted):
    wait_for(lambda: wanted.items() <= statuses(server).items(), f"the statuses {wanted}")


def worker_of(server, path):
    for child in psutil.Process(server.pid).children():
        with suppress(psutil.Error):
            if str(path) in (mapping.path for mapping in child.memory_maps()):
                return child
    raise AssertionError(f"no process has {path}")
