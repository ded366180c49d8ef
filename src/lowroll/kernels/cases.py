"""An awkward case of each operation at given sizes, to compare any backend with the reference.

An expert gets no token, pages are scattered, and unused memory holds NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowroll.formats import Scheme
from lowroll.kernels import reference
from lowroll.kernels.inputs import ActivationQuantizer, StaticScale
from lowroll.kernels.interface import (
    PAGE_SIZE,
    ActivationFunction,
    ExpertWeights,
    LayerCache,
    LowRank,
    PagedBatch,
    StackShape,
    Storage,
)
from lowroll.routing import Routing

_Results = list[tuple[Tensor, Tensor]]
"""Each result of a case, paired with another batch's, whose rows are its last ones, repeated."""


_ROWS = 67
_MOST_TOKENS, _MOST_PAIRS = 1100, 2100  # no kernel changes its tile past these


class Held(NamedTuple):
    """How a weight is held, the scheme of its input if that is quantized, and with which scale.

    `rank` is that of its adapter, or 0 if it has none.
    """

    storage: Storage
    inputs: Scheme | None = None
    is_static: bool = False
    rank: int = 0

    def __repr__(self) -> str:
        weights = _describe(self.storage) if isinstance(self.storage, Scheme) else self.storage
        activations = "static" if self.is_static else "dynamic" if self.inputs else "none"
        if self.inputs and self.inputs.is_int8 and not getattr(self.storage, "is_int8", False):
            activations = "int8"
        adapter = f", rank {self.rank}" if self.rank else ""
        return f"{weights}, activations {activations}{adapter}"


def _describe(value: object) -> str:
    """Describe a size in a case's name. Passes are remembered by name, so each must be distinct."""
    if isinstance(value, Scheme):
        scales = f" in {value.scale_type.name}" if value.is_integer else ""
        return f"{value.name} in blocks of {value.block} by {value.scale_rule}{scales}"
    return repr(value)


