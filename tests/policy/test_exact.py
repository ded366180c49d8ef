"""Exact mode: the same bits as the engine, and the gradients of a straight-through simulation."""

import copy
from functools import partial

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowroll import Engine, LowrollError, make_exact, score
from lowroll.formats import FORMATS
from lowroll.policy.exact.digest import row_sums
from lowroll.policy.exact.tree import build_prefix_tree
from lowroll.policy.trainer_model import checkpoint_activations
from lowroll.weights.quantizing import write_shard

import families
import simulation
import tiny
from checks import assert_exact, assert_gradients_match, gradients, same_bits

PROMPTS = [[(7 * i + 3) % 250 for i in range(37)], [5, 6, 7], [5, 6, 7, 8, 9]]
TRUNCATED = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}


def sample(engine, **settings):
    return engine.generate(PROMPTS, n=2, max_tokens=6, ignore_eos=True, **settings)


@pytest.fixture(scope="module", params=families.params())
def hf_model(request):
    return families.model(request.param)


PRECISIONS = [{"format": format} for format in FORMATS]
PRECISIONS += [{"format": format, "activations": "int8"} for format in ("nvfp4", "mxfp4", "int4")]


@pytest.mark.parametrize("is_rest", [False, pytest.param(True, marks=pytest.mark.long)])
def test_no_bit_differs_in_any_format(hf_model, is_rest, request):
    """Each family takes every third precision in turn, and the others in the long tier."""
    turn = list(families.NAMES).index(request.node.callspec.params["hf_model"])
    for index, precision in enumerate(PRECISIONS):
        if bool((index + turn) % 3) == is_rest:
            rollouts = sample(Engine(hf_model, **precision), **(TRUNCATED if index % 2 else {}))
            assert_exact(make_exact(copy.deepcopy(hf_model), **precision), rollouts)


def test_no_bit_differs_with_calibrated_scales_after_an_update(hf_model):
    engine = Engine(hf_model, "nvfp4", activations="static", kv_format="fp8", calibration=PROMPTS)
    policy = make_exact(copy.deepcopy(hf_model), engine)
    before = sample(engine, **TRUNCATED)
    gradients(policy, before)
    assert not policy.forward.quantized.packed  # it has read the engine's
    torch.optim.AdamW(policy.parameters(), lr=1e-2).step()
    with pytest.raises(AssertionError):
        assert_exact(policy, before)
    assert torch.cat(score(policy, before)).isfinite().all()  # though some are now cut off
    engine.sync(policy)
    engine.calibrate(PROMPTS[1:])
    assert_exact(policy, sample(engine, **TRUNCATED))


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_gradients_are_those_of_the_hf_model_on_the_rounded_weights(hf_model, format):
    engine = Engine(hf_model, format, kv_format="fp32")
    rollouts = sample(engine, temperature=0.8, top_k=100)
    rounded = simulation.with_nvfp4_weights(copy.deepcopy(hf_model), engine.plan.entries)
    policy = make_exact(copy.deepcopy(hf_model), engine)
    if format == "nvfp4":
        checkpoint_activations(policy)
    # At a first token, the delta rule's norm divides by q·k, and fp32 leaves that few digits.
    tolerance = 3e-3 if hf_model.config.model_type in ("qwen3_5_moe", "qwen3_next") else 3e-4
    assert_gradients_match(gradients(policy, rollouts), gradients(rounded, rollouts), tolerance)


def test_gradients_pass_straight_through_rounded_activations_and_cache():
    hf_model = tiny.model("granitemoe")
    engine = Engine(hf_model, "fp8_block", kv_format="fp8", calibration=PROMPTS)
    rollouts = sample(engine)
    simulated = simulation.with_fp8_cache(
        copy.deepcopy(hf_model), engine.calibration.scales.kv.values()
    )
    simulation.quantize_activations(simulation.quantize_weights(simulated))
    # One activation on the other side of a tie changes all that follows, so those are left out.
    rollouts = [r for r in rollouts if simulation.gaps(simulated, [r]).max() < 1e-4]
    assert len(rollouts) >= 2
    unrounded = gradients(hf_model, rollouts)
    ours = gradients(make_exact(hf_model, engine), rollouts)
    assert_gradients_match(ours, gradients(simulated, rollouts), 1e-3)
    with pytest.raises(AssertionError):
        assert_gradients_match(ours, unrounded, 1e-2)


