"""The adapters' part of the GPU's benchmarks, on NVFP4 weights. gpu_figures.py runs it."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import lowroll

from gpu_engine import (
    BATCH,
    DEVICE,
    LAYERS,
    LONG,
    SHORT,
    prompts,
    random_policy,
    seconds,
    step_seconds,
)
from harness import TOY, show

TARGETS = {"Attention": ["self_attn"], "Attention and experts": ["self_attn", "experts"]}
if TOY:
    TARGETS = {"The output projection": ["o_proj"]}
GROUPS, SAMPLES, NEW = (1, 2, 1) if TOY else (4, 8, 256)
STEPS = 1 if TOY else 2
GIB = 2**30


def packed_engine() -> lowroll.Engine:
    """Build an engine, and free the few BF16 layers that it was made from."""
    options = {"backend": "triton", "kv_cache_tokens": 2**14}
    return lowroll.Engine(random_policy(LAYERS), "nvfp4", device=DEVICE, **options)


@contextmanager
def timed(times: dict[str, float], name: str) -> Iterator[None]:
    """Add the time of some work on the GPU to `times[name]`."""
    start = time.perf_counter()
    yield
    torch.get_device_module(DEVICE).synchronize()
    times[name] += time.perf_counter() - start


def grpo_step(
    engine: lowroll.Engine, policy: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[dict[str, float], int]:
    """Take a step with random rewards. Return its parts' times, and how many logprobs differed."""
    times = dict.fromkeys(("Generate", "Score", "Backward", "Optimizer", "Sync"), 0.0)
    differing = 0
    with timed(times, "Generate"):
        samples = engine.generate(
            prompts(GROUPS, SHORT), n=SAMPLES, max_tokens=NEW, ignore_eos=True
        )
    for first in range(0, len(samples), SAMPLES):
        group = samples[first : first + SAMPLES]
        with timed(times, "Score"):
            logprobs = torch.stack(lowroll.score(policy, group))
        sampled = torch.stack([sample.logprobs for sample in group]).to(DEVICE)
        differing += int((logprobs.view(torch.int32) != sampled.view(torch.int32)).sum())
        rewards = torch.rand(SAMPLES, 1, device=DEVICE)
        advantages = (rewards - rewards.mean()) / rewards.std()
        with timed(times, "Backward"):
            (-(logprobs - sampled).exp() * advantages / GROUPS).mean().backward()
    with timed(times, "Optimizer"):
        optimizer.step()
        optimizer.zero_grad()
    with timed(times, "Sync"):
        engine.sync(policy)
    return times, differing


def training(engine: lowroll.Engine, policy: torch.nn.Module) -> dict[str, str]:
    """Take some steps. Report the last one's times, and the peak memory of all."""
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-5, fused=True)
    gc.collect()
    if not TOY:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    steps = [grpo_step(engine, policy, optimizer) for _ in range(STEPS)]
    peaks = torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved
    allocated, reserved = (0 if TOY else peak() / GIB for peak in peaks)
    return {
        **{f"{name}, s": f"{each:.3f}" for name, each in steps[-1][0].items()},
        "Peak GiB (22)": f"{allocated:.1f}",
        "Reserved": f"{reserved:.1f}",
        "Differing": f"{sum(count for _, count in steps)} of {STEPS * GROUPS * SAMPLES * NEW}",
    }


def rollout_seconds(engine: lowroll.Engine) -> list[float]:
    """Time a long prompt, a step of many sequences, and a step of a long one."""
    prefill = seconds(lambda: engine.generate(prompts(1, LONG), max_tokens=1))
    return [prefill, step_seconds(engine, BATCH, SHORT), step_seconds(engine, 1, LONG)]


def main() -> None:
    steps, speeds = {}, []
    for name, targets in TARGETS.items():
        engine = packed_engine()
        policy = lowroll.lora_policy(engine, rank=16, targets=targets)
        steps[name] = training(engine, policy)
        if not TOY:
            adapted = rollout_seconds(engine)
            with policy.disable_adapter():
                engine.sync(policy)
            pairs = zip(rollout_seconds(engine), adapted, strict=True)
            speeds.append([name, *(f"{1e3 * b:.1f} ms, {a / b:.0%}" for a, b in pairs)])
        del engine, policy
    header = "Prefill of 8,000", f"Decode {BATCH}", "Decode 1 at 8k"
    show(["Rank 16, and its speed to none (85%; 70%)", *header], *speeds)
    rows = ([name, *figures.values()] for name, figures in steps.items())
    show(["A LoRA step", *steps[name]], *rows)
