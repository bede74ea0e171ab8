"""Long sweeps, which only `make test-full` runs whole."""

import os

import pytest

IS_FULL = bool(os.environ.get("STRATA_TEST_FULL"))
# `make test` leaves out a test, or a `pytest.param`, with this mark.
full_only = pytest.mark.full_only


def sweep(short, full):
    """A count or a list of cases: for `make test`, and for `make test-full`."""
    return full if IS_FULL else short
