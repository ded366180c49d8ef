"""Functions of a token's position, looked up in tables that are worked out on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CHUNK = 1024

Angles = tuple[Tensor, Tensor]
"""cos and sin, [T, rotated channels / 2]."""


class PositionTable(nn.Module):
    """`function` gives a row for each of CHUNK positions. `reach` must have covered any look-up."""

    def __init__(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__()
        self._function, self._rows = function, torch.empty(0, dtype=torch.float32)

    def reach(self, length: int, device: torch.device) -> None:
        starts = range(len(self._rows), length, CHUNK)
        more = [torch.from_numpy(self._function(np.arange(at, at + CHUNK))) for at in starts]
        self._rows = torch.cat([self._rows.cpu(), *(rows.float() for rows in more)]).to(device)

    def forward(self, positions: Tensor) -> Tensor:
        return self._rows.index_select(0, positions)


def _angles(frequencies: np.ndarray, amplitude: float, positions: np.ndarray) -> np.ndarray:
    # The angles are rounded to fp32, as they were when the model was trained.
    angles = (positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * amplitude


class Rotary(nn.Module):
    """One table, or one for each type of layer. A stock model in BF16 rounds its frequencies."""

    def __init__(self, hf_model: Any) -> None:
        super().__init__()
        real = type(hf_model)(hf_model.config)
        for name, frequencies in real.named_buffers():
            if "original" not in name:
                prefix = name.removesuffix("inv_freq")
                amplitude = getattr(real, f"{prefix}attention_scaling")
                function = partial(_angles, frequencies.float().cpu().numpy(), amplitude)
                self.add_module(f"{prefix}table", PositionTable(function))

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str = "") -> Angles:
        table = self.get_submodule(f"{layer_type}_table".lstrip("_"))
        # A multimodal model has a position on each of several axes. For text they are all equal.
        rows = table(position_ids.flatten(0, -2)[0])
        return rows[:, 0].contiguous(), rows[:, 1].contiguous()
