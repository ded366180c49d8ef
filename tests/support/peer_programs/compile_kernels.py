"""Compile kernels with no GPU, and print what their machine code shows: `PROGRAM 90 PATTERN`.

The pattern picks among the small cases and among the calls at real models' shapes. Those calls are
also given their checks at first use, to see whether these would run the same binaries.
"""

import json
import re
import sys
from functools import cache, partial

import torch

from lowroll import Routing
from lowroll.formats import scheme_for
from lowroll.kernels import (
    KV_FORMATS,
    ActivationFunction,
    ActivationQuantizer,
    ExpertWeights,
    LayerCache,
    LowRank,
    PagedBatch,
    cases,
    triton,
)
from lowroll.kernels.triton import selftest

import gradient_shapes
import sass
from triton_cases import every_case

META = torch.device("meta")
compiled = {}
checked = set()


def record(kernel, grid):
    if vars(selftest._thread):
        checked.add(kernel.hash)
    elif (name, kernel.hash) not in compiled:
        facts = {"call": name, "is_checked": kernel.hash in checked}
        compiled[name, kernel.hash] = facts | describe(kernel)


@cache
def describe(kernel):
    """Read what a binary shows. Only loops that use Hopper's tensor cores are looked into."""
    ptx = kernel.asm["ptx"]
    instructions = re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*", ptx)
    code = sass.MachineCode.of(kernel, bool(instructions) and kernel.metadata.target.arch == 90)
    loops = code.matmul_loops()
    return {
        "kernel": kernel.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": code.registers,
        "stack": code.stack,
        "loop": max(map(len, loops), default=0),
        "spills_in_loop": sum(text.startswith(("LDL", "STL")) for x in loops for text in x),
        "hazard": any(map(sass.overwrites_a_running_wgmma, loops)),
        "tensor_cores": sorted(set(instructions)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def launch_check(case, device):
    selftest._thread.case = case
    with torch.device("cpu"):
        case.run(cases.CaseContext(triton, device))
    del selftest._thread.case


def weight(format, *shape, rank=0):
    """Allocate a weight in a format, which may name its activations, as `nvfp4+int8` does."""
    format, _, activations = format.partition("+")
    scheme = scheme_for(format)
    inputs = scheme and scheme.for_inputs(activations or scheme.activation_choices[0])
    quantizer = inputs and ActivationQuantizer(triton.round_inputs, inputs)
    packed = triton.allocate(shape, scheme or torch.bfloat16, quantizer)
    a, b = (torch.empty(shape[0], rank, side) for side in shape[:0:-1])
    return packed.adapted(LowRank(a, b, 2.0)) if rank else packed


def experts(format, tokens, count=128, inner=768, hidden=2048, top_k=8, function="silu", rank=0):
    shapes = [(count, inner, hidden)] * 2 + [(count, hidden, inner)]
    block = ExpertWeights(
        *(weight(format, *shape, rank=rank) for shape in shapes), ActivationFunction(function)
    )
    x = torch.empty(tokens, hidden)
    logits = triton.linear(x, triton.allocate((1, count, hidden), torch.float32))
    triton.experts(x, *triton.route(logits, Routing(top_k=top_k), None), block)


def qkv(tokens, rank=0):
    weights = [weight("fp8_block", 1, height, 2048, rank=rank) for height in (4096, 512, 512)]
    triton.linears(torch.empty(tokens, 2048), weights)


def attention(tokens, dtype=torch.bfloat16, heads=32, kv_shape=(4, 128, 0), window=False):
    index = torch.empty(tokens, dtype=torch.int64)
    batch = PagedBatch(index, index, index, torch.empty(1, 512, dtype=torch.int64))
    pages = torch.empty(512, *triton.page_shape(*kv_shape), dtype=dtype)
    cache = LayerCache(pages, latent=kv_shape[2])
    triton.attention(
        torch.empty(tokens, heads, kv_shape[1]), cache, batch, 0.1, index if window else None
    )


WIDE_HEADS = {
    "Gemma 4: sliding": {"heads": 16, "kv_shape": (8, 256, 0), "window": True},
    "Gemma 4: global": {"heads": 16, "kv_shape": (2, 512, 0)},
    "Next: gated": {"heads": 16, "kv_shape": (2, 256, 0)},
    "GLM-4.7-Flash: latent": {"heads": 20, "kv_shape": (1, 576, 512)},
}
INTEGERS = ("int8", "int8_channel", "int4", "int4+int8", "nvfp4+int8", "mxfp4+int8")
INTEGERS += ("int8+none", "int8_channel+none")
REAL_CALLS = {
    **{
        f"Integers: {format} experts, {tokens}": partial(experts, format, tokens)
        for format in INTEGERS
        for tokens in (1, 4096)
    },
    **{
        f"Qwen3: {format} experts, {tokens}": partial(experts, format, tokens)
        for format in ("fp8_block", "nvfp4")
        for tokens in (1, 512, 4096)
    },
    "Qwen3: bf16 experts, 4096": partial(experts, "bf16", 4096),
    "Qwen3: qkv, 1": partial(qkv, 1),
    "Qwen3: qkv, 4096": partial(qkv, 4096),
    **{
        f"Adapters: {format} experts, {tokens}": partial(experts, format, tokens, rank=16)
        for format in ("bf16", "fp8_block", "nvfp4")
        for tokens in (1, 512, 4096)
    },
    **{f"Adapters: qkv, {tokens}": partial(qkv, tokens, 16) for tokens in (1, 4096)},
    "Qwen3: attention, 1": partial(attention, 1),
    "Qwen3: attention, 8192": partial(attention, 8192),
    "Qwen3: attention in FP8, 1": partial(attention, 1, torch.uint8),
    "Qwen3: backward": gradient_shapes.launch_qwen3_30b,
    "gpt-oss: mxfp4 experts, 1": partial(experts, "mxfp4", 1, 32, 2880, 2880, 4),
    "gpt-oss: mxfp4 experts, 512": partial(experts, "mxfp4", 512, 32, 2880, 2880, 4),
    "DeepSeek-V3: attention, 1": partial(attention, 1, heads=128, kv_shape=(1, 576, 512)),
    **{
        f"{name} attention in {kv_format}, {tokens}": partial(attention, tokens, dtype, **shape)
        for name, shape in WIDE_HEADS.items()
        for kv_format, dtype in KV_FORMATS.items()
        for tokens in (1, 8192)
    },
    "Gemma 4: experts, 4096": partial(experts, "fp8_block", 4096, 128, 704, 2816, 8, "gelu_tanh"),
    "Gemma 4 and Phi-MoE: backward": gradient_shapes.launch_gemma_and_phi,
    "Others: backward": gradient_shapes.launch_other_families,
}

sass.compile_launches(int(sys.argv[1]), record)
wanted = re.compile(sys.argv[2])
for name, case in every_case().items():
    if wanted.search(name):
        case.run(cases.CaseContext(triton, torch.device("cpu")))
selftest.is_checked = lambda device: "checked" in sys.argv[3:]
selftest.self_test = launch_check
for name, call in REAL_CALLS.items():
    if wanted.search(name):
        with META:
            call()
print(json.dumps(list(compiled.values())))
