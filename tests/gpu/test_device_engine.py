"""Tiny models on the Triton backend, from generating to training."""

import copy
import functools
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowroll import Engine, Rollout, make_exact
from lowroll.engine import cache, core_of, graphs, runner
from lowroll.formats import Element
from lowroll.kernels import Kernels, reference, triton
from lowroll.kernels.reference.linear import PlainWeight
from lowroll.kernels.triton import runtime
from lowroll.model import ModelWeights, build_model
from lowroll.planning import Precision, make_plan, meta_model, read_config
from lowroll.weights import quantizing, shards_of

import families
from checks import assert_exact, assert_gradients_match, gradients, same_rollouts

PROMPTS = [[3, 10, 17, 24], [5, 6]]
ON_A_GPU = torch.cuda.is_available()
# The interpreter takes seconds for a step, so it gets one layer of the models that differ most.
SMALL = {"deepseek_v3": {"first_k_dense_replace": 0}}


def sample(engine, **settings):
    tokens = 12 if ON_A_GPU else 2
    return engine.generate(PROMPTS, max_tokens=tokens, ignore_eos=True, **settings)


@pytest.fixture
def _reference_rounds_inputs(monkeypatch):
    """Make the reference round inputs that are not quantized to BF16, as tensor cores take them.

    With an fp32 cache as well, both sides round the same values, and so route alike.
    """

    def allocate(shape, storage, quantizer=None):
        if quantizer is None and storage is not torch.float32:
            quantizer = lambda x: x.bfloat16().float()  # noqa: E731
        return PlainWeight(shape, storage, quantizer)

    monkeypatch.setattr(reference, "allocate", allocate)


MODELS = [("gpt_oss", "fp8_block"), ("deepseek_v3", "nvfp4")]
ONE_LAYER = {"gpt_oss", "deepseek_v3", "granitemoe", "qwen2_moe", "glm4_moe"}
FORMATS = ("bf16", "fp8_block", "nvfp4")
INTEGERS = [("granitemoe", "int8"), ("qwen2_moe", "int8_channel"), ("glm4_moe", "int4")]
if ON_A_GPU:
    MODELS = [*itertools.product(families.NAMES, FORMATS), *INTEGERS]
else:
    whole = zip((n for n in families.NAMES if n not in ONE_LAYER), itertools.cycle(FORMATS))
    MODELS += [pytest.param(*case, marks=pytest.mark.long) for case in (*whole, *INTEGERS)]


def model(name):
    if ON_A_GPU or name not in ONE_LAYER:
        return families.model(name)
    return families.model(name, num_hidden_layers=1, **SMALL.get(name, {}))


@pytest.mark.usefixtures("_reference_rounds_inputs")
@pytest.mark.parametrize(("name", "format"), MODELS)
def test_rollouts_agree_with_the_reference(device, name, format):
    hf_model = model(name)
    engine = Engine(hf_model, format, device=device, backend="triton", kv_format="fp32")
    oracle = Engine(hf_model, format, backend="reference", kv_format="fp32")
    rollouts = sample(engine, temperature=0.8)
    ours = torch.cat([rollout.logprobs for rollout in rollouts])
    pairs = zip(oracle.evaluate(rollouts), rollouts, strict=True)
    theirs = torch.cat([rows[range(len(rows)), r.token_ids] for (rows, _), r in pairs])
    # After any difference, FP8 activations round otherwise too.
    assert (ours - theirs).abs().median() < (0.1 if format == "fp8_block" else 0.02)


@pytest.mark.parametrize(("name", "format"), MODELS)
def test_exact_mode_holds(device, name, format):
    hf_model = model(name)
    engine = Engine(hf_model, format, device=device, backend="triton")
    rollouts = sample(engine, temperature=0.8)
    policy = make_exact(copy.deepcopy(hf_model).to(device), engine)
    assert_exact(policy, rollouts)
    # Rounding to BF16 moves a deeper model's gradients too far; test_gradients.py compares those.
    if format != "fp8_block" and not ON_A_GPU and name in ONE_LAYER:
        oracle = make_exact(hf_model, format, backend="reference")
        assert_gradients_match(gradients(policy, rollouts), gradients(oracle, rollouts), 0.05)


def test_a_tied_head_in_int8_is_exact_beside_4_bit_weights_with_int8_inputs(device):
    hf_model = model("granitemoe")
    options = {"activations": "int8", "quantize_head": True}
    engine = Engine(hf_model, "nvfp4", device=device, backend="triton", **options)
    rollouts = engine.generate(PROMPTS[1:], max_tokens=2, ignore_eos=True)
    policy = make_exact(copy.deepcopy(hf_model).to(device), engine)
    assert_exact(policy, rollouts)
    oracle = Engine(hf_model, "nvfp4", backend="reference", **options)
    found = {name: gradient.cpu() for name, gradient in gradients(policy, rollouts).items()}
    assert_gradients_match(found, gradients(make_exact(hf_model, oracle), rollouts), 0.05)


