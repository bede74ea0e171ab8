"""Tests run on the CPU. With `STRATA_TEST_DEVICE`, they run on the GPU, or else on a stand-in."""

import logging
import os

import pytest

from tests.support.sweeps import IS_FULL

ON_DEVICE = bool(os.environ.get("STRATA_TEST_DEVICE"))
if not ON_DEVICE:
    os.environ.update(
        CUDA_VISIBLE_DEVICES="-1",
        HIP_VISIBLE_DEVICES="-1",
        GGML_VK_VISIBLE_DEVICES=" ",
        GGML_METAL_DEVICES="0",
    )


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if IS_FULL or not item.get_closest_marker("full_only")]


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A command that runs in this process sets up the log, which later tests must not inherit."""
    ours, root = logging.getLogger("strata"), logging.getLogger()
    level, handlers = ours.level, set(root.handlers)
    yield
    ours.setLevel(level)
    for handler in set(root.handlers) - handlers:
        if type(handler).__module__.startswith("strata."):
            root.removeHandler(handler)


@pytest.fixture(scope="session", autouse=ON_DEVICE)
def _a_device():
    from strata.llama.devices import all_gpus
    from tests.support.stand_in import stand_in

    if all_gpus():
        yield
        return
    with stand_in() as device:
        os.environ.update(device.variables)
        assert all_gpus([device.address])
        yield
