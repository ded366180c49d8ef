"""Every family's whole model on the Triton kernels, in the interpreter."""

import re

import pytest

import families
from outside import interpret


@pytest.mark.long
def test_rollouts_exact_mode_and_gradients_of_every_family():
    output = interpret("long")
    assert "SKIPPED" not in output
    assert int(re.search(r"(\d+) passed", output)[1]) > 2 * len(families.NAMES)
