"""Tests on the simulated device. tests/kernels/test_simulated.py gives them a process."""

import gc

import pytest


@pytest.fixture(scope="session", autouse=True)
def device(simulated):
    if not simulated:
        pytest.skip("SIMULATED_DEVICE is not 1")
    gc.freeze()  # An audit collects after each engine, and would walk every import each time.
    return simulated
