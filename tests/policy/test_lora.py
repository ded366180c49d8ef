"""`lora_policy`: the engine's bits and PEFT's gradients, on the engine's own packed weights."""

import copy
import pickle

import lora
import peft
import pytest
import torch

from lowroll import Engine, LowrollError, lora_policy, score
from lowroll.engine import core_of
from lowroll.formats import FORMATS
from lowroll.kernels.cpu.packing import PackedWeight
from lowroll.policy.exact import forward

import families
import simulation
import tiny
from checks import assert_exact, assert_gradients_match, gradients, same_bits, same_rollouts

PROMPTS = [[(7 * i + 3) % 250 for i in range(37)], [5, 6, 7], [5, 6, 7, 8, 9]]
PRECISIONS = [{"format": format} for format in FORMATS]
PRECISIONS += [{"format": "nvfp4", "activations": "int8", "quantize_head": True}]


def sample(engine, **settings):
    return engine.generate(PROMPTS, n=2, max_tokens=6, ignore_eos=True, **settings)


@pytest.fixture(scope="module", params=families.params())
def hf_model(request):
    return families.model(request.param)


def test_no_bit_differs_over_three_steps(hf_model, request):
    """The families take the precisions in turn."""
    turn = list(families.NAMES).index(request.node.callspec.params["hf_model"])
    engine = Engine(hf_model, **PRECISIONS[turn % len(PRECISIONS)])
    policy = lora.trained(engine, size=0)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    rollouts = sample(engine)
    for step in range(3):
        gradients(policy, rollouts)
        optimizer.step()
        assert not torch.equal(score(policy, rollouts[:1])[0], rollouts[0].logprobs)
        engine.sync(policy)
        rollouts = sample(engine, seed=step, temperature=0.7, top_k=40)
        assert_exact(policy, rollouts)


def test_logprobs_and_gradients_are_those_of_peft_on_the_dequantized_model(hf_model):
    engine = Engine(hf_model, "nvfp4", kv_format="fp32")
    policy = lora.trained(engine)
    engine.sync(policy)
    rollouts = sample(engine, temperature=0.8)
    rounded = simulation.with_nvfp4_weights(copy.deepcopy(hf_model), engine.plan.entries)
    in_peft, peft_gradients = lora.in_peft(rounded, policy)
    gradients(in_peft, rollouts)
    for theirs, rollout in zip(score(in_peft, rollouts), rollouts, strict=True):
        assert (theirs - rollout.logprobs).abs().max() < 1e-3
    # At a first token, the delta rule's norm divides by q·k, and fp32 leaves that few digits.
    tolerance = 3e-3 if hf_model.config.model_type in ("qwen3_5_moe", "qwen3_next") else 3e-4
    assert_gradients_match(gradients(policy, rollouts), peft_gradients(), tolerance)


@pytest.fixture
def engine():
    return Engine(families.model("granitemoe"), "nvfp4")


def test_a_new_policy_is_the_engine_and_has_only_adapters(engine):
    policy = lora_policy(engine)
    assert_exact(policy, sample(engine))
    names = [name for name, _ in policy.named_parameters()]
    assert names[:2] == [f"model.layers.0.self_attn.q_proj.lora_{key}" for key in "AB"]
    assert all(".self_attn." in name for name in names)
    assert list(policy.state_dict()) == names


def test_training_allocates_no_packed_weight_and_decodes_none(engine, monkeypatch):
    rollouts = sample(engine)
    for method in ("__init__", "decoded", "read"):
        monkeypatch.setattr(PackedWeight, method, None)
    policy = lora.trained(engine)
    assert len(gradients(policy, rollouts)) == len(list(policy.parameters()))
    engine.sync(policy)


@pytest.mark.parametrize("size", [0, 0.03])
def test_an_update_at_a_millionth_moves_the_rollouts(engine, size):
    policy = lora.trained(engine, targets=None, size=size)
    engine.sync(policy)
    before = sample(engine)
    gradients(policy, before)
    torch.optim.AdamW(policy.parameters(), lr=1e-6, weight_decay=0).step()
    engine.sync(policy)
    after = sample(engine)
    assert not any(same_bits(a.logprobs, b.logprobs) for a, b in zip(before, after, strict=True))
    assert_exact(policy, after)


def test_with_its_adapters_off_the_policy_is_the_base_even_inside_a_graph(engine):
    base = sample(engine)
    policy = lora.trained(engine)
    engine.sync(policy)
    rollouts = sample(engine)
    expected = copy.deepcopy(gradients(policy, rollouts))
    policy.zero_grad()
    logprobs = torch.cat(score(policy, rollouts))
    with policy.disable_adapter():
        assert_exact(policy, base)
    assert same_rollouts(sample(engine), rollouts)
    (logprobs * torch.arange(len(logprobs)).cos()).sum().backward()
    assert all(same_bits(p.grad, expected[name]) for name, p in policy.named_parameters())


