"""The plugin that verl loads: for each of its checkpoint engines X, a quantizing `lowroll_X`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from verl.checkpoint_engine import CheckpointEngineRegistry

import lowroll
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.checkpoint.writer.layout import Layout

__all__ = ["register", "scaled_fp8_blockwise"]

_NamedTensors = Iterable[tuple[str, Tensor]]
_TRANSPORTS = ("nccl", "nixl", "mooncake", "kimi_ckpt_engine")


def scaled_fp8_blockwise(
    data_hp: Tensor, weight_block_size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Quantize to E4M3 codes, and the fp32 grid of scales that multiply them.

    This can replace verl's function of the same name. It takes any shape, stacks of experts too.
    The grid has a last axis of 1, which verl's callers squeeze away.
    """
    rows, columns = weight_block_size
    quantized = lowroll.quantize(data_hp, "fp8_block", block=(rows, columns))
    return quantized.codes.view(torch.float8_e4m3fn), quantized.scale[..., None]


class _QuantizingMixin:
    """A mixin that makes one of verl's checkpoint engines send a served checkpoint's tensors.

    Every verl process imports this module, so the heavy imports wait until they are needed.
    """

    def __init__(
        self,
        *arguments: Any,
        layout: str | os.PathLike[str] | None = None,
        rollout: str | None = None,
        **options: Any,
    ) -> None:
        if layout is None or rollout is None:
            raise LowrollError(
                "This checkpoint engine needs two engine_kwargs: layout, the file that `lowroll "
                "layout` wrote, and rollout, the value of rollout.name."
            )
        if rollout == "vllm":
            raise LowrollError(
                "verl's vLLM worker quantizes whatever it receives, so it would take codes for "
                "weights. Use SGLang, or give verl lowroll's scaled_fp8_blockwise instead."
            )
        self._layout_path = layout
        super().__init__(*arguments, **options)

    @cached_property
    def _layout(self) -> "Layout":
        from lowroll.checkpoint.writer.layout import Layout

        return Layout.load(self._layout_path)

    def _quantize(self, weights: _NamedTensors) -> _NamedTensors:
        """Turn the policy's tensors into those of the layout, one at a time."""
        from lowroll.kernels import quantizing_backend
        from lowroll.utils.devices import resolve_device
        from lowroll.weights import named_tensors, quantize_weights, shards_of

        plan = self._layout.plan
        device = resolve_device("cuda" if torch.cuda.is_available() else "cpu")
        backend = quantizing_backend(device, (entry.scheme for entry in plan.entries))
        shards = shards_of(plan, named_tensors(weights))
        return self._layout.tensors(quantize_weights(plan, shards, backend, device))

    def send_weights(self, weights: _NamedTensors, *rest: Any, **options: Any) -> Any:
        return super().send_weights(self._quantize(weights), *rest, **options)  # type: ignore[misc]


def register(transport: str) -> None:
    """Add `lowroll_<transport>` to verl's registry. Importing this module adds verl's own."""
    inner = CheckpointEngineRegistry.get(transport)
    engine = type(f"Quantizing{inner.__name__}", (_QuantizingMixin, inner), {})
    CheckpointEngineRegistry.register(f"lowroll_{transport}")(engine)


for _transport in _TRANSPORTS:
    with suppress(ValueError):  # its library is not installed
        register(_transport)
