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
    Storage,
)
from lowroll.kernels.supports import Requirements
from lowroll.routing import Routing


class Bench:
    """A backend on a device, and random numbers that are the same for every one."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self._random = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Values that BF16 holds, in fp32."""
        values = torch.randn(shape, generator=self._random, dtype=torch.float32, device="cpu")
        return (values * scale).bfloat16().float().to(self.device)

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def weight(self, shape: tuple[int, int, int], storage: Storage, activations: str) -> Any:
        rounding: Any = None
        if isinstance(storage, Scheme) and (scheme := storage.for_inputs(activations)):
            rounding = ActivationQuantizer(self.backend.round_inputs, scheme)
        elif self.backend is reference and storage is not torch.float32:
            rounding = lambda x: x.bfloat16().float()  # noqa: E731 (as tensor cores need it)
        with self.device:
            weight = self.backend.allocate(shape, storage, rounding)
        stack = self.normal(*shape, scale=shape[2] ** -0.5).cpu()
        weight.write(
            0, reference.quantize(stack, storage) if isinstance(storage, Scheme) else stack
        )
        return weight


@dataclass(frozen=True)
class Probe:
    """`run` gives results, and some of them again from a smaller batch, which must not differ.

    `tolerance` bounds the norm of a result's error over its own norm. At 0, it must be equal.
    """

    name: str
    run: Callable[[Bench], list[tuple[Tensor, Tensor]]]
    tolerance: float

    def fault(self, backend: Any, device: torch.device) -> str | None:
        expected = self.run(Bench(reference, torch.device("cpu")))
        for (whole, part), (right, _) in zip(
            self.run(Bench(backend, device)), expected, strict=True
        ):
            if not torch.equal(whole[len(whole) - len(part) :], part):
                return "its result depends on the batch"
            ours, right = whole.cpu().double(), right.double()
            error = (
                torch.where(ours == right, 0, ours - right).norm()
                / right.nan_to_num(0, 0, 0).norm()
            )
            if not error <= self.tolerance:
                return f"its error is {error:.2g}, above {self.tolerance:g}"
        return None


