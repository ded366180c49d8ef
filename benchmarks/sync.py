"""Syncing Granite on 2 threads, in process and over HTTP: whole, as a delta, and as adapters.

In block FP8, the peers only quantize the same matrices. The delta follows one AdamW step at a
learning rate of 1e-6 on the BF16 weights, with the gradient of 4 GSM8K solutions. Adapters of rank
16 are timed beside a whole sync in NVFP4, each by the median of 5 after 2 to warm up.

python benchmarks/sync.py GSM8K_FOLDER
python benchmarks/sync.py adapters
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import lowroll
from lowroll.tasks import gsm8k

import quantize
from harness import FAIR_MALLOC, GRANITE, TOY, measure_apart, report, server, show, toy_folder

ROUNDS = 1 if TOY else 5
TARGETS = {"attention": ["self_attn"], "attention and experts": ["self_attn", "experts"]}


def timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def race(policy: PreTrainedModel) -> dict[str, float]:
    """Measure the median seconds of a sync, and of the two fastest peers' quantizers."""
    if TOY:
        peers = {"in place of a peer": quantize.lowroll_in("fp8_block")}
    else:
        every = quantize.block_fp8(quantize.with_peers())
        peers = {name: every[name] for name in ("torch.compile", "verl")}
    engine = lowroll.Engine(policy, "fp8")
    tensors = policy.state_dict()
    matrices = [tensors[e.name].flatten(0, -2) for e in engine.plan.entries if e.scheme]
    runs: dict[str, Callable[[], object]] = {"lowroll, the whole sync": lambda: engine.sync(policy)}
    for name in peers:
        runs[f"{name}, quantizing only"] = lambda run=peers[name][0]: list(map(run, matrices))
    times = [{name: timed(run) for name, run in runs.items()} for _ in range(ROUNDS + 1)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in runs}


def step(policy: PreTrainedModel, data: Path) -> float:
    """Take an optimizer step, and return the share of weights that it changed."""
    # The gradients come from a copy in fp32, which is faster on most CPUs.
    fp32_copy = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    texts = [f"{p.question}\n{p.answer}" for p in gsm8k.load("train", data)[:4]]
    ids = AutoTokenizer.from_pretrained(GRANITE)("\n\n".join(texts), return_tensors="pt")[
        "input_ids"
    ]
    fp32_copy(ids, labels=ids).loss.backward()
    changed = 0
    for parameter, wide in zip(policy.parameters(), fp32_copy.parameters(), strict=True):
        parameter.grad = wide.grad.bfloat16()
        torch.optim.AdamW([parameter], lr=1e-6).step()
        parameter.grad = None
        changed += int((parameter != wide).sum())
    return changed / policy.num_parameters()


def deltas(policy: PreTrainedModel, data: Path) -> None:
    rows = [["over HTTP", "MiB", "of the full update", "seconds"]]
    with server("--enable-weight-updates") as (url, _), lowroll.connect(url) as remote:
        seconds = timed(lambda: remote.sync(policy))
        full = remote.last_update.nbytes
        rows.append(["full", f"{full / 2**20:.1f}", "", f"{seconds:.1f}"])
        label = f"delta, {step(policy, data):.1%} of the BF16 weights changed"
        seconds = timed(lambda: remote.sync(policy))
        size = remote.last_update.nbytes
        rows.append([label, f"{size / 2**20:.1f}", f"{size / full:.2%}", f"{seconds:.1f}"])
        ours, fresh = (
            e.generate([[1, 2]], max_tokens=8) for e in (remote, lowroll.Engine(policy, "fp8"))
        )
        assert torch.equal(ours[0].logprobs, fresh[0].logprobs)
    show(*rows)


def adapters(policy: PreTrainedModel) -> None:
    """Time syncs of adapters beside a whole one, and check that both engines then serve them."""
    engine = lowroll.Engine(policy, "nvfp4")
    policies: dict[str, torch.nn.Module] = {"the whole model": policy}
    for name, targets in TARGETS.items():
        policies[f"adapters on {name}"] = adapted = lowroll.lora_policy(engine, targets=targets)
        for parameter in adapted.parameters():
            torch.nn.init.normal_(parameter, std=0.01)
    rows = [["NVFP4", "MiB sent", "milliseconds", "of a whole sync's time"]]
    options = "--enable-weight-updates", "--format", "nvfp4"
    with server(*options) as (url, _), lowroll.connect(url) as remote:
        ways = {
            "in process": (engine, engine.sync),
            "over HTTP": (remote, partial(remote.sync, delta=False)),
        }
        for way, (target, sync) in ways.items():
            medians = []
            for name, each in policies.items():
                seconds = [timed(partial(sync, each)) for _ in range(ROUNDS + 2)]
                medians.append(statistics.median(seconds[2:]))
                size = f"{remote.last_update.nbytes / 2**20:.1f}" if target is remote else ""
                figures = f"{1000 * medians[-1]:.1f}", f"{medians[-1] / medians[0]:.3f}"
                rows.append([f"{way}, {name}", size, *figures])
            rollouts = target.generate([[1, 2]], max_tokens=8)
            assert torch.equal(lowroll.score(each, rollouts)[0], rollouts[0].logprobs)
    show(*rows)


def main() -> None:
    policy = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    if sys.argv[1:] == ["race"]:
        report(seconds=race(policy))
        return
    adapters(policy)
    if sys.argv[1:] == ["adapters"]:
        return
    seconds = measure_apart("race", **FAIR_MALLOC)["seconds"]
    best = min(each for name, each in seconds.items() if "lowroll" not in name)
    rows = ([name, f"{each:.2f}", f"{each / best:.2f}"] for name, each in seconds.items())
    show(["in process", "seconds", "of the best peer's time"], *rows)
    deltas(policy, toy_folder() if TOY else Path(sys.argv[1]))


if __name__ == "__main__":
    main()
