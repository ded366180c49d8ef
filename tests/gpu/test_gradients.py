"""Exact mode's backward pass on the Triton backend: its values, their repeats and its cost."""

import collections
import copy
import functools

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowroll import Rollout, Routing, make_exact
from lowroll.formats import Element, scheme_for
from lowroll.kernels import (
    ActivationFunction,
    ActivationQuantizer,
    ExpertWeights,
    Kernels,
    LowRank,
    reference,
    triton,
)
from lowroll.kernels.gradients import Projection
from lowroll.kernels.triton import backward, runtime
from lowroll.model import ModelWeights
from lowroll.planning import Precision, make_plan, meta_model
from lowroll.policy.exact import ExactForward, snapshot
from lowroll.policy.exact.attention import tree_batch
from lowroll.policy.exact.backend import DifferentiableBackend
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.policy.exact.torch_attention import chunked_gradients
from lowroll.policy.exact.tree import build_prefix_tree
from lowroll.weights import quantizing, shards

import families
import moe_types
from checks import assert_gradients_match, gradients, same_bits
from trees import Problem, assert_close_by_token

ON_A_GPU = torch.cuda.is_available()
REPEATS = 20 if ON_A_GPU else 1
CPU = torch.device("cpu")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# An operand in BF16 is off by up to 2⁻⁸ of itself, and a gradient passes through several.
IN_BF16, IN_FP32 = 1e-2, 1e-4


def cases(everywhere, on_a_gpu):
    """Parametrize a test by `settings`. The interpreter is too slow for the second list."""
    return pytest.mark.parametrize("settings", everywhere + on_a_gpu * ON_A_GPU, ids=str)


class NanInNewMemory(TorchDispatchMode):
    """Fills uninitialized floats with NaN, so that a gradient that is not written shows."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if "empty" in operation.__name__ and result.is_floating_point():
            result.fill_(torch.nan)
        return result


class Side:
    """One backend's differentiable operations. Each side draws the same random tensors."""

    def __init__(self, backend, device, moe=None):
        self.backend, self.device, self.moe = backend, device, moe or backend
        kernels = Kernels("", backend, self.moe, backend, device)
        self.ops = DifferentiableBackend(kernels, routed=True)
        self.generator = torch.Generator().manual_seed(0)
        self.leaves = {}

    def random(self, *shape, std=1.0):
        """Draw a tensor that BF16 holds exactly, so that both sides clamp and round it alike."""
        return (torch.randn(shape, generator=self.generator) * std).bfloat16().to(self.device, FP32)

    def leaf(self, name, *shape, std=1.0, dtype=FP32, frozen=False):
        x = self.random(*shape, std=std).to(dtype).requires_grad_(not frozen)
        if not frozen:
            self.leaves[name] = x
        return x

    def matrices(self, parameter, views, format, activations="none"):
        """Tie a stack to each of these views of a parameter."""
        scheme = None if format == "fp32" else scheme_for(format)
        for_inputs = scheme and scheme.for_inputs(activations)
        quantizer = for_inputs and ActivationQuantizer(self.backend.round_inputs, for_inputs)
        storage = scheme or (FP32 if format == "fp32" else BF16)
        source, matrices = (lambda: parameter), []
        for view in views:
            stack = view(parameter.detach())
            with self.device:
                packed = self.moe.allocate(tuple(stack.shape), storage, quantizer)
            packed.write(0, self.backend.quantize(stack, scheme) if scheme else stack)
            matrices.append(TrainedMatrix(packed, source, view, quantizer, None))
        return matrices

    def adapt(self, name, matrices, rank):
        """Give stacks of one shape adapters that share their A, and whose B are one tensor."""
        count, height, width = matrices[0].view(matrices[0].parameter()).shape
        a = self.leaf(f"{name}.a", count, rank, width, std=width**-0.5)
        b = self.leaf(f"{name}.b", count, rank, len(matrices) * height, std=rank**-0.5)
        for matrix, part in zip(matrices, b.split(height, 2), strict=True):
            matrix.adapter = LowRank(a, part, 0.5)
            matrix.packed = matrix.packed.adapted(matrix.adapter.detach())

    def gradients(self, y, repeats=0):
        """Return the leaves' gradients on the host, having checked that their bits repeat."""
        leaves, dy = list(self.leaves.values()), self.random(*y.shape)
        with NanInNewMemory():
            first = torch.autograd.grad(y, leaves, dy, retain_graph=True)
        for _ in range(repeats):
            assert all(map(same_bits, torch.autograd.grad(y, leaves, dy, retain_graph=True), first))
        return {name: grad.cpu().float() for name, grad in zip(self.leaves, first, strict=True)}