def _twice(run: Callable[[slice], Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(run(slice(None)), run(slice(-3, None)))]


def _width(size: int, storage: Storage) -> int:
    return size + -size % 32 if isinstance(storage, Scheme) and storage.block[0] == 1 else size


def _quantize(scheme: Scheme, bench: Bench) -> list[tuple[Tensor, Tensor]]:
    stack = bench.normal(2, 131, _width(150, scheme)).bfloat16()
    stack[0, :, :32] = 0
    whole, last = (bench.backend.quantize(each, scheme) for each in (stack, stack[1:]))
    return [(whole.codes, last.codes), (whole.block_scales(), last.block_scales())]


def _round_inputs(scheme: Scheme, bench: Bench) -> list[tuple[Tensor, Tensor]]:
    x, statics = bench.normal(9, _width(150, scheme)), [None, 0.004][: 1 + scheme.has_overall_scale]
    run = bench.backend.round_inputs
    return [(run(x, scheme, static), run(x[-3:], scheme, static)) for static in statics]


def _linear(storage: Storage, activations: str, bench: Bench) -> list[tuple[Tensor, Tensor]]:
    width = _width(150, storage)
    x, weight = bench.normal(70, width), bench.weight((1, 131, width), storage, activations)
    decoded = weight.decoded(0)
    return [*_twice(lambda rows: bench.backend.linear(x[rows], weight)), (decoded, decoded)]


def _experts(
    storage: Storage, activations: str, function: ActivationFunction, biased: bool, bench: Bench
) -> list[tuple[Tensor, Tensor]]:
    """Expert 0 gets no token, expert 1 one, and expert 2 all."""
    hidden, inner = _width(70, storage), _width(131, storage)
    shapes = [(4, inner, hidden), (4, inner, hidden), (4, hidden, inner)]
    gate, up, down = (bench.weight(shape, storage, activations) for shape in shapes)
    biases = tuple(bench.normal(*shape[:2]) if biased else None for shape in shapes)
    block = ExpertWeights(None if function.name == "relu2" else gate, up, down, function, biases)
    x, shares = bench.normal(67, hidden), bench.normal(67, 2)
    ids = bench.tensor([[3, 2]] * 66 + [[2, 1]])
    return _twice(lambda rows: bench.backend.experts(x[rows], ids[rows], shares[rows], block))


def _route(routing: Routing, experts: int, bench: Bench) -> list[tuple[Tensor, Tensor]]:
    logits, bias = bench.normal(5, experts), bench.normal(experts, scale=0.2)
    logits[0] = 0
    given = bias if routing.bias_space else None
    whole, part = (bench.backend.route(each, routing, given) for each in (logits, logits[-3:]))
    return list(zip(whole, part, strict=True))


def _rms_norm(bench: Bench) -> list[tuple[Tensor, Tensor]]:
    x, weight = bench.normal(11, 150), bench.normal(150)
    return _twice(lambda rows: bench.backend.rms_norm(x[rows], weight, 1e-6))


def _rotary(bench: Bench) -> list[tuple[Tensor, Tensor]]:
    x, (cos, sin) = bench.normal(7, 3, 42), bench.normal(2, 7, 19)
    return _twice(lambda rows: bench.backend.rotary(x[rows], cos[rows], sin[rows]))


def _pointwise(function: str, bench: Bench) -> list[tuple[Tensor, Tensor]]:
    x = bench.normal(7, 50, scale=3)
    return _twice(lambda rows: bench.backend.pointwise(x[rows], function))


def _attention(dtype: torch.dtype, is_special: bool, bench: Bench) -> list[tuple[Tensor, Tensor]]:
    """The last tokens of two sequences; if `is_special`, with a window and sinks."""
    tables = bench.tensor([[5, 0, 3, 0, 0], [1, 7, 2, 6, 4]])
    positions, sequences = bench.tensor([*range(37), *range(70)]), bench.tensor([0] * 37 + [1] * 70)
    slots = tables[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    shape, filler = (
        (8, *bench.backend.page_shape(2, 24)),
        0x7F if dtype is torch.uint8 else torch.nan,
    )
    pages = torch.full(shape, filler, dtype=dtype, device=bench.device)
    cache = LayerCache(pages, (0.007, 0.02) if dtype is torch.uint8 else (1.0, 1.0))
    keys, values = bench.normal(2, 107, 2, 24) * 1.01
    bench.backend.write_kv(cache, keys, values, slots)
    asked, queries = bench.tensor([0, 36, 37 + 16, 37 + 64, 37 + 69]), bench.normal(5, 6, 24)
    sinks = bench.normal(6, scale=3) if is_special else None

    def run(rows: slice) -> Tensor:
        batch = PagedBatch(positions[asked[rows]], sequences[asked[rows]], slots[:0], tables)
        firsts = (batch.positions - 4).clamp(min=0) if is_special else None
        return bench.backend.attention(queries[rows], cache, batch, 0.2, firsts, sinks)

    return _twice(run)


def _recurrent(
    bench: Bench, state: tuple[int, ...], run: Callable[[Tensor, Tensor, PagedBatch], Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Two sequences of 5 tokens at once, and then in chunks of 2."""

    def in_chunks(size: int) -> Tensor:
        states = torch.full((3, *state), torch.nan, dtype=torch.float32, device=bench.device)
        results = []
        for chunk in bench.tensor(range(5)).split(size):
            sequences, positions = (
                bench.tensor([0, 1]).repeat_interleave(len(chunk)),
                chunk.repeat(2),
            )
            batch = PagedBatch(positions, sequences, positions, positions, bench.tensor([2, 0]))
            results.append(run(sequences * 5 + positions, states, batch).unflatten(0, (2, -1)))
        return torch.cat(results, dim=1)

    return [(in_chunks(5), in_chunks(2))]


def _convolve(bench: Bench) -> list[tuple[Tensor, Tensor]]:
    x, taps, bias = bench.normal(10, 70), bench.normal(4, 70), bench.normal(70)
    return _recurrent(
        bench, (3, 70), lambda t, *rest: bench.backend.convolve(x[t], taps, bias, *rest)
    )


def _scan(delta: bool, bench: Bench) -> list[tuple[Tensor, Tensor]]:
    (q, k), v = bench.normal(2, 10, 1, 9, scale=0.3), bench.normal(10, 2, 37)
    gates = bench.normal(2, 10, 2, scale=0.4).abs()

    def run(t: Tensor, *rest: Any) -> Tensor:
        return bench.backend.scan(q[t], k[t], v[t], tuple(gates[:, t]), delta, *rest)

    return _recurrent(bench, (2, 9, 37), run)


def _sampling(bench: Bench) -> list[tuple[Tensor, Tensor]]:
    logits = bench.normal(4, 300, scale=3).round()  # with ties at each cut
    settings = (
        bench.tensor([0.7, 1, 1, 2], torch.float32),
        bench.tensor([0, 7, 0, 40]),
        bench.tensor([1, 1, 0.31, 0.93], torch.float64),
    )
    ((whole, part),) = _twice(
        lambda r: bench.backend.log_softmax(logits[r], *(s[r] for s in settings))
    )
    uniforms = bench.tensor([0.0, 0.37, 1 - 2**-53, 0.81], torch.float64)
    return [
        (whole, part),
        (bench.backend.sample(whole, uniforms), bench.backend.sample(part, uniforms[1:])),
    ]


def quantizer_probe(scheme: Scheme) -> Probe:
    name = f"quantize ({scheme.name}, blocks of {scheme.block}, {scheme.scale_rule})"
    return Probe(name, partial(_quantize, scheme), 0)


def routing_probe(routing: Routing, experts: int) -> Probe:
    return Probe(f"route ({routing}, of {experts})", partial(_route, routing, experts), 1e-6)


def probes_for(needs: Requirements) -> Iterator[Probe]:
    """Those of every kernel that such a model may use. Some come more than once."""
    yield Probe("rms_norm", _rms_norm, 1e-6)
    yield Probe("rotary", _rotary, 0)
    yield Probe("convolve", _convolve, 1e-6)
    yield Probe("log_softmax and sample", _sampling, 1e-6)
    for name in ("sigmoid", "silu", "softplus", "exp"):
        yield Probe(f"pointwise ({name})", partial(_pointwise, name), 1e-5)
    for flag in (False, True):
        yield Probe(f"scan (delta rule: {flag})", partial(_scan, flag), 1e-6)
        for name, dtype in KV_FORMATS.items():
            about = f"{name} cache{', window and sinks' * flag}"
            tolerance = 1e-5 if name == "fp32" else 2**-9  # probabilities are rounded to BF16
            yield Probe(
                f"write_kv and attention ({about})", partial(_attention, dtype, flag), tolerance
            )
    for dtype in (torch.float32, torch.bfloat16):
        yield Probe(f"linear ({dtype})", partial(_linear, dtype, "none"), 1e-5)
    blocks = [(each, ActivationFunction(), False) for each in needs.linears]
    blocks += [(each, moe.function, moe.biased) for moe in needs.moes for each in moe.precisions]
    for precision, function, biased in blocks:
        scheme, activations = precision.scheme, precision.activations
        about = f"{precision.format}, activations {activations}"
        # FP8 tensor cores keep about 14 bits of a sum, and a hidden value may cross a tie.
        close, after_rounding = (1e-5, 1e-3) if activations == "none" else (1e-3, 2e-2)
        if scheme:
            yield quantizer_probe(scheme)
            yield Probe(f"linear ({about})", partial(_linear, scheme, activations), close)
        if scheme and (inputs := scheme.for_inputs(activations)):
            yield Probe(f"round_inputs ({precision.format})", partial(_round_inputs, inputs), 0)
        run = partial(_experts, scheme or torch.bfloat16, activations, function, biased)
        yield Probe(f"experts ({about}, {function.name}{', biased' * biased})", run, after_rounding)
    for moe in needs.moes:
        yield routing_probe(moe.routing, moe.experts)
