"""The simulated device refuses what CUDA refuses, and its graphs behave as CUDA's do."""

import pytest
import torch

from lowroll.engine import graphs
from lowroll.kernels import LayerCache, load_backend

from simulated_device import DeviceError

HOST = torch.arange(4.0)
INDICES = torch.tensor([2, 0])
MIXED = {
    "a sum": lambda x: x + HOST,
    "a sum into the host": lambda x: HOST.sum().add_(x.sum()),
    "a list": lambda x: torch.cat([x, HOST]),
    "a gather": lambda x: x.index_select(0, INDICES),
    "indices into the host": lambda x: HOST[INDICES.to(x.device)],
    "values to put": lambda x: x.index_put_((INDICES,), HOST[:2]),
    "a generator": lambda x: x.normal_(generator=torch.Generator()),
}
WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "a copy to the host": lambda x: torch.empty(4).copy_(x),
    "a copy from the host": lambda x: HOST.to(x.device),
    "a literal": lambda x: x.new_tensor([1.0, 2.0]),
    "indices on the host": lambda x: x[INDICES],
    "a mask": lambda x: x[x > 1],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.long().bincount(),
    "repeats": lambda x: x.repeat_interleave(x.long()),
}


@pytest.fixture
def x(device):
    return HOST.to(device)


@pytest.fixture
def capture(device):
    return graphs.GraphCapturer(device)


@pytest.mark.parametrize("name", MIXED)
def test_mixed_devices_are_refused(x, name):
    with pytest.raises(DeviceError, match="on one device"):
        MIXED[name](x)


def test_mixed_devices_are_refused_in_a_backward_pass(x):
    y = x.requires_grad_() * 2
    y.register_hook(lambda gradient: gradient * HOST)
    with pytest.raises(DeviceError, match="on one device"):
        y.sum().backward()


def test_numbers_and_indices_may_be_on_the_host(x):
    assert (x * torch.tensor(2.0))[INDICES].tolist() == [4, 0]


def test_numpy_is_refused(x):
    with pytest.raises((TypeError, RuntimeError), match="numpy"):
        x.numpy()


def test_kernels_refuse_arguments_on_the_host(x):
    kernels = load_backend("triton")
    pages = torch.zeros(1, *kernels.page_shape(1, 4))
    keys = x.view(1, 1, 4)
    for call in (
        lambda: kernels.rms_norm(x, HOST, 1e-6),
        lambda: kernels.write_kv(LayerCache(pages), keys, keys, x[:1].long()),
        lambda: kernels.linear(x[None], kernels.allocate((1, 2, 4), torch.float32)),
    ):
        with pytest.raises(DeviceError, match="cannot read an argument on cpu"):
            call()


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_refused_only_within_a_capture(x, capture, name):
    with pytest.raises(DeviceError, match="during a capture"):
        capture(lambda: WAITS[name](x))
    WAITS[name](x)


def test_a_replay_reads_the_captured_memory_and_runs_no_python(x, capture):
    state = {"input": x, "factor": torch.tensor(2.0)}

    def step():
        total = torch.ones(4, device=x.device).add_(state["input"] * state["factor"])
        return load_backend("triton").pointwise(total[1:], "exp").log()

    replay, result = capture(step)
    state["input"] = torch.zeros_like(x)
    state["factor"].fill_(5)
    x.add_(1)
    for _ in range(2):
        replay()
        assert result.tolist() == pytest.approx([5, 7, 9])


def test_a_move_keeps_tied_parameters_tied(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.to(device)
    assert model[1].weight is model[0].weight
    assert model[0].weight.device == device
