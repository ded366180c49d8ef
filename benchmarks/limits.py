"""The machine's fp32 multiply-add peak and read bandwidth, and the kernels' shares of them.

The shapes are those of Granite and of Qwen3-30B-A3B. Each expert gets the same number of rows.
Attention is a step of 32 samples, each over 1,024 tokens of its own in BF16, on pages that they
took in turns. Both read far more than the caches hold. Shares of arithmetic compare the best of
several runs. A shared machine's bandwidth swings from second to second, so a share of it is the
median over runs that each follow a plain read, in whichever way is the fastest just then.

python benchmarks/limits.py
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numba
import numpy as np
import torch

import lowroll
from lowroll.formats import scheme_for
from lowroll.kernels import (
    PAGE_SIZE,
    ActivationQuantizer,
    ExpertWeights,
    LayerCache,
    PagedBatch,
    load_backend,
)
from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import F32, LANES, VECTOR, Value, operation
from lowroll.kernels.cpu.encodings import FP32
from lowroll.utils.memory import host_zeros

from harness import THREADS, TOY, show

SHAPES = {"Granite": (1024, 512), "Qwen3-30B-A3B": (2048, 768)}
HEADS = {"Granite": (16, 8, 64), "Qwen3-30B-A3B": (32, 4, 128)}
PRECISIONS = {
    "int8": ("int8", "dynamic"),
    "nvfp4, INT8 inputs": ("nvfp4", "int8"),
    "fp8_block": ("fp8_block", "dynamic"),
    "nvfp4": ("nvfp4", "none"),
    "bf16": ("bf16", "none"),
}
SAMPLES, CONTEXT, LAYERS = 32, 1024, 8
ROWS = (1, 8, 32, 128)
TOP_K = 8
TURNS = 9
WEIGHTS = 2**29
STEPS = 10**7
VALUES = 2**28
if TOY:
    SHAPES = {"Toy": (128, 128)}
    HEADS = {"Toy": (4, 2, 32)}
    PRECISIONS = {"int8": PRECISIONS["int8"]}
    SAMPLES, CONTEXT, LAYERS = 2, 32, 1
    ROWS = (1, 8)
    WEIGHTS = 2**19
    STEPS = 100
    VALUES = 2**14
# Streams for a thread to read, and floats to prefetch ahead. Which is fastest depends on the CPU.
READINGS = [(streams, ahead) for streams in (1, 2, 4) for ahead in (0, 1024, 4096)]
# As many chains as the registers hold.
CHAINS = 12 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6


def best(run: Callable[[], object], times: int = 4) -> float:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


@operation(VECTOR)
def chains(steps: Value, x: Value) -> Value:
    sums = [x.constant(F32, i).variable() for i in range(CHAINS)]
    with steps.times():
        for each in sums:
            each.set(x.fma(x, each.get()))
    return sum((each.get() for each in sums[1:]), sums[0].get())


@numba.njit(parallel=True)
def multiply(steps: int, out: np.ndarray) -> None:
    for thread in numba.prange(len(out)):
        out[thread] = simd.sum_lanes(chains(steps, simd.splat(out[thread])))


@operation(VECTOR)
def line(values: Value, at: Value, ahead: Value) -> Value:
    with (ahead > 0).when():
        simd.prefetch(values.at(at + ahead, F32))
    return simd.load_as(FP32, values, at)


@numba.njit(parallel=True)
def read(values: np.ndarray, streams: int, ahead: int, out: np.ndarray) -> None:
    size = len(values) // len(out) // streams
    for thread in numba.prange(len(out)):
        total = simd.splat(0.0)
        first = np.int64(thread) * streams * size
        for i in range(first, first + size, LANES):
            lines = line(values, i, ahead)
            for stream in range(1, streams):
                lines = lines + line(values, i + stream * size, ahead)
            total = total + lines
        out[thread] = simd.sum_lanes(total)


def read_bandwidth(values: np.ndarray, times: int) -> float:
    out = np.ones(THREADS, np.float32)
    return values.nbytes / min(best(partial(read, values, *way, out), times) for way in READINGS)


def share_of_reading(run: Callable[[], object], nbytes: int) -> float:
    """Measure a kernel that reads so many bytes, in turns with the plain read."""
    values = np.ones(VALUES // 2, np.float32)
    turns = ((read_bandwidth(values, 1), best(run, len(READINGS))) for _ in range(TURNS))
    return statistics.median(nbytes / seconds / bandwidth for bandwidth, seconds in turns)


def limits() -> tuple[float, float]:
    """Measure the machine's peak FLOP a second, and its read bandwidth in bytes a second."""
    numba.set_num_threads(THREADS)
    steps = STEPS
    flops = 2 * LANES * CHAINS * steps * THREADS
    seconds = best(lambda: multiply(steps, np.ones(THREADS, np.float32)), 10)
    return flops / seconds, read_bandwidth(np.ones(VALUES, np.float32), 4)


