"""The GPU's benchmarks, on random weights at Qwen3-30B-A3B's shapes. benchmarks/gpu.py starts them.

Kernels are timed as replays of a CUDA graph, by the median, beside torch's own in the same run.
vLLM's times are not from this run: NVIDIA measured them on an H100 SXM with vLLM 0.24.0, and
published them in ai-dynamo/aiconfigurator at 095f58a.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from triton.testing import do_bench_cudagraph

import lowroll
from lowroll.formats import FORMATS, scheme_for
from lowroll.kernels import (
    PAGE_SIZE,
    ActivationQuantizer,
    ExpertWeights,
    LayerCache,
    PagedBatch,
    triton,
)

import gpu_engine
import gpu_lora
from gpu_engine import DEVICE, QWEN
from harness import TOY, show

SIDE = 128 if TOY else 16384
# vLLM's microseconds for a layer's experts, by the number of tokens, with balanced routing.
VLLM_EXPERTS = {
    "fp8_block": {1: 43, 128: 265, 512: 296, 4096: 827},
    "bf16": {1: 49, 128: 450, 512: 480, 4096: 836},
    **{
        format: dict.fromkeys((1, 128, 512, 4096))
        for format in ("nvfp4", "nvfp4+int8", "int8", "int8_channel", "int4", "int4+int8")
    },
}
# And for its attention, by the numbers of sequences, of queries in each, and of keys.
VLLM_ATTENTION = {
    (1, 512, 512): 22,
    (1, 2048, 2048): 83,
    (1, 8192, 8192): 889,
    (1, 16384, 16384): 3416,
    (1, 1, 8192): 17.5,
    (8, 1, 8192): 59,
    (32, 1, 8192): 184,
}
VLLM_LATENT_ATTENTION = {(1, 1, 8192): 27, (64, 1, 8192): 259}  # at DeepSeek-V3's shapes
if TOY:
    VLLM_EXPERTS = {"fp8_block": {2: 1}, "int4+int8": {1: None}}
    VLLM_ATTENTION = VLLM_LATENT_ATTENTION = {(1, 1, 16): 1}
ROUNDS = 1 if TOY else 8  # of other inputs each, or the same few would be read from the L2 cache


def microseconds(*works: Callable[[], object]) -> float:
    """Time some calls in turn, and return their mean."""
    if not TOY:
        torch.cuda.synchronize()  # the graph's stream would not wait for the inputs to be made
        median = do_bench_cudagraph(lambda: [work() for work in works], return_mode="median")
        return 1e3 * median / len(works)
    start = time.perf_counter()
    works[0]()
    return 1e6 * (time.perf_counter() - start)


def times(ours: float, theirs: float | None) -> str:
    return f"{ours / theirs:.2f}×" if theirs else ""


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def quantizers() -> None:
    x = normal(SIDE, SIDE)
    copy = 2 * x.nbytes / microseconds(partial(torch.empty_like(x).copy_, x))
    rows = [["Quantizer", "GB/s", "Of a copy"]]
    for scheme in filter(None, map(scheme_for, FORMATS)):
        nbytes = x.nbytes + scheme.nbytes(x.shape)
        rate = nbytes / microseconds(partial(triton.quantize, x, scheme))
        rows.append([scheme.name, f"{rate / 1e3:.0f}", f"{rate / copy:.0%}"])
    show(*rows)


def grouped_mm(
    x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor, stacks: list
) -> torch.Tensor:
    """Run the same block in BF16, on torch's grouped matmul."""
    experts, order = ids.flatten().sort()
    every = torch.arange(len(stacks[0]), device=DEVICE)
    matmul = partial(torch._grouped_mm, offs=torch.searchsorted(experts, every, right=True).int())
    gate, up = matmul(x[order // ids.shape[1]], stacks[0].mT).chunk(2, dim=1)
    results = matmul(F.silu(gate) * up, stacks[1].mT)[order.argsort()]
    return (results.unflatten(0, ids.shape) * topk_weights[..., None]).sum(1)


def expert_weights(stacks: list[torch.Tensor], format: str) -> ExpertWeights:
    """Hold gate and up, and down, in a format. Other activations than its own follow a `+`."""
    format, _, activations = format.partition("+")
    scheme = scheme_for(format)
    inputs = scheme and scheme.for_inputs(activations or scheme.activation_choices[0])
    quantizer = inputs and ActivationQuantizer(triton.round_inputs, inputs)
    weights = []
    for stack in (*stacks[0].chunk(2, dim=1), stacks[1]):
        with DEVICE:
            weights.append(triton.allocate(stack.shape, scheme or stack.dtype, quantizer))
        weights[-1].write(0, triton.quantize(stack, scheme) if scheme else stack)
    return ExpertWeights(*weights)


def experts() -> None:
    count, hidden, inner = QWEN.num_experts, QWEN.hidden_size, QWEN.moe_intermediate_size
    stacks = [normal(count, 2 * inner, hidden), normal(count, hidden, inner)]
    routing = lowroll.Routing(top_k=QWEN.num_experts_per_tok, renormalize=True)
    rows = [["Experts", "Tokens", "µs", "To vLLM's (target 1.25×)", "To torch's, in BF16"]]
    for format, sizes in VLLM_EXPERTS.items():
        block = expert_weights(stacks, format)
        for tokens, vllm in sizes.items():
            x = normal(tokens, hidden)
            logits = normal(ROUNDS, tokens, count).float()
            routes = [triton.route(each, routing, None) for each in logits]
            ours = microseconds(*(partial(triton.experts, x.float(), *r, block) for r in routes))
            theirs = microseconds(
                *(partial(grouped_mm, x, ids, w.bfloat16(), stacks) for ids, w in routes)
            )
            rows.append(
                [format, str(tokens), f"{ours:.0f}", times(ours, vllm), times(ours, theirs)]
            )
    show(*rows)


def paged_attention(sizes: tuple[int, int, int], heads: int, *kv_shape: int) -> Callable:
    """Make a call of attention on a BF16 cache whose pages are scattered."""
    sequences, queries, keys = sizes
    count = sequences * keys // PAGE_SIZE
    pages = torch.randn(count, *triton.page_shape(*kv_shape), device=DEVICE, dtype=torch.bfloat16)
    positions = torch.arange(keys - queries, keys, device=DEVICE).repeat(sequences)
    rows = torch.arange(sequences, device=DEVICE).repeat_interleave(queries)
    tables = torch.randperm(count, device=DEVICE).view(sequences, -1)
    batch = PagedBatch(positions, rows, positions, tables)
    q = torch.randn(len(rows), heads, kv_shape[1], device=DEVICE)
    cache = LayerCache(pages, latent=kv_shape[2])
    return partial(triton.attention, q, cache, batch, kv_shape[1] ** -0.5)


def torch_attention(sizes: tuple[int, int, int], heads: int, kv_heads: int, size: int) -> Callable:
    """Make the same call of torch's attention, in BF16 and on keys that are not paged."""
    sequences, queries, keys = sizes
    randn = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
    inputs = randn(sequences, heads, queries, size), *randn(2, sequences, kv_heads, keys, size)
    return partial(F.scaled_dot_product_attention, *inputs, is_causal=queries > 1, enable_gqa=True)


def attention() -> None:
    shape = QWEN.num_attention_heads, QWEN.num_key_value_heads, QWEN.head_dim
    rows = [["Attention", "Sequences × queries × keys", "µs", "To vLLM's (1.25×)", "To torch's"]]
    for sizes, vllm in VLLM_ATTENTION.items():
        ours = microseconds(*(paged_attention(sizes, *shape, 0) for _ in range(ROUNDS)))
        theirs = microseconds(*(torch_attention(sizes, *shape) for _ in range(ROUNDS)))
        label = " × ".join(map(str, sizes))
        rows.append(["Qwen3", label, f"{ours:.0f}", times(ours, vllm), times(ours, theirs)])
    for sizes, vllm in VLLM_LATENT_ATTENTION.items():
        heads = 2 if TOY else 128
        ours = microseconds(*(paged_attention(sizes, heads, 1, 576, 512) for _ in range(ROUNDS)))
        rows.append(["MLA", " × ".join(map(str, sizes)), f"{ours:.0f}", times(ours, vllm), ""])
    show(*rows)


def main() -> None:
    if not (TOY or torch.cuda.is_available()):
        sys.exit("This needs an NVIDIA GPU, and a torch that was built with CUDA.")
    print("No GPU: these figures mean nothing." if TOY else torch.cuda.get_device_name(DEVICE))
    start = time.perf_counter()
    kernels = experts, attention, quantizers
    for part in (*kernels, gpu_engine.rollouts, gpu_engine.exact_mode, gpu_lora.main):
        part()
        print(f"{time.perf_counter() - start:.0f} s so far\n")


if __name__ == "__main__":
    main()
