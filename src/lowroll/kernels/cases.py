"""A small, awkward case of each operation, on which any backend can be compared with the reference.

Shapes are ragged, an expert gets no token, pages are scattered, and unused memory holds NaN.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowroll.formats import Scheme
from lowroll.kernels import reference
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import (
    KV_FORMATS,
    PAGE_SIZE,
    ActivationFunction,
    ExpertWeights,
    LayerCache,
    PagedBatch,
    StackShape,
    Storage,
)
from lowroll.kernels.supports import Requirements
from lowroll.routing import Routing

_Results = list[tuple[Tensor, Tensor]]
"""Each result of a case, paired with its last rows as a smaller batch computes them."""

_ATTENTIONS = {"": (False, 0), ", window and sinks": (True, 0), ", latent": (False, 16)}


class CaseContext:
    """A backend on a device, with random inputs that are the same for every backend."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self.backend = backend
        self.device = device
        self._random = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Draw values that BF16 holds exactly, in fp32."""
        values = torch.randn(shape, generator=self._random, dtype=torch.float32, device="cpu")
        return (values * scale).bfloat16().float().to(self.device)

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def weight(self, shape: StackShape, storage: Storage, activations: str) -> Any:
        """Allocate a weight and fill it with random values."""
        quantizer: Any = None
        if isinstance(storage, Scheme) and (scheme := storage.for_inputs(activations)):
            quantizer = ActivationQuantizer(self.backend.round_inputs, scheme)
        elif self.backend is reference and storage is not torch.float32:
            quantizer = lambda x: x.bfloat16().float()  # noqa: E731 (as tensor cores need it)
        with self.device:
            weight = self.backend.allocate(shape, storage, quantizer)
        stack = self.normal(*shape, scale=shape[2] ** -0.5).cpu()
        source = reference.quantize(stack, storage) if isinstance(storage, Scheme) else stack
        weight.write(0, source)
        return weight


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
        for (whole, part), (wanted, _) in zip(results, expected, strict=True):
            if not torch.equal(whole[len(whole) - len(part) :], part):
                return "its result depends on the batch"
            ours, wanted = whole.cpu().double(), wanted.double()
            difference = torch.where(ours == wanted, 0, ours - wanted)  # equal infinities are right
            error = difference.norm() / wanted.nan_to_num(0, 0, 0).norm()
            if not error <= self.tolerance:
                return f"its error is {error:.2g}, above {self.tolerance:g}"
        return None


def _twice(run: Callable[[slice], Tensor]) -> _Results:
    """Run on all rows, and again on the last three."""
    return [(run(slice(None)), run(slice(-3, None)))]


def _width(size: int, storage: Storage) -> int:
    """Round a width up to whole groups, in the formats that need them."""
    return size + -size % 32 if isinstance(storage, Scheme) and storage.block[0] == 1 else size


def _quantize(scheme: Scheme, ctx: CaseContext) -> _Results:
    stack = ctx.normal(2, 131, _width(150, scheme)).bfloat16()
    stack[0, :, :32] = 0
    whole, last = (ctx.backend.quantize(x, scheme) for x in (stack, stack[1:]))
    return [(whole.codes, last.codes), (whole.block_scales(), last.block_scales())]


def _round_inputs(scheme: Scheme, ctx: CaseContext) -> _Results:
    x = ctx.normal(9, _width(150, scheme))
    statics = [None, 0.004] if scheme.has_overall_scale else [None]
    run = ctx.backend.round_inputs
    return [(run(x, scheme, static), run(x[-3:], scheme, static)) for static in statics]


def _linear(storage: Storage, activations: str, ctx: CaseContext) -> _Results:
    width = _width(150, storage)
    x = ctx.normal(70, width)
    weight = ctx.weight((1, 131, width), storage, activations)
    narrow = ctx.weight((1, 9, width), storage, activations)
    first, second = ctx.backend.linears(x, [weight, narrow])
    decoded = weight.decoded(0)
    alone = ctx.backend.linear(x[-3:], weight)
    return [(first, alone), (second, second), (decoded, decoded)]


def _experts(
    storage: Storage, activations: str, function: ActivationFunction, biased: bool, ctx: CaseContext
) -> _Results:
    """Run a block in which expert 0 gets no token, expert 1 one, and expert 2 all."""
    hidden, inner = _width(70, storage), _width(131, storage)
    shapes = [(4, inner, hidden), (4, inner, hidden), (4, hidden, inner)]
    gate, up, down = (ctx.weight(shape, storage, activations) for shape in shapes)
    biases = tuple(ctx.normal(*shape[:2]) if biased else None for shape in shapes)
    block = ExpertWeights(None if function.name == "relu2" else gate, up, down, function, biases)
    x = ctx.normal(67, hidden)
    weights = ctx.normal(67, 2)
    ids = ctx.tensor([[3, 2]] * 66 + [[2, 1]])
    return _twice(lambda rows: ctx.backend.experts(x[rows], ids[rows], weights[rows], block))


def _route(routing: Routing, experts: int, ctx: CaseContext) -> _Results:
    logits = ctx.normal(5, experts)
    bias = ctx.normal(experts, scale=0.2)
    logits[0] = 0
    used_bias = bias if routing.bias_space else None
    whole, part = (ctx.backend.route(rows, routing, used_bias) for rows in (logits, logits[-3:]))
    return list(zip(whole, part, strict=True))


def _rms_norm(ctx: CaseContext) -> _Results:
    x, weight = ctx.normal(11, 150), ctx.normal(150)
    return _twice(lambda rows: ctx.backend.rms_norm(x[rows], weight, 1e-6))


def _rotary(ctx: CaseContext) -> _Results:
    x = ctx.normal(7, 3, 42)
    cos, sin = ctx.normal(2, 7, 19)
    return _twice(lambda rows: ctx.backend.rotary(x[rows], cos[rows], sin[rows]))


def _pointwise(function: str, ctx: CaseContext) -> _Results:
    x = ctx.normal(7, 50, scale=3)
    return _twice(lambda rows: ctx.backend.pointwise(x[rows], function))


def _attention(dtype: torch.dtype, windowed: bool, latent: int, ctx: CaseContext) -> _Results:
    """Attend from some tokens of two sequences; if `windowed`, with a window and sinks.

    The second runs past position 1,024. The last token of each is then decoded on its own.
    """
    pages = torch.randperm(69, generator=torch.Generator().manual_seed(0), device="cpu").tolist()
    tables = ctx.tensor([pages[:3] + [0] * 62, pages[3:68]])
    positions = ctx.tensor([*range(37), *range(1030)])
    sequences = ctx.tensor([0] * 37 + [1] * 1030)
    slots = tables[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    nan = 0x7F if dtype is torch.uint8 else torch.nan
    shape = ctx.backend.page_shape(2, 24, latent)
    scales = (0.007, 0.007 if latent else 0.02) if dtype is torch.uint8 else (1.0, 1.0)
    cache = LayerCache(
        torch.full((69, *shape), nan, dtype=dtype, device=ctx.device), scales, latent
    )
    keys, values = ctx.normal(2, 1067, 2, 24) * 1.01
    ctx.backend.write_kv(cache, keys, keys[..., :latent] if latent else values, slots)
    queried = ctx.tensor([0, 36, 37 + 16, 37 + 64, 37 + 1023, 37 + 1026])
    queries = ctx.normal(6, 6, 24)
    sinks = ctx.normal(6, scale=3) if windowed else None

    def run(rows: list[int]) -> Tensor:
        batch = PagedBatch(positions[queried[rows]], sequences[queried[rows]], slots[:0], tables)
        window_start = (batch.positions - 4).clamp(min=0) if windowed else None
        return ctx.backend.attention(queries[rows], cache, batch, 0.2, window_start, sinks)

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


def _convolve(ctx: CaseContext) -> _Results:
    x, taps, bias = ctx.normal(10, 70), ctx.normal(4, 70), ctx.normal(70)
    return _recurrent(ctx, (3, 70), lambda t, *rest: ctx.backend.convolve(x[t], taps, bias, *rest))


def _scan(delta: bool, ctx: CaseContext) -> _Results:
    q, k = ctx.normal(2, 10, 1, 9, scale=0.3)
    v = ctx.normal(10, 2, 37)
    gates = ctx.normal(2, 10, 2, scale=0.4).abs()

    def run(t: Tensor, *rest: Any) -> Tensor:
        return ctx.backend.scan(q[t], k[t], v[t], tuple(gates[:, t]), delta, *rest)

    return _recurrent(ctx, (2, 9, 37), run)


def _sampling(ctx: CaseContext) -> _Results:
    logits = ctx.normal(4, 300, scale=3).round()  # with ties at each cut
    temperature = ctx.tensor([0.7, 1, 1, 2], torch.float32)
    top_k = ctx.tensor([0, 7, 0, 40])
    top_p = ctx.tensor([1, 1, 0.31, 0.93], torch.float64)
    whole = ctx.backend.log_softmax(logits, temperature, top_k, top_p)
    part = ctx.backend.log_softmax(logits[1:], temperature[1:], top_k[1:], top_p[1:])
    uniforms = ctx.tensor([0.0, 0.37, 1 - 2**-53, 0.81], torch.float64)
    tokens = ctx.backend.sample(whole, uniforms), ctx.backend.sample(part, uniforms[1:])
    return [(whole, part), tokens]


def quantize_case(scheme: Scheme) -> KernelCase:
    """Make the case that quantizes to a scheme."""
    name = f"quantize ({scheme.name}, blocks of {scheme.block}, {scheme.scale_rule})"
    return KernelCase(name, partial(_quantize, scheme), 0)


def route_case(routing: Routing, experts: int) -> KernelCase:
    """Make the case that routes among this many experts."""
    return KernelCase(f"route ({routing}, of {experts})", partial(_route, routing, experts), 1e-6)


def cases_for(needs: Requirements) -> Iterator[KernelCase]:
    """Yield the cases of every kernel that such a model may use. Some come more than once."""
    yield KernelCase("rms_norm", _rms_norm, 1e-6)
    yield KernelCase("rotary", _rotary, 0)
    yield KernelCase("convolve", _convolve, 1e-6)
    yield KernelCase("log_softmax and sample", _sampling, 1e-6)
    for name in ("sigmoid", "silu", "softplus", "exp"):
        yield KernelCase(f"pointwise ({name})", partial(_pointwise, name), 1e-5)
    for delta in (False, True):
        yield KernelCase(f"scan (delta rule: {delta})", partial(_scan, delta), 1e-6)
    for name, dtype in KV_FORMATS.items():
        tolerance = 1e-5 if name == "fp32" else 2**-9  # probabilities are rounded to BF16
        for extras, options in _ATTENTIONS.items():
            run = partial(_attention, dtype, *options)
            yield KernelCase(f"write_kv and attention ({name} cache{extras})", run, tolerance)
    for dtype in (torch.float32, torch.bfloat16):
        yield KernelCase(f"linear ({dtype})", partial(_linear, dtype, "none"), 1e-5)
    blocks = [(precision, ActivationFunction(), False) for precision in needs.linears]
    for moe in needs.moes:
        blocks += [(precision, moe.function, moe.biased) for precision in moe.precisions]
    for precision, function, biased in blocks:
        scheme, activations = precision.scheme, precision.activations
        about = f"{precision.format}, activations {activations}"
        # FP8 tensor cores keep about 14 bits of a sum, and a hidden value may cross a tie.
        tolerance, experts_tolerance = (1e-5, 1e-3) if activations == "none" else (1e-3, 2e-2)
        if scheme:
            yield quantize_case(scheme)
            yield KernelCase(f"linear ({about})", partial(_linear, scheme, activations), tolerance)
        if scheme and (inputs := scheme.for_inputs(activations)):
            run = partial(_round_inputs, inputs)
            yield KernelCase(f"round_inputs ({precision.format})", run, 0)
        run = partial(_experts, scheme or torch.bfloat16, activations, function, biased)
        about += f", {function.name}, biased" if biased else f", {function.name}"
        yield KernelCase(f"experts ({about})", run, experts_tolerance)
    for moe in needs.moes:
        yield route_case(moe.routing, moe.experts)
