"""The GPU's benchmarks, on random weights. benchmarks/gpu.py starts them.

Kernels are timed as replays of a CUDA graph, by the median, and bandwidth is that of a copy in the
same run. Rollouts use 12 of Qwen3-30B-A3B's 48 layers, so that a policy fits beside an engine.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from triton.testing import do_bench_cudagraph

import lowroll
from lowroll.formats import FORMATS, Scheme, scheme_for
from lowroll.kernels import ActivationQuantizer, ExpertWeights, selection, triton

from harness import TOY, show

DEVICE = torch.device("cpu" if TOY else "cuda:0")
BLOCKS = {"Qwen3-30B-A3B": (128, 2048, 768), "DeepSeek-V3": (256, 7168, 2048)}
SIDE = 16384
TOKENS = (1, 8, 64, 4096)
LAYERS = 12
PROMPTS = 16
NEW = 256
if TOY:
    BLOCKS = {"Qwen3-30B-A3B": (8, 128, 32)}
    SIDE = 128
    TOKENS = (2,)
    LAYERS = 1
    PROMPTS = 1
    NEW = 2
    selection.cases_for = lambda needs: []  # they would take the interpreter a minute
TOP_K = 2 if TOY else 8


def seconds(work: Callable[[], object]) -> float:
    if not TOY:
        return do_bench_cudagraph(work, return_mode="median") / 1000
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def quantizers() -> float:
    """Time each quantizer, and return the bytes a second that a copy reads and writes."""
    x = normal(SIDE, SIDE)
    bandwidth = 2 * x.nbytes / seconds(partial(torch.empty_like(x).copy_, x))
    rows = [["Quantizer", "GB/s", "Of a copy (target 85%)"]]
    for scheme in filter(None, map(scheme_for, FORMATS)):
        rate = (x.nbytes + scheme.nbytes(x.shape)) / seconds(partial(triton.quantize, x, scheme))
        rows.append([scheme.name, f"{rate / 1e9:.0f}", f"{rate / bandwidth:.0%}"])
    show(*rows)
    return bandwidth


def grouped_mm(
    x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor, stacks: list
) -> torch.Tensor:
    """Run the same block in BF16, on torch's grouped matmul."""
    experts, order = ids.flatten().sort()
    every = torch.arange(len(stacks[0]), device=DEVICE)
    matmul = partial(torch._grouped_mm, offs=torch.searchsorted(experts, every, right=True).int())
    gate, up = matmul(x[order // TOP_K], stacks[0].mT).chunk(2, dim=1)
    results = matmul(torch.nn.functional.silu(gate) * up, stacks[1].mT)[order.argsort()]
    return (results.unflatten(0, ids.shape) * topk_weights[..., None]).sum(1)


def block(name: str, bandwidth: float) -> list[list[str]]:
    count, hidden, inner = BLOCKS[name]
    scheme = Scheme()
    rows = []
    stacks = [normal(count, 2 * inner, hidden), normal(count, hidden, inner)]
    weights = []
    quantizer = ActivationQuantizer(triton.round_inputs, scheme)
    for stack in (*stacks[0].chunk(2, dim=1), stacks[1]):
        with DEVICE:
            weights.append(triton.allocate(stack.shape, scheme, quantizer))
        weights[-1].write(0, triton.quantize(stack, scheme))
    for tokens in TOKENS:
        x = normal(tokens, hidden)
        routing = lowroll.Routing(top_k=TOP_K, renormalize=True)
        # Several routings in turn, or a few experts would be read from the cache.
        routes = [
            triton.route(normal(tokens, count).float(), routing, None)
            for _ in range(1 if TOY else 8)
        ]
        narrow = [(ids, topk_weights.bfloat16()) for ids, topk_weights in routes]
        wide = x.float()
        ours = seconds(
            lambda: [triton.experts(wide, *each, ExpertWeights(*weights)) for each in routes]  # noqa: B023
        )
        theirs = seconds(lambda: [grouped_mm(x, *each, stacks) for each in narrow])  # noqa: B023
        read = sum(len(ids.unique()) for ids, _ in routes) * sum(w.nbytes for w in weights) / count
        figures = (
            f"{1e3 * ours / len(routes):.3f}",
            f"{theirs / ours:.2f}×",
            f"{read / ours / bandwidth:.0%}",
        )
        rows.append([name, str(tokens), *figures])
    return rows


def rollouts() -> None:
    count, hidden, inner = BLOCKS["Qwen3-30B-A3B"]
    config = Qwen3MoeConfig(
        vocab_size=64 if TOY else 151_936,
        hidden_size=hidden,
        num_hidden_layers=LAYERS,
        num_attention_heads=hidden // 64,
        num_key_value_heads=1 if TOY else 4,
        head_dim=128,
        num_experts=count,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=inner,
        norm_topk_prob=True,
    )
    with DEVICE:
        policy = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompts = torch.randint(config.vocab_size, (2, PROMPTS, NEW))
    rates = {}
    rows = [["Rollouts", "Tokens/s", "To bf16 (target 1.35×)", "Differing logprobs, exact"]]
    for format in ("bf16", "fp8_block"):
        options = {"backend": "triton", "kv_cache_tokens": 2**17, "max_batch_tokens": 4096}
        engine = lowroll.Engine(policy, format, device=DEVICE, **options)
        for batch in prompts:  # the first compiles and captures
            start = time.perf_counter()
            samples = engine.generate(batch, n=TOP_K, max_tokens=NEW, ignore_eos=True)
            rates[format] = len(samples) * NEW / (time.perf_counter() - start)
        with torch.no_grad():
            scores = torch.cat(lowroll.score(lowroll.make_exact(policy, engine), samples)).cpu()
        sampled = torch.cat([sample.logprobs for sample in samples])
        differing = int((scores.view(torch.int32) != sampled.view(torch.int32)).sum())
        ratio = rates[format] / rates["bf16"]
        rows.append(
            [format, f"{rates[format]:.0f}", f"{ratio:.2f}×", f"{differing} of {len(scores)}"]
        )
        del engine, policy.forward
    show(*rows)


def main() -> None:
    if not (TOY or torch.cuda.is_available()):
        sys.exit("This needs an NVIDIA GPU, and a torch that was built with CUDA.")
    print("No GPU: these figures mean nothing." if TOY else torch.cuda.get_device_name(DEVICE))
    bandwidth = quantizers()
    header = ["FP8 experts", "Tokens", "ms", "To BF16 (1.6× at 4,096)", "Bandwidth (75% up to 64)"]
    show(header, *(row for name in BLOCKS for row in block(name, bandwidth)))
    rollouts()


if __name__ == "__main__":
    main()
