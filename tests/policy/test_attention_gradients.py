"""Attention's gradients in torch and on the CPU: their values, and the memory that they take."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowroll import Engine, make_exact
from lowroll.kernels import LayerCache, cpu
from lowroll.policy.exact import torch_attention
from lowroll.policy.exact.attention import TreeBatch
from lowroll.policy.exact.torch_attention import as_cached, chunked_gradients
from lowroll.policy.exact.tree import build_prefix_tree

import families
from checks import assert_gradients_match, gradients
from trees import Problem, assert_close_by_token

VARIANTS = [
    {},
    {"window": 9, "sinks": True},
    {"chunk": 16, "kv_dtype": torch.uint8},
    {"kv_heads": 1, "v_size": 16, "kv_dtype": torch.float32},
    {"kv_heads": 2, "size": 256, "window": 9},
    {"kv_heads": 1, "size": 512},
    {"heads": 20, "kv_heads": 1, "size": 576, "v_size": 512},
]


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_both_versions_give_the_gradients_of_the_definition(settings, monkeypatch):
    monkeypatch.setattr(torch_attention, "_CHUNK_QUERIES", 11)
    problem = Problem(50, **settings)
    _, expected = problem.solution()
    layout = problem.on(torch.device("cpu"))
    assert_close_by_token(chunked_gradients(*layout, problem.dy, *problem.inputs), expected, 1e-5)
    queries, keys, values, sinks = problem.inputs
    cached = as_cached(layout[1], keys, values)
    found = cpu.attention_gradients(layout[1], problem.dy, queries, *cached, sinks)
    assert_close_by_token(found, expected, 1e-5)


@pytest.mark.parametrize("settings", VARIANTS[:3], ids=str)
def test_the_cpus_kernel_takes_more_keys_than_it_multiplies_at_a_time(settings):
    problem = Problem(300, **settings)
    _, attention = problem.on(torch.device("cpu"))
    queries, keys, values, sinks = problem.inputs
    cached = as_cached(attention, keys, values)
    found = cpu.attention_gradients(attention, problem.dy, queries, *cached, sinks)
    assert_close_by_token(found, problem.solution()[1], 1e-5)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "llama4"])
def test_a_model_has_the_same_gradients_in_chunks(name, monkeypatch):
    hf_model = families.model(name)
    engine = Engine(hf_model, "bf16")
    rollouts = engine.generate([list(range(3, 22)), [3, 4, 9]], n=2, max_tokens=4, ignore_eos=True)
    policy = make_exact(hf_model, engine)
    whole = gradients(policy, rollouts)
    monkeypatch.delattr(cpu, "attention_gradients")
    monkeypatch.setattr(torch_attention, "_CHUNK_QUERIES", 7)
    assert_gradients_match(gradients(policy, rollouts), whole, 1e-4)


class LargestTensor(TorchDispatchMode):
    """Records the most elements that any operation returns."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        sizes = (x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.size = max([self.size, *sizes])
        return result


class NoKernels:
    """A backend that only gives attention's output its shape."""

    def write_kv(self, cache, keys, values, slots):
        self.v_size = values.shape[2]

    def attention(self, queries, *_):
        return queries.new_empty(*queries.shape[:2], self.v_size)


def test_values_that_are_a_view_of_the_keys_are_rounded_with_the_keys_scale():
    problem = Problem(20, kv_heads=1, v_size=16, kv_dtype=torch.uint8)
    cache = LayerCache(torch.empty(0, dtype=torch.uint8), problem.kv_scales)
    problem.kv_scales = (cache.scales[0],) * 2
    _, (d_queries, d_keys, d_values) = problem.solution()
    d_keys[..., :16] += d_values
    queries, keys = (x.clone().requires_grad_() for x in problem.inputs[:2])
    batch = TreeBatch(NoKernels(), problem.tree.batch, {}, {}, problem.tree)
    output = batch.attend(cache, problem.scale, None, queries, keys, keys[..., :16], None)
    output.backward(problem.dy)
    assert_close_by_token([queries.grad, keys.grad], [d_queries, d_keys], 1e-5)


@pytest.mark.parametrize("silu", [False, True])
def test_a_layer_with_only_a_convolution_has_conv1ds_values_and_gradients(silu):
    tree = build_prefix_tree([[1] * 9, [1] * 2], share=False, device=torch.device("cpu"))
    batch = TreeBatch(cpu, tree.batch, {}, {"conv": [torch.full((2, 2, 20), torch.nan)]}, tree)
    inputs = x, taps, bias = [
        torch.randn(*rows, 20, requires_grad=True) for rows in ([11], [3], [])
    ]
    ours = batch.convolve("conv", x, taps, bias, silu=silu)[tree.indices]
    padded = (F.pad(each.T, (2, 0)) for each in x[tree.indices].split([9, 2]))
    theirs = torch.cat([F.conv1d(each, taps.T[:, None], bias, groups=20).T for each in padded])
    theirs, dy = F.silu(theirs) if silu else theirs, torch.randn(11, 20)
    assert_close(*((y, *torch.autograd.grad(y, inputs, dy)) for y in (ours, theirs)))


def test_a_long_sequence_holds_no_tensor_that_is_quadratic_in_its_length():
    length, heads = 4096, 32
    tree = build_prefix_tree([[0] * length], share=True, device=torch.device("meta"))
    empty = partial(torch.empty, device="meta", requires_grad=True)
    inputs = empty(length, heads, 128), empty(length, 4, 128), empty(length, 4, 128), empty(heads)
    batch = TreeBatch(NoKernels(), tree.batch, {}, {}, tree)
    output = batch.attend(LayerCache(torch.empty(0, dtype=torch.uint8)), 0.1, None, *inputs)
    with LargestTensor() as largest:
        output.sum().backward()
    assert all(x.grad is not None for x in inputs)
    assert largest.size < heads * length**2 // 15
