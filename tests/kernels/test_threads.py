"""The loop that every CPU kernel shares among threads."""

import copy

import numba
import numpy as np
import pytest
import torch

from lowroll.formats import Scheme
from lowroll.kernels import cpu
from lowroll.kernels.cpu.jit import helper
from lowroll.kernels.cpu.packing import ROOM
from lowroll.kernels.cpu.threads import parallel_for


@helper
def count(item, visits, sizes):
    room = np.empty(sizes[item], np.uint8)
    visits[item] += room.ctypes.data != 0


@pytest.fixture(scope="module")
def visit():
    loop = numba.njit(lambda visits, sizes: parallel_for(count, len(visits), (visits, sizes)))

    def run(sizes, threads):
        torch.set_num_threads(threads)
        cpu.pointwise(torch.ones(1), "exp")  # any kernel makes the threads ready
        loop(visits := np.zeros(len(sizes), np.int64), sizes)
        return visits.tolist()

    return run


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("items", [0, 1, 2, 7, 10_000])
def test_each_item_is_done_once(visit, items, threads):
    assert visit(np.ones(items, np.int64), threads) == [1] * items


@pytest.mark.parametrize("threads", [1, 3])
def test_a_thread_that_runs_out_of_memory_raises_in_the_caller(visit, threads):
    with pytest.raises(MemoryError):
        visit(np.array([1, 1, 1, 2**60]), threads)


def test_a_copied_weight_has_memory_of_its_own():
    weight, x = cpu.allocate((1, 70, 40), torch.float32), torch.eye(40)
    weight.write(0, values := torch.randn(1, 70, 40))
    other = copy.deepcopy(weight)
    weight.write(0, torch.zeros(1, 70, 40))
    assert torch.equal(cpu.linear(x, other), values[0].T)


def test_a_copied_weight_keeps_its_room_to_read_ahead():
    codes = copy.deepcopy(cpu.allocate((1, 64, 128), Scheme()))._data
    assert codes.untyped_storage().nbytes() >= codes.nbytes + ROOM
