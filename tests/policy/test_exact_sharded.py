"""Exact mode under FSDP2, on two ranks. peer_programs/exact_ranks.py holds the assertions."""

import os
import subprocess
import sys

import pytest

from outside import PEER_PROGRAMS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("layers_and_root", marks=pytest.mark.exhaustive),
        pytest.param("wrappers", marks=pytest.mark.long),
        pytest.param("every_family", marks=pytest.mark.long),
    ],
)
def test_two_ranks_have_no_mismatch_and_the_gradient_of_one(case, tmp_path):
    paths = filter(None, (str(PEER_PROGRAMS.parent), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    program = sys.executable, PEER_PROGRAMS / "exact_ranks.py"
    ranks = [
        subprocess.Popen([*program, rank, tmp_path / "store", case], env=environment)
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