def assert_like_the_reference(device, run, tolerance):
    ours, theirs = Side(triton, device), Side(reference, CPU)
    found = ours.gradients(run(ours), REPEATS)
    assert_gradients_match(found, theirs.gradients(run(theirs)), tolerance)


def linear(side, format, shape, tokens, activations="none", transposed=False, **parameter):
    count, height, width = shape
    stored = (count, width, height) if transposed else shape
    weight = side.leaf("weight", *stored, std=width**-0.5, **parameter)
    views = [lambda w: w.mT if transposed else w]
    matrices = side.matrices(weight, views, format, activations)
    (y,) = side.ops.linears(side.leaf("x", tokens, count * width), matrices)
    return y


@cases(
    [
        {"format": "fp8_block", "shape": (1, 131, 150), "tokens": 70, "activations": "dynamic"},
        {"format": "bf16", "shape": (3, 24, 40), "tokens": 131, "transposed": True, "dtype": BF16},
        {"format": "nvfp4", "shape": (1, 1, 32), "tokens": 1, "dtype": FP16},
        {"format": "mxfp4", "shape": (1, 40, 64), "tokens": 5, "frozen": True},
        {"format": "fp32", "shape": (1, 70, 67), "tokens": 67},
        {"format": "int8_channel", "shape": (2, 9, 40), "tokens": 3, "activations": "dynamic"},
        {"format": "int4", "shape": (1, 40, 160), "tokens": 5, "activations": "int8"},
    ],
    [
        {"format": "fp8_block", "shape": (1, 4096, 2048), "tokens": 701, "dtype": BF16},
        {"format": "bf16", "shape": (1, 49155, 256), "tokens": 130, "dtype": BF16},
        {"format": "fp32", "shape": (1, 128, 2048), "tokens": 701},
    ],
)
def test_linear(device, settings):
    tolerance = IN_FP32 if settings["format"] == "fp32" else IN_BF16
    assert_like_the_reference(device, functools.partial(linear, **settings), tolerance)


def experts(
    side,
    format="bf16",
    function=("silu",),
    shape=(5, 40, 72),
    tokens=9,
    top_k=2,
    activations="none",
    biased=False,
    interleaved=False,
    rank=0,
    **parameter,
):
    """Run a block in which every token takes expert 1, and none takes the first or the last.

    With `interleaved`, the parameters are transposed too, as gpt-oss's are.
    """
    count, inner, hidden = shape
    function = ActivationFunction(*function)
    parts = 1 if function.name == "relu2" else 2

    def stacks(name, parts, height, width):
        stored = (width, parts * height) if interleaved else (parts * height, width)
        weight = side.leaf(name, count, *stored, std=width**-0.5, **parameter)

        def view(part, w):
            return w.mT[:, part::parts] if interleaved else w.chunk(parts, 1)[part]

        views = [functools.partial(view, part) for part in range(parts)]
        return side.matrices(weight, views, format, activations)

    *gate, up = stacks("gate_up", parts, inner, hidden)
    (down,) = stacks("down", 1, hidden, inner)
    if rank:
        side.adapt("gate_up", [*gate, up], rank)
        side.adapt("down", [down], rank)
    biases = (None,) * 3
    if biased:
        both = side.leaf("gate_up_bias", count, 2 * inner)
        biases = both[:, 0::2], both[:, 1::2], side.leaf("down_bias", count, hidden)
    keys = torch.rand(tokens, count, generator=side.generator)
    if count > 1:
        keys[:, 1], keys[:, 0], keys[:, -1] = 2, -1, -1
    ids = keys.topk(top_k).indices.flip(1).to(side.device)
    block = ExpertWeights(gate[0] if gate else None, up, down, function, biases)
    x, topk_weights = side.leaf("x", tokens, hidden), side.leaf("topk_weights", tokens, top_k)
    return side.ops.experts(x, ids, topk_weights, block)


GPT_OSS = {"function": ("gpt_oss", 1.2, 1.702), "biased": True, "interleaved": True}


@cases(
    [
        {"shape": (5, 136, 40), "tokens": 133, "dtype": BF16},
        GPT_OSS,
        {"function": ("clamped_silu", 0.7), "format": "fp32", "shape": (4, 24, 70)},
        {"function": ("gelu_tanh",), "format": "fp32", "shape": (4, 24, 70)},
        {"function": ("relu2",), "format": "nvfp4", "shape": (5, 48, 32), "top_k": 3},
        {"format": "mxfp4", "shape": (1, 32, 64), "top_k": 1, "frozen": True},
        {"format": "int8", "shape": (4, 32, 64), "activations": "dynamic"},
        {"format": "nvfp4", "shape": (4, 32, 64), "rank": 3, "biased": True, "frozen": True},
        {"format": "fp32", "shape": (4, 24, 40), "rank": 17, "function": ("relu2",)},
    ],
    [
        {"shape": (16, 768, 2048), "tokens": 301, "top_k": 8, "rank": 16, "frozen": True},
        {"format": "fp8_block", "activations": "dynamic", "rank": 8, "frozen": True},
        {"shape": (16, 768, 2048), "tokens": 301, "top_k": 8, "format": "fp8_block", "dtype": BF16},
        {"shape": (128, 96, 160), "tokens": 1500, "top_k": 8},
        {**GPT_OSS, "shape": (8, 320, 320), "tokens": 300, "top_k": 4, "dtype": BF16},
    ],
)
def test_experts(device, settings):
    tolerance = IN_FP32 if settings.get("format") == "fp32" else IN_BF16
    assert_like_the_reference(device, functools.partial(experts, **settings), tolerance)


