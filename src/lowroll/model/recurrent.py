"""Layers that keep a state of fixed size for each sequence, in place of a KV cache."""

from typing import Any

import torch
from torch import Tensor

from lowroll.model.layers import ForwardBatch, Layer, LayerContext, child_name


class Recurrent(Layer):
    """The base of layers that run a causal convolution.

    Attributes:
        state_shapes: one sequence's states. The convolution's is [taps - 1, channels], and a
            subclass appends that of any recurrence, [heads, key size, value size].
    """

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.conv = child_name(hf_module, "conv1d", "conv")
        channels, _, taps = getattr(hf_module, self.conv).weight.shape
        self.state_shapes: list[tuple[int, ...]] = [(taps - 1, channels)]

    def convolve(self, x: Tensor, batch: ForwardBatch, silu: bool = True) -> Tensor:
        """Apply the convolution, and then silu, to [T, channels]."""
        taps = self.vector(f"{self.conv}.weight")[:, 0].T
        return batch.convolve(self.name, x, taps, self.vector(f"{self.conv}.bias"), silu=silu)


class ShortConvolution(Recurrent):
    """LFM2's mixer: a convolution between two gates."""

    def forward(self, hidden_states: Tensor, seq_idx: ForwardBatch, **_: object) -> Tensor:
        before, after, x = self.linear(hidden_states[0], "in_proj").chunk(3, dim=-1)
        return self.linear(after * self.convolve(before * x, seq_idx, silu=False), "out_proj")[None]


class LinearRecurrence(Recurrent):
    """The base of layers whose convolution is followed by a linear recurrence and a gated norm."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.epsilon = float(hf_module.norm.variance_epsilon)

    def time_steps(self, dt: Tensor) -> Tensor:
        """Return softplus(dt + dt_bias), [T, heads]."""
        return self.backend.pointwise(dt + self.vector("dt_bias"), "softplus")

    def decays(self, dt: Tensor) -> Tensor:
        """Return exp(-exp(A_log) × dt), the factor on each head's state at each token."""
        a = -self.backend.pointwise(self.vector("A_log"), "exp")
        return self.backend.pointwise(a * dt, "exp")


class Mamba2(LinearRecurrence):
    """Mamba-2's mixer. Its C, B and x are the recurrence's queries, keys and values."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.num_heads, self.num_groups = hf_module.num_heads, hf_module.n_groups
        self.state_shapes.append((self.num_heads, hf_module.ssm_state_size, hf_module.head_dim))
        self.dt_limits = hf_module.time_step_limit
        bc_size = self.num_groups * hf_module.ssm_state_size
        self.proj_sizes = [hf_module.intermediate_size, hf_module.conv_dim, self.num_heads]
        self.conv_sizes = [hf_module.intermediate_size, bc_size, bc_size]

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, **_: object) -> Tensor:
        gate, xbc, dt = self.linear(hidden_states[0], "in_proj").split(self.proj_sizes, dim=-1)
        x, b, c = self.convolve(xbc, batch).split(self.conv_sizes, dim=-1)
        x = x.unflatten(1, (self.num_heads, -1))
        b, c = (each.unflatten(1, (self.num_groups, -1)) for each in (b, c))
        dt = self.time_steps(dt).clamp(*self.dt_limits)
        y = batch.scan(self.name, c, b, x, self.decays(dt), dt, delta=False)
        y = (y + self.vector("D")[:, None] * x).flatten(1) * self.backend.pointwise(gate, "silu")
        groups = y.unflatten(1, (self.num_groups, -1))
        y = self.backend.rms_norm(groups, y.new_ones(groups.shape[-1]), self.epsilon).flatten(1)
        return self.linear(y * self.vector("norm.weight"), "out_proj")[None]


class GatedDeltaNet(LinearRecurrence):
    """Linear attention by the gated delta rule, as in Qwen3-Next and Qwen3.5."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.k_dim, self.v_dim = hf_module.head_k_dim, hf_module.head_v_dim
        self.state_shapes.append((hf_module.num_v_heads, self.k_dim, self.v_dim))
        self.conv_sizes = [hf_module.key_dim, hf_module.key_dim, hf_module.value_dim]
        self.num_k_heads = hf_module.num_k_heads
        self.is_fused = hasattr(hf_module, "in_proj_qkvz")

    def _project(self, x: Tensor) -> list[Tensor]:
        """Return the convolution's input, the gate, and what beta and the decay are made from."""
        if not self.is_fused:
            return [self.linear(x, f"in_proj_{name}") for name in ("qkv", "z", "b", "a")]
        # Qwen3-Next's two projections have their outputs grouped by key head.
        shape = (len(x), self.num_k_heads, -1)
        qkvz, ba = (self.linear(x, f"in_proj_{name}").view(shape) for name in ("qkvz", "ba"))
        q_size, k_size, v_size = (size // self.num_k_heads for size in self.conv_sizes)
        parts = *qkvz.split([q_size, k_size, v_size, v_size], dim=-1), *ba.chunk(2, dim=-1)
        q, k, v, *others = (part.flatten(1) for part in parts)
        return [torch.cat([q, k, v], dim=1), *others]

    def _l2_norm(self, x: Tensor, length: float) -> Tensor:
        """Split [T, heads × k_dim] into heads, and scale each to this length by an RMS norm."""
        weight = x.new_full((self.k_dim,), length * self.k_dim**-0.5)
        return self.backend.rms_norm(x.unflatten(1, (-1, self.k_dim)), weight, 1e-6 / self.k_dim)

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, **_: object) -> Tensor:
        qkv, gate, b, a = self._project(hidden_states[0])
        q, k, v = self.convolve(qkv, batch).split(self.conv_sizes, dim=-1)
        q, k = self._l2_norm(q, self.k_dim**-0.5), self._l2_norm(k, 1.0)
        v = v.unflatten(1, (-1, self.v_dim))
        decays = self.decays(self.time_steps(a))
        beta = self.backend.pointwise(b, "sigmoid")
        y = batch.scan(self.name, q, k, v, decays, beta, delta=True)
        y = self.backend.rms_norm(y, self.vector("norm.weight"), self.epsilon).flatten(1)
        return self.linear(y * self.backend.pointwise(gate, "silu"), "out_proj")[None]