def utilization(hidden: int, inner: int, format: str, activations: str, peak: float) -> list[str]:
    backend = load_backend("cpu")
    scheme = scheme_for(format)
    stacks = []
    count = WEIGHTS // (3 * hidden * inner * TOP_K) * TOP_K
    inputs = None
    if activations != "none":
        inputs = ActivationQuantizer(backend.round_inputs, scheme.for_inputs(activations))
    for shape in ((inner, hidden), (inner, hidden), (hidden, inner)):
        one = torch.randn(1, *shape).bfloat16() / 32
        one = lowroll.quantize(one, format) if scheme else one
        stacks.append(backend.allocate((count, *shape), scheme or torch.bfloat16, inputs))
        for expert in range(count):
            stacks[-1].write(expert, one)
    cells = []
    for rows in ROWS:
        ids = torch.arange(count).repeat(rows).view(-1, TOP_K)
        x = torch.randn(len(ids), hidden)
        weights = torch.ones(ids.shape)
        run = partial(backend.experts, x, ids, weights, ExpertWeights(*stacks))
        if rows == 1:
            cells.append(
                f"{share_of_reading(run, sum(each.nbytes for each in stacks)):.0%} of read"
            )
        else:
            cells.append(f"{6 * hidden * inner * ids.numel() / best(run) / peak:.0%}")
    return cells


def attention_share(heads: int, kv_heads: int, dim: int) -> float:
    """Measure attention's reading of keys and values, as a share of the read bandwidth."""
    backend = load_backend("cpu")
    tables = torch.arange(SAMPLES * CONTEXT // PAGE_SIZE).view(-1, SAMPLES).T.contiguous()
    shape = tables.numel(), *backend.page_shape(kv_heads, dim)
    layers = [LayerCache(host_zeros(shape, torch.bfloat16).normal_()) for _ in range(LAYERS)]
    samples, queries = torch.arange(SAMPLES), torch.randn(SAMPLES, heads, dim)
    batch = PagedBatch(torch.full_like(samples, CONTEXT - 1), samples, samples, tables)

    def run() -> None:
        for layer in layers:
            backend.attention(queries, layer, batch, dim**-0.5)

    return share_of_reading(run, sum(each.pages.nbytes for each in layers))


def main() -> None:
    torch.set_num_threads(THREADS)
    peak, bandwidth = limits()
    print(f"{peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s")
    rows = (
        [f"{name}, {label}", *utilization(*shape, *precision, peak)]
        for name, shape in SHAPES.items()
        for label, precision in PRECISIONS.items()
    )
    show(["Rows an expert", *map(str, ROWS)], *rows)
    rows = ([name, f"{attention_share(*heads):.0%}"] for name, heads in HEADS.items())
    show(["Attention over own tokens", "Of reading"], *rows)


if __name__ == "__main__":
    main()