def test_experts_take_their_inputs_as_they_were_quantized(device):
    settings = {"format": "nvfp4", "shape": (4, 64, 64), "tokens": 12}
    assert_like_the_reference(
        device, functools.partial(experts, activations="dynamic", **settings), IN_BF16
    )
    rounded, plain = Side(reference, CPU), Side(reference, CPU)
    first = rounded.gradients(experts(rounded, activations="dynamic", **settings))
    second = plain.gradients(experts(plain, **settings))
    assert all((first[name] - grad).norm() > 0.08 * grad.norm() for name, grad in second.items())


def test_a_third_partys_experts_get_their_gradients_from_torch(device):
    ours, theirs = Side(triton, device, moe=reference), Side(reference, CPU)
    found, expected = (side.gradients(experts(side, **GPT_OSS)) for side in (ours, theirs))
    assert_gradients_match(found, expected, IN_FP32)


@cases([{"shape": (37, 3, 24)}, {"shape": (5, 1100)}], [{"shape": (1301, 7168)}])
def test_rms_norm(device, settings, monkeypatch):
    def run(side):
        *rows, width = settings["shape"]
        x = side.leaf("x", *rows, width + 3)[..., 3:]
        return side.ops.rms_norm(x, side.leaf("weight", width), 0.1)

    if not ON_A_GPU:
        monkeypatch.setattr(backward.norm, "_MOST_PROGRAMS", 2)
    assert_like_the_reference(device, run, IN_FP32)


@cases([{"biased": True}, {"biased": False}], [])
def test_layer_norm(device, settings):
    def run(side):
        x, weight = side.leaf("x", 37, 3, 24) + 2, side.leaf("weight", 24)
        bias = side.leaf("bias", 24) if settings["biased"] else None
        return side.ops.layer_norm(x, weight, bias, 0.1)

    assert_like_the_reference(device, run, IN_FP32)


def test_rotary(device):
    def run(side):
        return side.ops.rotary(side.leaf("x", 7, 3, 24), side.random(7, 10), side.random(7, 10))

    assert_like_the_reference(device, run, IN_FP32)


@cases(
    [
        {},
        {"renormalize": True},
        {"scoring": "sigmoid", "renormalize": True, "scale": 2.5},
        {"scoring": "sqrtsoftplus", "renormalize": True},
        {"scoring": "none"},
        {"scoring": "sparsemixer", "jitter": 0.4, "scale": 2.5},
    ],
    [],
)
def test_routing(device, settings):
    def run(side):
        return side.ops.route(side.leaf("logits", 3, 11), Routing(top_k=3, **settings), None)[1]

    assert_like_the_reference(device, run, IN_FP32)


def attention_gradients(problem, device, function):
    """Return what `function(tree, attention, dy, *inputs)` gives, whose bits must repeat."""
    tensors = [None if x is None else x.to(device) for x in (problem.dy, *problem.inputs)]
    run = functools.partial(function, *problem.on(device), *tensors)
    with NanInNewMemory():
        first = run()
    for _ in range(REPEATS):
        assert all(a is b is None or same_bits(a, b) for a, b in zip(run(), first, strict=True))
    return first


@cases(
    [
        {"length": 100},
        {"length": 100, "heads": 2, "kv_heads": 1, "window": 9, "sinks": True},
        {"length": 140, "heads": 1, "kv_heads": 1, "size": 72, "v_size": 48, "chunk": 50},
        {"length": 40, "heads": 2, "size": 136, "kv_dtype": torch.uint8, "sinks": True},
        {"length": 30, "heads": 2, "kv_heads": 1, "size": 256, "window": 9},
    ],
    [
        {"length": 500, "heads": 32, "kv_heads": 4, "size": 128},
        {"length": 1300, "size": 128, "kv_dtype": torch.uint8, "window": 1100},
        {"length": 500, "heads": 8, "size": 64, "window": 128, "sinks": True},
        {"length": 500, "size": 256},
    ],
)
def test_attention(device, settings):
    def run(tree, attention, dy, *inputs):
        return backward.attention(attention, dy, output.to(device), *inputs)

    problem = Problem(**settings)
    output, expected = problem.solution()
    assert_close_by_token(attention_gradients(problem, device, run), expected, IN_BF16)