def test_checkpointing_and_the_heads_chunks_change_no_gradient(engine, monkeypatch):
    policy = lora.trained(engine)
    rollouts = sample(engine, temperature=0.7) + sample(engine, top_p=0.8)
    expected = copy.deepcopy(gradients(policy, rollouts))
    policy.gradient_checkpointing_disable()
    monkeypatch.setattr(forward, "_HOST_LOGITS", 5 * policy.config.vocab_size)
    assert_gradients_match(gradients(policy, rollouts), expected, 1e-5)


def test_the_graph_holds_one_input_for_each_layer_and_no_logits(engine):
    policy, rollouts = lora.trained(engine), sample(engine)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        score(policy, rollouts)
    config = policy.config
    widths = [x.shape[-1] for x in saved if x.is_floating_point() and x.ndim > 1]
    # Beside the layers' inputs, there are those of the last norm and of the head.
    assert widths == [config.hidden_size] * (config.num_hidden_layers + 2)


@pytest.mark.parametrize("format", ["fp8_block", "int8"])
def test_packed_gradients_are_those_of_the_decoded_weights(format, monkeypatch):
    engine = Engine(families.model("gpt_oss"), format)
    policy = lora.trained(engine)
    rollouts = sample(engine)
    packed = copy.deepcopy(gradients(policy, rollouts))
    monkeypatch.delattr(PackedWeight, "multiply_transposed")
    assert_gradients_match(packed, gradients(policy, rollouts), 1e-4)


def test_static_scales_and_an_fp8_cache_stay_exact():
    settings = {"activations": "static", "kv_format": "fp8", "calibration": PROMPTS}
    engine = Engine(families.model("deepseek_v3"), "nvfp4", **settings)
    policy = lora.trained(engine)
    engine.sync(policy)
    engine.calibrate(PROMPTS[1:])
    assert_exact(policy, sample(engine))


def test_a_policy_goes_on_from_the_engines_adapters(engine):
    first = lora.trained(engine)
    engine.sync(first)
    rollouts = sample(engine)
    for policy in (lora_policy(engine), lora_policy(engine, 4, 8), copy.deepcopy(first)):
        assert_exact(policy, rollouts)
        torch.nn.init.zeros_(next(policy.parameters()))
    assert_exact(first, rollouts)
    assert same_rollouts(sample(engine), rollouts)
    with pytest.raises(LowrollError, match="another rank and targets"):
        lora_policy(engine, rank=8, targets="q_proj")
    with pytest.raises(LowrollError, match="cannot be pickled"):
        pickle.dumps(first)


def test_a_backward_pass_refuses_weights_or_adapters_that_have_changed(engine):
    policy, rollouts = lora.trained(engine), sample(engine)
    loss = torch.cat(score(policy, rollouts)).sum()
    engine.sync(families.model("granitemoe", seed=1))
    assert core_of(engine).weights.adapters is None
    with pytest.raises(LowrollError, match="Call backward"):
        loss.backward()
    for is_checkpointing in (True, False):
        policy.is_gradient_checkpointing = is_checkpointing
        loss = torch.cat(score(policy, rollouts)).sum()
        torch.nn.init.normal_(next(policy.parameters()), std=0.01)
        with pytest.raises(LowrollError, match="The adapters were changed"):
            loss.backward()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["q_prj"]}, "'q_prj' matches no linear layer.*'q_proj'"),
        ({"targets": "router"}, "'router' matches no linear layer"),
        ({"targets": ["lm_head"]}, "'lm_head' matches no linear layer"),
        ({"targets": []}, "targets is empty"),
        ({"targets": 3}, "targets must be a list"),
        ({"rank": 0}, "rank must be at least 1"),
        ({"rank": 10**6}, "rank must be at most"),
        ({"alpha": float("nan")}, "alpha must be a positive number"),
        ({"alpha": "32"}, "alpha must be a positive number"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(engine, settings, message):
    with pytest.raises(LowrollError, match=message):
        lora_policy(engine, **settings)


def test_a_model_is_no_engine():
    with pytest.raises(LowrollError, match="needs an Engine in this process"):
        lora_policy(tiny.model("llama"))


def test_the_default_targets_leave_out_what_peft_cannot_load(tmp_path):
    hf_model = families.model("nemotron_h")
    policy = lora_policy(Engine(hf_model))
    assert any("mixer.in_proj" in name for name in policy.state_dict())
    policy.save_pretrained(tmp_path)
    peft.PeftModel.from_pretrained(hf_model, tmp_path)
