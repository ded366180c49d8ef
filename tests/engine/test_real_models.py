"""Granite and SmolLM2, against transformers and against the simulation.

Rounding is chaotic: one activation that falls on the other side of a tie moves all that follow.
So end to end only the size of the error can agree, and exact agreement is shown module by module.
"""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import lowroll
from lowroll.engine import core_of
from lowroll.formats import FORMATS
from lowroll.model import InferenceModel
from lowroll.model.attention import Attention
from lowroll.model.moe import Mlp, Moe
from lowroll.policy.trainer_model import load
from lowroll.tasks import BUILT_IN_PROMPTS
from lowroll.train.config import OptimizerConfig
from lowroll.train.optimizer import AdamW

import folders
import simulation
from checks import assert_exact, gradients, same_rollouts
from outside import GRANITE, SMOLLM

PROMPTS = [f"Question: {text}\nAnswer:" for text in BUILT_IN_PROMPTS[:4]]


pytestmark = pytest.mark.slow


def hf_model(name, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def sample(engine):
    return engine.generate(PROMPTS, max_tokens=24, ignore_eos=True)


@pytest.mark.parametrize("name", [SMOLLM, pytest.param(GRANITE, marks=pytest.mark.exhaustive)])
def test_bf16_is_nearer_to_fp32_than_transformers_own_bf16(name):
    engine = lowroll.Engine(name, "bf16")
    rollouts = sample(engine)
    with torch.no_grad():
        exact, rounded = (
            torch.cat(lowroll.score(hf_model(name, dtype), rollouts))
            for dtype in (torch.float32, torch.bfloat16)
        )
    ours = torch.cat([rollout.logprobs for rollout in rollouts])
    assert (ours - exact).abs().mean() < 0.6 * (rounded - exact).abs().mean()
    assert (ours - exact).abs().median() < 0.01

    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = engine.generate([question], temperature=0, stop="\n", max_tokens=12)
    assert "Paris" in answer.text


def calls_of_each_module(engine, rollout):
    """Record the input and output of each attention and MLP, by the module's name."""
    calls = {}

    def record(module, args, options, output):
        x = args[0] if args else options["hidden_states"]
        calls[module.name] = x, output[0] if isinstance(output, tuple) else output

    for module in core_of(engine).model.decoder.modules():
        if isinstance(module, Attention | Mlp | Moe):
            module.register_forward_hook(record, with_kwargs=True)
    core_of(engine).scheduler.clear()
    engine.evaluate([rollout])
    return calls


@pytest.mark.parametrize("name", [SMOLLM, pytest.param(GRANITE, marks=pytest.mark.exhaustive)])
@torch.no_grad()
def test_fp8_is_the_simulated_model_and_batch_invariant(name, monkeypatch):
    engine = lowroll.Engine(name, "fp8_block", max_batch_tokens=64)
    rollouts = sample(engine)
    torch.set_num_threads(1)
    (alone,) = engine.generate(PROMPTS[:1], max_tokens=24, ignore_eos=True)
    torch.set_num_threads(2)
    assert same_rollouts([alone], rollouts[:1])
    ours = torch.cat([logprobs for logprobs, _ in engine.evaluate(rollouts)])
    monkeypatch.setattr(InferenceModel, "fuse_layers", lambda *_: None)  # hooks must see each part
    engine = lowroll.Engine(name, "fp8_block")
    assert same_rollouts(engine.generate(PROMPTS[:1], max_tokens=24, ignore_eos=True), [alone])
    calls = calls_of_each_module(engine, rollouts[2])

    model = hf_model(name)
    exact = simulation.distributions(model, rollouts)
    simulation.quantize_activations(simulation.quantize_weights(simulation.with_bf16_cache(model)))
    simulated = simulation.distributions(model, rollouts)
    our_kl, its_kl = ((x.exp() * (x - exact)).sum(1).median() for x in (ours, simulated))
    assert 1 / 1.5 < our_kl / its_kl < 1.5

    errors = []
    for module, (x, y) in calls.items():
        options = {}
        if module.endswith("self_attn"):
            angles = model.model.rotary_emb(x, torch.arange(x.shape[1])[None])
            options = {"position_embeddings": angles, "attention_mask": None}
        theirs = model.get_submodule(module)(x, **options)
        theirs = theirs[0] if isinstance(theirs, tuple) else theirs
        errors.append(((y - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median())
    assert len(errors) == 2 * model.config.num_hidden_layers
    assert torch.stack(errors).median() < 2e-6
    assert max(errors) < 5e-3  # quantizing moves a module's output by about 5e-2


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", FORMATS)
def test_granite_converts_to_every_format_and_generates_the_same_bits(format, tmp_path):
    def answer(engine):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        return engine.generate([question], temperature=0, max_tokens=12)

    out = folders.convert(GRANITE, tmp_path / "out", format)
    converted = answer(lowroll.Engine(out))
    shutil.rmtree(out)
    assert same_rollouts(converted, answer(lowroll.Engine(GRANITE, format)))
    assert "Paris" in converted[0].text


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
def test_granite_stays_exact_across_three_optimizer_steps(format):
    """Only two layers' experts are trained, so that this runs beside other tests."""
    policy = load(GRANITE, torch.bfloat16)
    for name, parameter in policy.named_parameters():
        parameter.requires_grad_("experts" not in name or ".0." in name or ".23." in name)
    engine = lowroll.Engine(policy, format)
    lowroll.make_exact(policy, format)
    optimizer = AdamW(
        {n: p for n, p in policy.named_parameters() if p.requires_grad}, OptimizerConfig()
    )
    seen = set()
    for step in range(4):
        rollouts = engine.generate(BUILT_IN_PROMPTS[2:3], n=2, max_tokens=6, top_k=20)
        assert_exact(policy, rollouts)
        seen.add(rollouts[0].logprobs[0].item())
        if step < 3:
            gradients(policy, rollouts)
            optimizer.step(1e-5, divisor=1)
            engine.sync(policy)
    assert len(seen) == 4