@pytest.mark.parametrize("kv_dtype", [BF16, torch.uint8])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 1, 576), (20, 1, 576), (4, 2, 512)])
def test_latent_attention_and_heads_of_512_go_by_chunks(device, kv_dtype, heads, kv_heads, size):
    v_size = 512 if size > 512 else None
    problem = Problem(170 if heads == 4 else 40, heads, kv_heads, size, v_size, kv_dtype)
    problem.kv_scales = (2**-6,) * 2 if kv_dtype is torch.uint8 else (1.0, 1.0)
    assert not backward.supports_attention(kv_dtype, size)
    found = attention_gradients(problem, device, chunked_gradients)
    assert_close_by_token(found, problem.solution()[1], IN_FP32)


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "qwen3_moe", "lora": True},
        *(
            pytest.param({"name": n}, marks=() if ON_A_GPU else pytest.mark.long)
            for n in families.NAMES
        ),
    ],
    ids=str,
)
def test_a_models_gradients_repeat_and_are_like_torchs(device, settings, monkeypatch):
    """Both sides run the same forward pass, as another would route and clamp a little otherwise."""
    is_quick = settings.get("lora") and not ON_A_GPU
    model = families.model(settings["name"], **({"num_hidden_layers": 1} if is_quick else {}))
    if settings.get("lora"):
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            r=4, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
        )
        model = peft.get_peft_model(model, config)
    rollouts = [
        Rollout(prompt_ids=[5, 6], token_ids=[first, 5], logprobs=torch.zeros(2))
        for first in (5, 7, 8)
    ]
    policy = make_exact(copy.deepcopy(model).to(device), "bf16", backend="triton")
    found = gradients(policy, rollouts)
    for _ in range(min(REPEATS, 3)):
        assert all(same_bits(grad, found[key]) for key, grad in gradients(policy, rollouts).items())
    monkeypatch.delattr(triton, "backward")
    monkeypatch.setattr(Projection, "round_input", lambda _, x: x.bfloat16().float())
    expected = gradients(make_exact(model.to(device), "bf16", backend="triton"), rollouts)
    assert_gradients_match(found, expected, 0.04)
    assert not all(same_bits(grad, expected[key]) for key, grad in found.items())


class Operations(TorchDispatchMode):
    """Counts operations that are not views, and refuses any on a host tensor that has values."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for x in tree_leaves((args, kwargs, result)):
            assert not isinstance(x, torch.Tensor) or x.is_meta or not x.numel(), operation
        if not operation.is_view:
            self.counts[operation.overloadpacket.__name__] += 1
        return result


def backward_operations(monkeypatch, layers, format):
    """Count a backward pass at Qwen3-30B-A3B's shapes, on the meta device, where a wait raises."""
    counts, meta = collections.Counter(), torch.device("meta")
    monkeypatch.setattr(
        runtime, "launch", lambda kernel, *_, **__: counts.update([kernel.__name__])
    )
    monkeypatch.setattr(quantizing, "check_finite_shard", lambda part: None)
    monkeypatch.setattr(shards, "check_tensor", lambda tensor, name: None)
    monkeypatch.setattr(Element, "holds_nan", lambda *_: False)
    monkeypatch.setattr("lowroll.model.weights.fingerprints", lambda tensors: {})
    monkeypatch.setattr(snapshot, "digest", lambda tensors: b"")
    config = moe_types.config(
        "qwen3_moe",
        num_hidden_layers=layers,
        hidden_size=2048,
        num_experts=128,
        moe_intermediate_size=768,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    policy = meta_model(config).bfloat16().requires_grad_()
    policy.get_input_embeddings().requires_grad_(False)  # its gradient finds the distinct tokens
    plan = make_plan(policy, Precision(format))
    kernels = Kernels("triton", triton, triton, triton, meta)
    model = ExactForward(policy, ModelWeights(plan, kernels, "bf16")).refresh()
    tree = build_prefix_tree([[1] * 1024 + [last] * 512 for last in (2, 3)], True, meta)
    logits, _ = model(tree.ids, tree_batch(model, tree, triton, BF16), tree.indices)
    dy = torch.empty_like(logits)
    counts.clear()
    with Operations(counts):
        logits.backward(dy)
    assert all(p.grad is not None for p in policy.parameters() if p.requires_grad)
    return counts


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_a_layer_takes_at_most_150_operations_and_never_waits(monkeypatch, format):
    one, two = (backward_operations(monkeypatch, layers, format) for layers in (1, 2))
    layer = two - one
    assert {"_project_rows", "_sum_outer_products", "_key_value_grads"} <= layer.keys()
    assert layer.total() <= 150, layer