class CaseContext:
    """A backend on a device, with random inputs that are the same for every backend."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self.backend = backend
        self.device = device
        self._random = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, on_host: bool = False) -> Tensor:
        """Draw values that BF16 holds exactly, in fp32."""
        values = torch.randn(shape, generator=self._random, dtype=torch.float32, device="cpu")
        return (values * scale).bfloat16().float().to("cpu" if on_host else self.device)

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def weight(self, shape: StackShape, held: Held) -> Any:
        """Allocate a weight and fill it with random values."""
        storage, inputs, is_static, rank = held
        quantizer: Any = None
        if inputs:
            scale = StaticScale(inputs, float(inputs.overall_scale(torch.tensor(4.0))))
            quantizer = ActivationQuantizer(
                self.backend.round_inputs, inputs, scale if is_static else None
            )
        elif self.backend is reference and storage is not torch.float32:
            quantizer = lambda x: x.bfloat16().float()  # noqa: E731 (as tensor cores need it)
        with self.device:
            weight = self.backend.allocate(shape, storage, quantizer)
        for index in range(shape[0]):
            matrix = self.normal(1, *shape[1:], scale=shape[2] ** -0.5, on_host=True)
            source = reference.quantize(matrix, storage) if isinstance(storage, Scheme) else matrix
            weight.write(index, source)
        return weight.adapted(self.adapter(shape, rank)) if rank else weight

    def adapter(self, shape: StackShape, rank: int) -> LowRank:
        """Draw an adapter that adds about half as much as a weight, in values that BF16 lacks."""
        count, height, width = shape
        a = self.normal(count, rank, width, scale=width**-0.5)
        b = self.normal(count, rank, height, scale=rank**-0.5)
        return LowRank(a * 1.01, b * 0.99, 0.5)

    def in_every_batch(self, run: Callable[[Tensor], list[Tensor]], most: int) -> _Results:
        """Run on _ROWS rows, by their indices, and then on batches that cut or repeat those.

        A GPU gets batches of up to `most` rows, in enough sizes to meet every tile.
        """
        whole = run(torch.arange(_ROWS, device=self.device))
        sizes = [3] if self.device.type == "cpu" else [most >> i for i in range(most.bit_length())]
        results: _Results = []
        for size in sizes:
            rows = torch.arange(-size, 0, device=self.device) % _ROWS
            results += zip(whole, run(rows), strict=True)
        return results


@dataclass(frozen=True)
class KernelCase:
    """One operation's case: a function that runs it, and how far its results may be off.

    `tolerance` bounds the norm of a result's error over its own norm. At 0, it must be equal.
    """

    name: str
    run: Callable[[CaseContext], _Results]
    tolerance: float

    def fault(self, backend: Any, device: torch.device) -> str | None:
        """Compare a backend with the reference. Return what is wrong with it, or None."""
        expected = self.run(CaseContext(reference, torch.device("cpu")))
        results = self.run(CaseContext(backend, device))
        for whole, other in results:
            rows = torch.arange(-len(other), 0, device=whole.device) % len(whole)
            if not torch.equal(whole[rows], other):
                return "its result depends on the batch"
        for (whole, _), (wanted, _) in zip(results[: len(expected)], expected, strict=True):
            ours, wanted = whole.cpu().double(), wanted.double()
            difference = torch.where(ours == wanted, 0, ours - wanted)  # equal infinities are right
            error = difference.norm() / wanted.nan_to_num(0, 0, 0).norm()
            if not error <= self.tolerance:
                return f"its error is {error:.2g}, above {self.tolerance:g}"
        return None


def _case(tolerance: float | Callable[..., float]) -> Any:
    """Make a decorator that turns `run(*sizes, ctx)` into a function from sizes to their case."""

    def decorate(run: Callable[..., _Results]) -> Callable[..., KernelCase]:
        @wraps(run)
        def make(*sizes: Any) -> KernelCase:
            name = f"{run.__name__.removesuffix('_case')} ({', '.join(map(_describe, sizes))})"
            bound = tolerance(*sizes) if callable(tolerance) else tolerance
            return KernelCase(name, partial(run, *sizes), bound)

        return make

    return decorate


def _twice(run: Callable[[slice], Tensor]) -> _Results:
    """Run on all rows, and again on the last three."""
    return [(run(slice(None)), run(slice(-3, None)))]


@_case(0)
def quantize_case(
    scheme: Scheme,
    dtype: torch.dtype,
    shape: tuple[int, int],
    is_transposed: bool,
    is_strided: bool,
    ctx: CaseContext,
) -> _Results:
    """Quantize two matrices that lie by rows or by columns, in every place or in every other."""
    step = 1 + is_strided
    lines, length = reversed(shape) if is_transposed else shape
    stack = ctx.normal(2, lines, step * length).to(dtype)[..., ::step]
    stack = stack.mT if is_transposed else stack
    stack[0, :, :32] = 0
    whole, last = (ctx.backend.quantize(x, scheme) for x in (stack, stack[1:]))
    return [(whole.codes, last.codes), (whole.block_scales(), last.block_scales())]


@_case(0)
def round_inputs_case(scheme: Scheme, width: int, ctx: CaseContext) -> _Results:
    x = ctx.normal(9, width)
    statics = [None, 0.004] if scheme.has_overall_scale else [None]
    run = ctx.backend.round_inputs
    return [(run(x, scheme, static), run(x[-3:], scheme, static)) for static in statics]


@_case(0)
def rows_case(scheme: Scheme, width: int, ctx: CaseContext) -> _Results:
    weight = ctx.weight((1, 9, width), Held(scheme))
    indices = ctx.tensor([8, 0, 3] * 12)
    return _twice(lambda rows: weight.rows(indices[rows].clone()))


def _linear_tolerance(held: Held, count: int, heights: tuple[int, ...], width: int) -> float:
    """FP8 tensor cores keep about 14 bits of a sum. Others truncate, which adds up along a row."""
    return 1e-3 if held.inputs and not held.inputs.is_integer else 1e-5 * max(1, width / 512)


@_case(_linear_tolerance)
def linear_case(
    held: Held, count: int, heights: tuple[int, ...], width: int, ctx: CaseContext
) -> _Results:
    """Multiply by a stack of `count` matrices, or by several plain ones at once."""
    x = ctx.normal(_ROWS, count * width)
    first = ctx.weight((count, heights[0], width), held)
    others = [ctx.weight((1, height, width), held) for height in heights[1:]]
    for other in others:
        other.quantizer = first.quantizer
    decoded = first.decoded(0)

    def run(rows: Tensor) -> list[Tensor]:
        if others:
            return ctx.backend.linears(x[rows], [first, *others])
        return [ctx.backend.linear(x[rows], first)]

    return [(decoded, decoded), *ctx.in_every_batch(run, _MOST_TOKENS)]


# Where activations are quantized, a hidden value may cross a tie.
@_case(lambda held, *_: 2e-2 if any(each and each.inputs for each in held) else 1e-3)
def experts_case(
    held: tuple[Held | None, Held, Held],
    function: ActivationFunction,
    biased: tuple[bool, ...],
    hidden: int,
    inner: int,
    top_k: int,
    ctx: CaseContext,
) -> _Results:
    """Run a block in which expert 0 gets no token and expert 1 one; or for top_k 0, a dense MLP."""
    count = 4 if top_k else 1
    shapes = [(count, inner, hidden), (count, inner, hidden), (count, hidden, inner)]
    gate, up, down = (h and ctx.weight(shape, h) for shape, h in zip(shapes, held, strict=True))
    if gate and up and held[0] == held[1]:
        gate.quantizer = up.quantizer
    biases = (ctx.normal(*s[:2]) if has else None for s, has in zip(shapes, biased, strict=True))
    blocks = [ExpertWeights(gate, up, down, function, tuple(biases))]
    if gate and up and gate.adapter and held[0] == held[1]:  # then the two may share their A
        shared = replace(gate.adapter, a=up.adapter.a)
        blocks.append(replace(blocks[0], gate=gate.adapted(shared)))
    x = ctx.normal(_ROWS, hidden)
    weights = ctx.normal(_ROWS, top_k or 1)
    choices = [([3, 2] * top_k)[:top_k]] * (_ROWS - 1) + [([2] * top_k + [1])[1:]]
    ids = ctx.tensor(choices if top_k else [[0]] * _ROWS)

    def run(rows: Tensor) -> list[Tensor]:
        return [ctx.backend.experts(x[rows], ids[rows], weights[rows], block) for block in blocks]

    return ctx.in_every_batch(run, _MOST_PAIRS // ids.shape[1])


@_case(1e-6)
def route_case(routing: Routing, experts: int, ctx: CaseContext) -> _Results:
    logits = ctx.normal(5, experts)
    bias = ctx.normal(experts, scale=0.2)
    logits[0] = 0
    logits[1] = logits[1] / 64 + 1  # so close that sparsemixer weighs several together
    used_bias = bias if routing.bias_space else None
    whole, part = (ctx.backend.route(x, routing, used_bias) for x in (logits, logits[-3:].clone()))
    return list(zip(whole, part, strict=True))


@_case(1e-6)
def rms_norm_case(width: int, ctx: CaseContext) -> _Results:
    x, weight = ctx.normal(11, width), ctx.normal(width)
    return _twice(lambda rows: ctx.backend.rms_norm(x[rows], weight, 1e-6))


@_case(1e-6)
def layer_norm_case(width: int, biased: bool, ctx: CaseContext) -> _Results:
    x, weight = ctx.normal(11, width) + ctx.normal(11, 1), ctx.normal(width)
    bias = ctx.normal(width) if biased else None
    return _twice(lambda rows: ctx.backend.layer_norm(x[rows], weight, bias, 1e-5))


@_case(0)
def rotary_case(heads: int, size: int, angles: int, ctx: CaseContext) -> _Results:
    x = ctx.normal(7, heads, size)
    cos, sin = ctx.normal(7, angles), ctx.normal(7, angles)
    return _twice(lambda rows: ctx.backend.rotary(x[rows], cos[rows], sin[rows]))


@_case(1e-5)
def pointwise_case(function: str, ctx: CaseContext) -> _Results:
    x = ctx.normal(7, 50, scale=3)
    return _twice(lambda rows: ctx.backend.pointwise(x[rows], function))


# Unless the cache is fp32, probabilities are rounded to 16 bits.
@_case(lambda dtype, *_: 1e-5 if dtype is torch.float32 else 2**-9)
def attention_case(
    dtype: torch.dtype,
    heads: int,
    kv_shape: tuple[int, int, int],
    windowed: bool,
    has_sinks: bool,
    ctx: CaseContext,
) -> _Results:
    """Attend from some tokens of a short and a long sequence, and then decode one of each."""
    kv_heads, size, latent = kv_shape
    pages = torch.randperm(37, generator=torch.Generator().manual_seed(0), device="cpu").tolist()
    tables = ctx.tensor([pages[:3] + [0] * 30, pages[3:36]])
    positions = ctx.tensor([*range(37), *range(520)])
    sequences = ctx.tensor([0] * 37 + [1] * 520)
    slots = tables[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    nan = 0x7F if dtype is torch.uint8 else torch.nan
    empty = torch.full(
        (37, *ctx.backend.page_shape(*kv_shape)), nan, dtype=dtype, device=ctx.device
    )
    scales = (0.007, 0.007 if latent else 0.02) if dtype is torch.uint8 else (1.0, 1.0)
    cache = LayerCache(empty, scales, latent)
    keys, values = ctx.normal(2, 557, kv_heads, size) * 1.01
    ctx.backend.write_kv(cache, keys, keys[..., :latent] if latent else values, slots)
    queried = ctx.tensor([0, 36, 37 + 16, 37 + 64, 37 + 511, 37 + 514])
    queries = ctx.normal(6, heads, size)
    sinks = ctx.normal(heads, scale=3) if has_sinks else None

    def run(rows: list[int]) -> Tensor:
        batch = PagedBatch(positions[queried[rows]], sequences[queried[rows]], slots[:0], tables)
        window_start = (batch.positions - 4).clamp(min=0) if windowed else None
        return ctx.backend.attention(queries[rows], cache, batch, size**-0.5, window_start, sinks)

    return [(run([0, 1, 2, 3, 4, 5])[[0, 2, 3, 4, 1, 5]], run([1, 5]))]


def _recurrent(
    ctx: CaseContext, state: tuple[int, ...], run: Callable[[Tensor, Tensor, PagedBatch], Tensor]
) -> _Results:
    """Run two sequences of 5 tokens at once, and then in chunks of 2."""

    def in_chunks(size: int) -> Tensor:
        states = torch.full((3, *state), torch.nan, dtype=torch.float32, device=ctx.device)
        rows = ctx.tensor([2, 0])
        results = []
        for chunk in ctx.tensor(range(5)).split(size):
            sequences = ctx.tensor([0, 1]).repeat_interleave(len(chunk))
            positions = chunk.repeat(2)
            batch = PagedBatch(positions, sequences, positions, rows[:, None], rows)
            results.append(run(sequences * 5 + positions, states, batch).unflatten(0, (2, -1)))
        return torch.cat(results, dim=1)

    return [(in_chunks(5), in_chunks(2))]


@_case(1e-6)
def convolve_case(count: int, width: int, biased: bool, silu: bool, ctx: CaseContext) -> _Results:
    x, taps = ctx.normal(10, width), ctx.normal(count, width)
    bias = ctx.normal(width) if biased else None

    def run(t: Tensor, *rest: Any) -> Tensor:
        return ctx.backend.convolve(x[t], taps, bias, *rest, silu)

    return _recurrent(ctx, (count - 1, width), run)


@_case(1e-6)
def scan_case(
    key_shape: tuple[int, int], value_shape: tuple[int, int], delta: bool, ctx: CaseContext
) -> _Results:
    q, k = ctx.normal(2, 10, *key_shape, scale=0.9 * key_shape[1] ** -0.5)
    v = ctx.normal(10, *value_shape)
    heads, size = value_shape
    gates = ctx.normal(2, 10, heads, scale=0.4).abs()

    def run(t: Tensor, *rest: Any) -> Tensor:
        return ctx.backend.scan(q[t], k[t], v[t], tuple(gates[:, t]), delta, *rest)

    return _recurrent(ctx, (heads, key_shape[1], size), run)


@_case(1e-6)
def sampling_case(size: int, ctx: CaseContext) -> _Results:
    logits = ctx.normal(4, size, scale=3).round()  # with ties at each cut
    temperature = ctx.tensor([0.7, 1, 1, 2], torch.float32)
    top_k = ctx.tensor([0, 7, 0, 40])
    top_p = ctx.tensor([1, 1, 0.31, 0.93], torch.float64)
    whole = ctx.backend.log_softmax(logits, temperature, top_k, top_p)
    part = ctx.backend.log_softmax(logits[1:], temperature[1:], top_k[1:], top_p[1:])
    uniforms = ctx.tensor([0.0, 0.37, 1 - 2**-53, 0.81], torch.float64)
    tokens = ctx.backend.sample(whole, uniforms), ctx.backend.sample(part, uniforms[1:])
    return [(whole, part), tokens]
