"""Adapters in an engine's CUDA graphs, on a GPU or on the simulated device."""

import lora
import torch

from lowroll import Engine
from lowroll.engine import core_of

import families
from checks import assert_exact, gradients, same_rollouts


def sample(engine):
    return engine.generate([[3, 10, 17, 24], [5, 6]], max_tokens=3, ignore_eos=True)


def test_graphs_follow_adapters_that_come_change_and_go(device):
    hf_model = families.model("qwen3_moe", num_hidden_layers=1)
    options = {"device": device, "kv_cache_tokens": 256}
    engine, eager, plain = (Engine(hf_model, "nvfp4", **options) for _ in range(3))
    core_of(eager).runner.graphs = None
    base = sample(engine)
    engine.sync(lora.trained(plain, size=0))
    assert same_rollouts(sample(engine), base)

    results = [base]
    policy = lora.trained(plain)
    for each in (
        policy,
        lora.trained(plain, 1),
        lora.trained(plain, rank=20, targets=None),
        policy,
    ):
        for target in (engine, eager):
            target.sync(each)
        torch.empty(2**20, device=device).fill_(torch.nan)  # reuse what has been freed
        results.append(sample(engine))
        assert same_rollouts(results[-1], sample(eager))
        assert not same_rollouts(results[-1], results[-2])
    engine.sleep()
    engine.wake()
    assert same_rollouts(sample(engine), results[-1])

    assert_exact(policy, results[-1])
    gradients(policy, results[-1])
    torch.optim.AdamW(policy.parameters(), lr=1e-6).step()
    captured = dict(core_of(engine).runner.graphs._graphs)
    engine.sync(policy)
    assert not same_rollouts(sample(engine), results[-1])
    assert captured
    assert all(core_of(engine).runner.graphs._graphs[key] is x for key, x in captured.items())

    with policy.disable_adapter():
        engine.sync(policy)
    assert same_rollouts(sample(engine), base)