@pytest.mark.parametrize(("format", "activations"), [("int8", "dynamic"), ("nvfp4", "int8")])
def test_gradients_pass_straight_through_int8_inputs(format, activations):
    hf_model = tiny.model("granitemoe", num_hidden_layers=1, **tiny.GROUPED)
    engine = Engine(hf_model, format, activations=activations, kv_format="fp32")
    simulated = copy.deepcopy(hf_model)
    if format == "int8":
        rounded = partial(simulation.int8_groups, scale_dtype=torch.bfloat16)
        simulation.quantize_weights(simulated, rounded)
    else:
        simulation.with_nvfp4_weights(simulated, engine.plan.entries)
    weight_only = copy.deepcopy(simulated)
    simulation.quantize_activations(simulated, simulation.int8_groups)
    rollouts = [r for r in sample(engine) if simulation.gaps(simulated, [r]).max() < 1e-4]
    assert len(rollouts) >= 2
    ours = gradients(make_exact(hf_model, engine), rollouts)
    assert_gradients_match(ours, gradients(simulated, rollouts), 1e-3)
    with pytest.raises(AssertionError):
        assert_gradients_match(ours, gradients(weight_only, rollouts), 1e-3)


DATA_MOVEMENT = """_to_copy _unsafe_view alias cat clone detach empty expand full index index_select
    lift_fresh new_zeros ones select slice split split_with_sizes stack t transpose permute unbind
    unsqueeze squeeze view gather new_ones new_full"""
ROUNDED_ONCE = "add add_ mul mul_ div div_ neg clamp eq"  # IEEE 754 fixes each element's result


