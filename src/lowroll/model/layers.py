"""The modules that take the place of a stock model's own. They hold names, not weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowroll.kernels import Cache, PagedBatch
from lowroll.model.weights import Weights
from lowroll.routing import Routing


@dataclass(frozen=True)
class Step:
    """What attention needs beside its input. transformers hands it down as a keyword.

    Attributes:
        batch: where the step's tokens stand.
        pages: the KV cache, [layers, pages, ...].
    """

    batch: PagedBatch
    pages: Tensor


class Layer(nn.Module):
    """Stands in for the stock module called `name`."""

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        self.weights, self.kernels, self.name = weights, weights.backend, name

    def project(self, x: Tensor, name: str) -> Tensor:
        """[T, K] through the linear layer of that name, with its bias if it has one."""
        (matrix,) = self.weights.matrices[f"{name}.weight"]
        y = self.kernels.linear(x, matrix)
        bias = self.weights.vectors.get(f"{name}.bias")
        return y if bias is None else y.add_(bias)


class Embedding(Layer):
    def forward(self, ids: Tensor) -> Tensor:
        (matrix,) = self.weights.matrices[f"{self.name}.weight"]
        return matrix.rows(ids[0])[None]


class Head(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return self.project(x[0], self.name)[None]


class Norm(Layer):
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        super().__init__(weights, name)
        self.epsilon = float(epsilon)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weights.vectors[f"{self.name}.weight"], self.epsilon)


class RotaryTable(nn.Module):
    """cos and sin [T, D/2] in fp32, from a table that grows as positions are reached."""

    _CHUNK = 1024

    def __init__(self, frequencies: Tensor, amplitude: float) -> None:
        super().__init__()
        self.frequencies, self.amplitude = frequencies.numpy(), amplitude
        self.table = np.empty((2, 0, len(frequencies)), np.float32)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        positions = position_ids[0].numpy()
        while (known := self.table.shape[1]) <= positions.max():
            # The angles are rounded to fp32, as they were when the model was trained.
            steps = np.arange(known, known + self._CHUNK, dtype=np.float32)
            angles = (steps[:, None] * self.frequencies).astype(np.float64)
            rows = np.stack([np.cos(angles), np.sin(angles)]) * self.amplitude
            self.table = np.concatenate([self.table, rows.astype(np.float32)], axis=1)
        cos, sin = self.table
        return torch.from_numpy(cos[positions]), torch.from_numpy(sin[positions])


class Attention(Layer):
    def __init__(self, weights: Weights, name: str, stock: Any, window: int | None) -> None:
        super().__init__(weights, name)
        self.index, self.head_dim, self.scale = stock.layer_idx, stock.head_dim, stock.scaling
        self.window, self.cache_scales = window, weights.cache_scales(name)
        self.q_norm = getattr(stock, "q_norm", None)
        self.k_norm = getattr(stock, "k_norm", None)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        step: Step,
        **unused: object,
    ) -> tuple[Tensor, None]:
        x, kernels = hidden_states[0], self.kernels
        q, k, v = (
            self.project(x, f"{self.name}.{part}").view(len(x), -1, self.head_dim)
            for part in ("q_proj", "k_proj", "v_proj")
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = kernels.rotary(q, *position_embeddings), kernels.rotary(k, *position_embeddings)
        cache = self._cache(step.pages[self.index], k, v)
        kernels.write_kv(cache, k, v, step.batch.slots)
        mixed = kernels.attention(q, cache, step.batch, self.scale, self.window)
        return self.project(mixed.view(len(x), -1), f"{self.name}.o_proj")[None], None

    def _cache(self, pages: Tensor, keys: Tensor, values: Tensor) -> Cache:
        if not self.cache_scales:
            return Cache(pages)
        for_keys, for_values = self.cache_scales
        if for_keys.observes(keys) & for_values.observes(values):
            return Cache(pages)
        return Cache(pages, (for_keys.value or 1.0, for_values.value or 1.0))


class Mlp(Layer):
    """A dense MLP is one expert that every token chooses."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states[0]
        (gate,), (up,), (down,) = (
            self.weights.matrices[f"{self.name}.{part}.weight"]
            for part in ("gate_proj", "up_proj", "down_proj")
        )
        ids = torch.zeros(len(x), 1, dtype=torch.int64)
        return self.kernels.experts(x, ids, torch.ones_like(x[:, :1]), gate, up, down)[None]


class Moe(Layer):
    """A whole MoE block. `chosen` holds the experts [T, top_k] of its latest call."""

    def __init__(self, weights: Weights, name: str, router: str, routing: Routing) -> None:
        super().__init__(weights, name)
        self.router, self.routing = router, routing
        self.chosen = torch.empty(0, routing.top_k, dtype=torch.int64)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states[0]
        ids, shares = self.kernels.route(self.project(x, self.router), self.routing)
        self.chosen = ids
        gate, up = self.weights.matrices[f"{self.name}.experts.gate_up_proj"]
        (down,) = self.weights.matrices[f"{self.name}.experts.down_proj"]
        return self.kernels.experts(x, ids, shares, gate, up, down)[None]
