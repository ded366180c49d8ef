"""Quantizing a stream of shards as the plan says. Loading, sync and conversion all use this."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor
from lowroll.kernels import Backend, Weight, backend_for, check_finite
from lowroll.kernels.interface import SelfQuantizing
from lowroll.planning import Plan
from lowroll.weights.shards import WeightShard


def quantize_on_own_device(plan: Plan, shards: Iterable[WeightShard]) -> Iterator[WeightShard]:
    """Quantize shards on the GPU that holds the first of them, or else on the CPU."""
    shards = iter(shards)
    first = next(shards)
    values = first.values if isinstance(first.values, Tensor) else first.values.codes
    device = values.device if values.is_cuda else torch.device("cpu")
    backend = backend_for(device)
    yield from quantize_weights(plan, itertools.chain([first], shards), backend, device)


def quantize_weights(
    plan: Plan, shards: Iterable[WeightShard], backend: Backend, device: torch.device | str = "cpu"
) -> Iterator[WeightShard]:
    """Move each shard to the device, check that it is finite, and give it its entry's scheme."""
    for shard, overall_scale in with_overall_scales(plan, shards, backend, device):
        yield quantize_shard(shard, backend, overall_scale)


def with_overall_scales(
    plan: Plan, shards: Iterable[WeightShard], backend: Backend, device: torch.device | str
) -> Iterator[tuple[WeightShard, Tensor | None]]:
    """Yield each shard on the device, in its entry's scheme or plain, with any overall scale.

    Where one scale covers a whole matrix, a shard waits for the rest of its fused group, and they
    all share one scale.
    """
    group_sizes = Counter((e.group, e.scheme) for e in plan.entries for _ in range(e.parts))
    waiting: dict[object, list[tuple[WeightShard, Tensor]]] = defaultdict(list)

    for shard in shards:
        entry = shard.entry
        scheme = entry.scheme
        shard = replace(shard, values=shard.values.to(device))
        if isinstance(shard.values, QuantizedTensor):
            if shard.values.scheme == scheme:
                yield shard, None
                continue
            shard = replace(shard, values=shard.values.dequantize(), origin=None)
        assert isinstance(shard.values, Tensor)
        if scheme is None:
            check_finite_shard(shard)
        if scheme is None or not scheme.has_overall_scale:
            yield shard, None
        else:
            if not (amax := backend.amax(shard.values)).isfinite().all():
                check_finite_shard(shard)
            key = entry.group, scheme, shard.first_expert, len(shard.values)
            if len(waiting[key]) + 1 < group_sizes[entry.group, scheme]:
                # The sender may reuse its memory, unless the other part is in the same tensor.
                if entry.parts == 1 or shard.origin is None or shard.origin.shape != entry.shape:
                    shard = replace(shard, values=shard.values.clone(), origin=None)
                waiting[key].append((shard, amax))
                continue
            group = [*waiting.pop(key), (shard, amax)]
            overall_scale = scheme.overall_scale(torch.stack([amax for _, amax in group]).amax(0))
            yield from ((member, overall_scale) for member, _ in group)

    if stranded := [shard.name for group in waiting.values() for shard, _ in group]:
        raise LowrollError(
            f"{stranded[0]} shares a scale with the matrices that it is fused with, so they must "
            "all be given alike: all stacked or all by expert, and all quantized or none."
        )


def quantize_shard(shard: WeightShard, backend: Backend, overall: Tensor | None) -> WeightShard:
    """Quantize a shard from `with_overall_scales`, if it still has to be."""
    scheme = shard.entry.scheme
    if scheme is None or not isinstance(shard.values, Tensor):
        return shard
    quantized = backend.quantize(shard.values, scheme, overall)
    _check_scales(shard, quantized.scale)
    return replace(shard, values=quantized, origin=None)


def write_shard(
    weight: Weight, shard: WeightShard, backend: Backend, overall: Tensor | None
) -> None:
    """Quantize a shard from `with_overall_scales` into a weight, in one pass if that can."""
    if (
        shard.entry.scheme
        and isinstance(shard.values, Tensor)
        and isinstance(weight, SelfQuantizing)
    ):
        _check_scales(shard, weight.quantize_from(shard.first_expert, shard.values, overall))
    else:
        weight.write(shard.first_expert, quantize_shard(shard, backend, overall).values)


def _check_scales(shard: WeightShard, scales: Tensor) -> None:
    """Refuse a value that is not finite. It shows in its scale, which is far cheaper to look at."""
    assert shard.entry.scheme
    if shard.entry.scheme.scale_type.holds_nan(scales):
        check_finite_shard(shard)


def check_finite_shard(shard: WeightShard) -> None:
    """Refuse an unquantized shard that holds NaN or inf, with its position in its tensor."""
    assert isinstance(shard.values, Tensor)
    try:
        check_finite(shard.values.squeeze(0), shard.name)
    except LowrollError:
        # The origin may be far larger, so it is searched only for the message.
        if shard.origin is not None:
            check_finite(shard.origin, shard.name)
        raise
