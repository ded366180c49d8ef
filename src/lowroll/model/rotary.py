"""Rotary angles, from tables in fp32: a stock model in BF16 would round its frequencies."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CHUNK = 1024

Angles = tuple[Tensor, Tensor]
"""cos and sin, [T, rotated channels / 2]."""


class _Table:
    """Grows as positions are reached."""

    def __init__(self, frequencies: Tensor, amplitude: float) -> None:
        self.frequencies, self.amplitude = frequencies.float().cpu().numpy(), amplitude
        self.table = np.empty((2, 0, len(frequencies)), np.float32)

    def at(self, positions: np.ndarray) -> Angles:
        while (known := self.table.shape[1]) <= positions.max():
            # The angles are rounded to fp32, as they were when the model was trained.
            steps = np.arange(known, known + _CHUNK, dtype=np.float32)
            angles = (steps[:, None] * self.frequencies).astype(np.float64)
            rows = np.stack([np.cos(angles), np.sin(angles)]) * self.amplitude
            self.table = np.concatenate([self.table, rows.astype(np.float32)], axis=1)
        cos, sin = self.table
        return torch.from_numpy(cos[positions]), torch.from_numpy(sin[positions])


class Rotary(nn.Module):
    """One table, or one for each type of layer."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        real = type(stock)(stock.config)
        names = (name for name, _ in real.named_buffers() if "original" not in name)
        self.tables = {
            prefix.rstrip("_"): _Table(
                getattr(real, f"{prefix}inv_freq"), getattr(real, f"{prefix}attention_scaling")
            )
            for prefix in (name.removesuffix("inv_freq") for name in names)
        }

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str = "") -> Angles:
        # A multimodal model has a position on each of several axes. For text they are all equal.
        return self.tables[layer_type].at(position_ids.flatten(0, -2)[0].numpy())