class UnknownOps(TorchDispatchMode):
    """Collects the operations on floats that are not known to be batch-invariant."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        name = operation.overloadpacket.__name__
        is_known = name in f"{DATA_MOVEMENT} {ROUNDED_ONCE}".split() and "alpha" not in (
            kwargs or {}
        )
        if any(x.is_floating_point() for x in tensors) and not is_known:
            self.names.add(name)
        return result


def test_a_forward_pass_dispatches_only_batch_invariant_operations(hf_model):
    rollouts = sample(Engine(hf_model, "fp8_block"), **TRUNCATED)
    policy = make_exact(copy.deepcopy(hf_model), "fp8_block")
    with UnknownOps() as exact:
        score(policy, rollouts)
    with UnknownOps() as plain:
        score(hf_model, rollouts[2:3])
    assert exact.names == set()
    assert "mm" in plain.names


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.filterwarnings("ignore:No scales are stored")
def test_ragged_bf16_models_on_each_backend_and_any_threads(name, backend):
    policy = tiny.model(name).bfloat16()
    options = {"kv_format": "fp8", "backend": backend}
    rollouts = sample(Engine(policy, "fp8", keep=["o_proj"], **options), temperature=0)
    make_exact(policy, "fp8", keep=["o_proj"], **options)
    torch.set_num_threads(3)
    assert_exact(policy, rollouts)
    assert_exact(policy, rollouts[::-3])
    assert all(g.dtype == torch.bfloat16 and g.any() for g in gradients(policy, rollouts).values())


def test_the_model_keeps_its_names_and_can_be_saved_and_copied(tmp_path):
    hf_model = tiny.model("granitemoe")
    policy = make_exact(copy.deepcopy(hf_model))
    rollouts = sample(Engine(hf_model, "fp8"))
    assert_close(policy.state_dict(), hf_model.state_dict(), rtol=0, atol=0)
    policy.save_pretrained(tmp_path)
    assert_exact(policy, sample(Engine(tmp_path, "fp8")))
    frozen = copy.deepcopy(policy)
    policy.model.norm.weight.data.mul_(2)  # which no version counter sees
    policy.model.layers[0].self_attn.o_proj.weight.data.neg_()
    assert_exact(frozen, rollouts)
    assert_exact(policy, sample(Engine(policy, "fp8")))


def test_weights_are_quantized_once_an_update(monkeypatch):
    policy = make_exact(tiny.model("granitemoe"))
    calls = []
    rollouts = sample(Engine(policy, "fp8"))

    def write(weight, shard, *others):
        calls.append(shard.entry.scheme)
        write_shard(weight, shard, *others)

    monkeypatch.setattr("lowroll.model.weights.write_shard", write)
    gradients(policy, rollouts)
    stale = torch.cat(score(policy, rollouts)).sum()
    assert not calls
    with torch.no_grad():
        policy.model.layers[0].self_attn.q_proj.weight.mul_(2)
    score(policy, rollouts)
    score(policy, rollouts)
    assert sum(map(bool, calls)) == 2 * (4 + 3)
    with pytest.raises(LowrollError, match="between this forward pass and its backward"):
        stale.backward()


def test_weights_that_only_change_places_are_quantized_again():
    policy = make_exact(tiny.model("granitemoe"))
    experts = policy.model.layers[0].block_sparse_moe.experts.down_proj
    experts.data.copy_(experts.data.roll(1, 0))
    assert_exact(policy, sample(Engine(policy, "fp8")))


@pytest.mark.parametrize("shape", [(4, 2**14), (6, 5000), (3, 7)])
def test_a_devices_hash_sees_order_and_signs(shape):
    x = torch.randn(shape).bfloat16()
    negated = x.clone()
    last = x.clone()
    negated[:2, 3] *= -1  # which would cancel in a weighted sum of 64-bit words
    last[-1, -1] += 1
    variants = [x, x.clone(), x.roll(1, 0), x.roll(2, 1), negated, last]
    sums = [tuple(torch.cat(row_sums(v.flatten().view(torch.uint8))).tolist()) for v in variants]
    assert sums[0] == sums[1]
    assert len(set(sums)) == len(variants) - 1


def lora(**changes):
    return peft.LoraConfig(
        r=4,
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
        **{"target_modules": ["q_proj", "o_proj"], **changes},
    )


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3"])
def test_a_reference_pass_before_backward_leaves_the_gradient_as_it_is(name, checkpoints):
    hf_model = families.model(name)
    base = sample(Engine(hf_model, "nvfp4"))
    if checkpoints:
        checkpoint_activations(hf_model)
    config = lora(target_modules=["o_proj", "kv_b_proj"], modules_to_save=["input_layernorm"])
    policy = make_exact(peft.get_peft_model(hf_model, config), "nvfp4")
    for norm in (p for name, p in policy.named_parameters() if "modules_to_save" in name):
        norm.data.mul_(1.5)
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]

    def loss(with_reference):
        total = torch.cat(score(policy, base)).sum()
        if with_reference:
            with policy.disable_adapter():
                assert_exact(policy, base)
        return total

    expected, found = (torch.autograd.grad(loss(each), trained) for each in (False, True))
    assert all(map(same_bits, found, expected))
    stale = loss(True)
    trained[0].data.mul_(2)
    with pytest.raises(LowrollError, match="between this forward pass and its backward"):
        stale.backward()


@pytest.mark.parametrize("wrap_first", [True, False])
def test_a_lora_policy_is_exact_and_trains_only_its_adapters(wrap_first):
    hf_model = tiny.model("granitemoe")
    engine = Engine(hf_model, "fp8", activations="none", kv_format="fp32")
    base = sample(engine)
    wrap = partial(peft.get_peft_model, peft_config=lora())
    policy = (
        make_exact(wrap(hf_model), engine) if wrap_first else wrap(make_exact(hf_model, engine))
    )
    engine.sync(policy)
    rollouts = sample(engine)
    assert_exact(policy, rollouts)
    found = gradients(policy, rollouts)
    assert len(found) == 16
    assert all("lora_" in name and gradient.any() for name, gradient in found.items())
    with policy.disable_adapter():
        assert_exact(policy, base)


def test_a_plain_forward_takes_padding_packing_and_labels():
    hf_model = tiny.model("qwen3_moe")
    policy = make_exact(copy.deepcopy(hf_model), "bf16", kv_format="fp32")
    ids = torch.randint(250, (2, 9))
    whole = policy(ids, labels=ids)
    theirs = hf_model(ids, labels=ids)
    assert_close((whole.logits, whole.loss), (theirs.logits, theirs.loss), rtol=0, atol=1e-4)
    assert torch.equal(policy(ids, logits_to_keep=2).logits, whole.logits[:, -2:])
    mask = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
    padded = policy(torch.stack([ids[0], ids[1].roll(3)]), attention_mask=mask).logits
    assert torch.equal(padded[1, 3:], whole.logits[1, :6])
    packed = policy(ids.view(1, -1), position_ids=torch.arange(9).repeat(2)[None]).logits
    assert torch.equal(packed.view_as(whole.logits), whole.logits)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=1, max_size=6))
def test_a_tree_holds_each_distinct_prefix_once(sequences):
    tree = build_prefix_tree(sequences, share=True, device=torch.device("cpu"))
    prefixes = [tuple(each[: end + 1]) for each in sequences for end in range(len(each))]
    assert len(tree.ids) == len(set(prefixes))
    for prefix, token in zip(prefixes, tree.indices, strict=True):
        path = tree.paths[tree.batch.sequences[token], : tree.batch.positions[token] + 1]
        assert tuple(tree.ids[path].tolist()) == prefix


def test_bad_input():
    hf_model = tiny.model("granitemoe")
    ids = torch.tensor([[1, 2, 3]])
    engine = Engine(hf_model, "fp8")
    policy = make_exact(copy.deepcopy(hf_model))
    for call, message in [
        (lambda: make_exact("a/name"), "must be a transformers model, not str"),
        (lambda: make_exact(hf_model, "fp9"), "Did you mean 'fp8'"),
        (lambda: make_exact(hf_model, "fp8_tensor", activations="static"), "Pass the engine"),
        (lambda: make_exact(hf_model, engine, kv_format="fp8"), "engine settles every setting"),
        (lambda: make_exact(tiny.model("llama"), engine), "another model"),
        (lambda: policy(ids + 300), "each from 0 to 258"),
        (lambda: policy(ids, position_ids=ids), "count up from 0"),
        (lambda: policy(ids, output_hidden_states=True), "takes no output_hidden_states"),
        (lambda: policy.generate(ids, max_new_tokens=2), "use the engine"),
        (lambda: score(policy, sample(engine), replay=True), "replays nothing"),
    ]:
        with pytest.raises(LowrollError, match=message):
            call()
    assert "forward" not in vars(hf_model)
