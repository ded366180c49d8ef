"""Bringing a stream of parts to the precision that the plan gives them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor
from lowroll.kernels import Backend, check_finite
from lowroll.planning import Plan
from lowroll.weights.shards import WeightShard


def quantize_weights(
    plan: Plan, parts: Iterable[WeightShard], backend: Backend, device: torch.device | str = "cpu"
) -> Iterator[WeightShard]:
    """Each part on the device, in its entry's scheme, or unquantized; all of them finite.

    What is already in that scheme passes as it is. Where one scale covers a whole matrix, a part
    waits for those that it is fused with, and they share theirs.
    """
    sizes: Counter[object] = Counter()
    for entry in plan.entries:
        sizes[entry.group, entry.scheme] += entry.parts
    waiting: dict[object, list[tuple[WeightShard, Tensor]]] = {}

    for part in parts:
        entry, scheme = part.entry, part.entry.scheme
        part = replace(part, values=part.values.to(device))
        if isinstance(part.values, QuantizedTensor):
            if part.values.scheme == scheme:
                yield part
                continue
            part = replace(part, values=part.values.dequantize(), origin=None)
        assert isinstance(part.values, Tensor)
        if scheme is None:
            _check_finite(part)
            yield part
        elif not scheme.has_overall_scale:
            yield _quantized(part, backend, None)
        else:
            if not (amax := backend.amax(part.values)).isfinite().all():
                _check_finite(part)
            key = entry.group, scheme, part.first, len(part.values)
            group = waiting.pop(key, [])
            if len(group) + 1 < sizes[entry.group, scheme]:
                # The sender may use its memory again, unless the other half is in it too.
                if entry.parts == 1 or part.origin is None or part.origin.shape != entry.shape:
                    part = replace(part, values=part.values.clone(), origin=None)
                waiting[key] = [*group, (part, amax)]
                continue
            group.append((part, amax))
            overall = scheme.overall_scale(torch.stack([each for _, each in group]).amax(0))
            yield from (_quantized(member, backend, overall) for member, _ in group)

    for (part, _), *_ in waiting.values():
        raise LowrollError(
            f"{part.name} shares a scale with the matrices that it is fused with, so they must "
            "all be given alike: all stacked or all by expert, and all quantized or none."
        )


def _quantized(part: WeightShard, backend: Backend, overall: Tensor | None) -> WeightShard:
    scheme = part.entry.scheme
    assert scheme
    assert isinstance(part.values, Tensor)
    quantized = backend.quantize(part.values, scheme, overall)
    if scheme.scale_type.holds_nan(quantized.scale):
        _check_finite(part)
    return replace(part, values=quantized, origin=None)


def _check_finite(part: WeightShard) -> None:
    assert isinstance(part.values, Tensor)
    try:
        check_finite(part.values.squeeze(0), part.name)
    except LowrollError:
        if part.origin is not None:  # it may be far larger, so it is searched only for the message
            check_finite(part.origin, part.name)
        raise
