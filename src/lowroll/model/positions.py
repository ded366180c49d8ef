"""The rotary embedding and other functions of position, as tables that the host computes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowroll.model.layers import Layer, LayerContext

POSITION_CHUNK = 1024
"""The positions that are computed at a time, so that no row depends on how a table grew."""

CosSin = tuple[Tensor, Tensor]
"""The cosines and sines of the rotary angles, each [T, rotated channels / 2]."""


class PositionTable(nn.Module):
    """A cache of a function's rows, one for each position. `extend` must cover every look-up."""

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__()
        self._function = function
        self._rows = torch.empty(0, dtype=torch.float32)

    def extend(self, length: int, device: torch.device) -> None:
        """Compute the rows that are missing below `length`."""
        starts = range(len(self._rows), length, POSITION_CHUNK)
        chunks = (self._function(np.arange(start, start + POSITION_CHUNK)) for start in starts)
        new_rows = [torch.from_numpy(chunk).float() for chunk in chunks]
        self._rows = torch.cat([self._rows.cpu(), *new_rows]).to(device)

    def forward(self, positions: Tensor) -> Tensor:
        return self._rows.index_select(0, positions)


def _cos_sin(inv_freq: np.ndarray, attention_scaling: float, positions: np.ndarray) -> np.ndarray:
    # The angles are rounded to fp32, as they were when the model was trained.
    angles = (positions.astype(np.float32)[:, None] * inv_freq).astype(np.float64)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * attention_scaling


class RotaryEmbedding(Layer):
    """The cosines and sines of RoPE, in one table or in one for each type of layer."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        # It is built anew, as `hf_module` has no values, and a model in BF16 has rounded ones.
        rotary = type(hf_module)(hf_module.config)
        for key, inv_freq in rotary.named_buffers():
            if "original" not in key:
                prefix = key.removesuffix("inv_freq")
                scaling = getattr(rotary, f"{prefix}attention_scaling")
                scaling = hf_module.config.rope_parameters.get("short_mscale", scaling)  # Phi-MoE's
                function = partial(_cos_sin, inv_freq.float().cpu().numpy(), scaling)
                self.add_module(f"{prefix}table", PositionTable(function))

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str = "") -> CosSin:
        table = self.get_submodule(f"{layer_type}_table" if layer_type else "table")
        # A multimodal model has a position on each of several axes. For text they are all equal.
        rows = table(position_ids.flatten(0, -2)[0])
        return rows[:, 0].contiguous(), rows[:, 1].contiguous()
