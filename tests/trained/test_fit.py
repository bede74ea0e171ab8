from tests.devices.estimate import assert_close, load
from tests.trained.smollm3 import smollm3


def test_the_estimate_is_within_a_tenth():
    assert_close(load(smollm3())["sizes"])
