"""Routing replay on transformers models of every family."""

import copy
import sys
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from lowroll import Engine, LowrollError, score
from lowroll.planning import Role
from lowroll.policy.trainer_model import checkpoint_activations, compute_in_fp32

import families
import tiny
from checks import assert_gradients_match, gradients

PROMPTS = [list(range(20, 39)), [5, 6, 7]]


@pytest.fixture(scope="module", params=families.params(dense=False))
def family(request):
    """Return a model, its rollouts, the names of its routers, and a copy with other routers."""
    hf_model = families.model(request.param)
    engine = Engine(hf_model, kv_format="fp32")
    rollouts = engine.generate(PROMPTS, n=2, max_tokens=5, ignore_eos=True)
    routers = [entry.name for entry in engine.plan.entries if entry.role is Role.ROUTER]
    perturbed = copy.deepcopy(hf_model)
    for name in routers:
        perturbed.get_parameter(name).data.add_(
            torch.randn_like(perturbed.get_parameter(name)) * 0.05
        )
    return hf_model, rollouts, routers, perturbed


def experts_used(model, rollout, **options):
    """Return the sorted topk_ids [tokens, MoE layers, top_k] that the experts were handed."""
    seen = []

    def record(module, arguments):
        if len(arguments) > 1:
            seen.append(arguments[1])
        else:  # Llama 4 hands every expert every token, and zeroes those that it did not choose
            sizes = arguments[0].abs().amax(-1).view(module.num_experts, -1)
            seen.append(sizes.argmax(0)[:, None])

    blocks = (m for name, m in model.named_modules() if name.endswith(".experts"))
    hooks = [experts.register_forward_pre_hook(record) for experts in blocks]
    score(model, [rollout], **options)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, dim=1).sort().values


def test_a_perturbed_trainer_takes_the_recorded_experts(family):
    _, rollouts, routers, perturbed = family
    recorded = rollouts[0].experts.long().sort().values
    assert torch.equal(experts_used(perturbed, rollouts[0], replay=True), recorded)
    assert not torch.equal(experts_used(perturbed, rollouts[0]), recorded)
    found = gradients(perturbed, rollouts, replay=True)
    assert all(found[name].any() for name in routers)


def test_replaying_its_own_routes_changes_nothing(family):
    hf_model, rollouts, *_ = family
    assert_close(score(hf_model, rollouts, replay=True), score(hf_model, rollouts))
    assert_gradients_match(
        gradients(hf_model, rollouts, replay=True), gradients(hf_model, rollouts), 1e-4
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_each_pass_with_its_own_routes(family, reentrant):
    _, rollouts, _, perturbed = family
    policy = copy.deepcopy(perturbed).train()
    policy.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def of_two_passes(model):
        model.zero_grad()
        sum(score(model, [each], replay=True)[0].sum() for each in rollouts[1:3]).backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    assert_gradients_match(of_two_passes(policy), of_two_passes(perturbed), 1e-4)


@pytest.fixture
def process_group(monkeypatch):
    """Start a process group of one rank on the loopback interface, which is all that DDP needs."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def with_lora(model):
    """Add adapters to attention and the experts. They start at zero, so they change no result."""
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=experts)
    return peft.get_peft_model(model, config)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "peft": with_lora,
    "peft in ddp": lambda model: DistributedDataParallel(with_lora(model)),
}


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_policy_replays_as_the_bare_one_does(wrapper):
    hf_model = tiny.model("granitemoe")
    rollouts = Engine(hf_model).generate(PROMPTS, n=2, max_tokens=5, ignore_eos=True)
    # Routes that the policy would not choose, so that a replay that does nothing shows.
    rollouts = [replace(r, experts=(r.experts + 1) % 6) for r in rollouts]
    policy = WRAPPERS[wrapper](copy.deepcopy(hf_model))
    expected = torch.cat(score(hf_model, rollouts, replay=True))
    with torch.no_grad():
        assert (torch.cat(score(policy, rollouts)) - expected).abs().max() > 1e-2
        assert_close(torch.cat(score(policy, rollouts, replay=True)), expected)
    found = gradients(policy, rollouts, replay=True)
    assert any(gradient.any() for name, gradient in found.items() if ".experts." in name)


class CustomConfig(transformers.MixtralConfig):
    model_type = "custom"


class CustomModel(transformers.MixtralForCausalLM):
    """A model that transformers' auto classes do not know."""

    config_class = CustomConfig


def test_a_custom_model_class_replays_even_on_the_transformers_that_verl_needs(monkeypatch):
    hf_model = families.model("mixtral")
    rollouts = Engine(hf_model).generate(PROMPTS, max_tokens=5, ignore_eos=True)
    rollouts = [replace(r, experts=(r.experts + 1) % 4) for r in rollouts]
    expected = score(hf_model, rollouts, replay=True)
    settings = hf_model.config.to_dict()
    del settings["model_type"]
    policy = CustomModel(CustomConfig(**settings)).eval()
    policy.load_state_dict(hf_model.state_dict())
    monkeypatch.setattr("transformers.__version__", "5.10.4")
    assert_close(score(policy, rollouts, replay=True), expected)


def test_a_model_stored_in_bf16_can_compute_in_fp32(family):
    hf_model, rollouts, *_ = family
    bf16_model = copy.deepcopy(hf_model)
    for parameter in bf16_model.parameters():
        parameter.data = parameter.data.bfloat16()
    compute_in_fp32(bf16_model)
    checkpoint_activations(bf16_model)
    # Nemotron's layers round their input to the type that their norms are stored in.
    rounds = hf_model.config.model_type == "nemotron_h"
    assert_close(
        score(bf16_model, rollouts),
        score(hf_model, rollouts),
        rtol=0,
        atol=1e-2 if rounds else 1e-5,
    )
    ours = gradients(bf16_model, rollouts, replay=True)
    assert_gradients_match(ours, gradients(hf_model, rollouts), 5e-2 if rounds else 1e-2)
    assert {parameter.dtype for parameter in bf16_model.parameters()} == {torch.bfloat16}


def test_bad_input():
    hf_model = tiny.model("granitemoe")
    (good,) = Engine(hf_model).generate(PROMPTS[1:], max_tokens=2, ignore_eos=True)
    for experts, message in [
        (None, "Rollout 1 has no recorded experts"),
        (good.experts[1:], r"needs integers \[4, 2, 3\]"),
        (good.experts + 4, "not among the 6"),
    ]:
        with pytest.raises(LowrollError, match=message):
            score(hf_model, [good, replace(good, experts=experts)], replay=True)
    with pytest.raises(LowrollError, match="has no experts"):
        score(tiny.model("llama"), [good], replay=True)