@pytest.mark.usefixtures("_reference_rounds_inputs")
@pytest.mark.parametrize(
    "name", families.SETTINGS if ON_A_GPU else ["granitemoe", "gpt_oss", "qwen2_moe", "glm4_moe"]
)
def test_gradients_pass_through_biases_and_scaled_logits(device, name):
    """Both are applied in place, to what a matmul returns."""
    hf_model = model(name)
    rollouts = [Rollout(prompt_ids=PROMPTS[1], token_ids=[7, 8], logprobs=torch.zeros(2))]
    exact = functools.partial(make_exact, format="bf16", kv_format="fp32")
    policy = exact(copy.deepcopy(hf_model).to(device), backend="triton")
    found = {name: gradient.cpu() for name, gradient in gradients(policy, rollouts).items()}
    assert_gradients_match(found, gradients(exact(hf_model, backend="reference"), rollouts), 0.05)


class FakeGraphCapturer:
    """A stand-in for CUDA's graphs where there is no GPU: a replay runs the step again."""

    def __init__(self, device):
        pass

    def __call__(self, step):
        result = step()
        return lambda: result.copy_(step()), result


def test_padded_replays_have_the_same_bits_and_a_sync_keeps_their_memory(device, monkeypatch):
    first, second = (families.model("gpt_oss", seed, num_hidden_layers=1) for seed in (0, 1))
    engine = Engine(first, "nvfp4", device=device, backend="triton")
    plain = Engine(second, "nvfp4", device=device, backend="triton")
    core_of(plain).runner.graphs = None
    core = core_of(engine)
    weights = core.weights
    if not ON_A_GPU:
        monkeypatch.setattr(graphs, "GraphCapturer", FakeGraphCapturer)
        core.runner.graphs = graphs.CudaGraphRunner(core.runner._forward, core.scheduler.kv_cache)
        weights.is_pinned = True

    def addresses():
        tensors = [x for m in weights.matrices.values() for w in m for x in w.operand[:3]]
        return [tensor.data_ptr() for tensor in (*tensors, *weights.vectors.values())]

    settings = {"n": 3, "max_tokens": 2, "top_p": 0.9, "ignore_eos": True}
    before = addresses()
    if ON_A_GPU:
        engine.generate(PROMPTS[1:], **settings)
    engine.sync(second.to(device))
    assert addresses() == before
    assert same_rollouts(*(each.generate(PROMPTS[1:], **settings) for each in (engine, plain)))
    assert {(4, 4), (64, 32)} <= core.runner.graphs._graphs.keys()


class OnlyOnTheDevice(TorchDispatchMode):
    """A mode in which any operation on a host tensor that has values fails."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for x in tree_leaves((args, kwargs, result)):
            assert not isinstance(x, torch.Tensor) or x.is_meta or not x.numel(), operation
        return result


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, Precision("fp8_block")) for name in (*families.SETTINGS, *families.VARIANTS)),
        ("granitemoe", Precision("int8", quantize_head=True)),
        ("granitemoe", Precision("int8_channel")),
        ("granitemoe", Precision("int4", activations="int8")),
    ],
    ids=lambda value: value.format if isinstance(value, Precision) else value,
)
def test_a_decode_step_neither_waits_for_the_device_nor_copies_to_it(name, precision, monkeypatch):
    """On the meta device no value can be read, so any step that the host waits on raises."""

    def launch(kernel, grid, *arguments, **options):
        assert all(x.is_meta for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
        launched.add(kernel.__name__)

    meta = torch.device("meta")
    hf_model = families.model(name)
    launched = set()
    monkeypatch.setattr(runtime, "launch", launch)
    monkeypatch.setattr(quantizing, "check_finite_shard", lambda part: None)
    monkeypatch.setattr(Element, "holds_nan", lambda *_: False)
    monkeypatch.setattr("lowroll.model.weights.fingerprints", lambda tensors: {})
    config = read_config(hf_model)
    empty = meta_model(config)
    plan = make_plan(empty, precision)
    weights = ModelWeights(plan, Kernels("triton", triton, triton, triton, meta), "fp8")
    model = build_model(empty, weights)
    weights.stage(shards_of(plan, hf_model.state_dict().items()))()
    model.ensure_positions(1)
    kv_cache = cache.KVCache(model, torch.uint8, pages=4, states=4)
    zeros = functools.partial(torch.zeros, dtype=torch.int64, device=meta)
    inputs = graphs.ModelInputs._make(zeros(2) for _ in graphs.ModelInputs._fields)
    inputs = inputs._replace(block_tables=zeros(2, 4))
    with torch.no_grad(), OnlyOnTheDevice():
        assert runner.forward(model, kv_cache, inputs).shape == (2, 259)
    assert {"_matmul", "_attention", "_combine"} <= launched
    assert {"_route", "_dispatch"} <= launched or name.endswith("+dense")
