"""Layers that keep a state of fixed size for each sequence: Mamba-2 and Gated DeltaNet."""

from typing import Any

from torch import Tensor

from lowroll.model.layers import ForwardBatch, Layer, LayerContext


class Recurrent(Layer):
    """The base of layers that run a causal convolution and then a linear recurrence.

    Attributes:
        state_shapes: one sequence's states. The convolution's is [taps - 1, channels], and a
            subclass appends the recurrence's, [heads, key size, value size].
    """

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        channels, _, taps = hf_module.conv1d.weight.shape
        self.state_shapes: list[tuple[int, ...]] = [(taps - 1, channels)]
        self.epsilon = float(hf_module.norm.variance_epsilon)

    def convolve(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Apply `conv1d` and silu to [T, channels]."""
        taps = self.vector("conv1d.weight")[:, 0].T
        return batch.convolve(self.name, x, taps, self.vector("conv1d.bias"))

    def time_steps(self, dt: Tensor) -> Tensor:
        """Return softplus(dt + dt_bias), [T, heads]."""
        return self.backend.pointwise(dt + self.vector("dt_bias"), "softplus")

    def decays(self, dt: Tensor) -> Tensor:
        """Return exp(-exp(A_log) × dt), the factor on each head's state at each token."""
        a = -self.backend.pointwise(self.vector("A_log"), "exp")
        return self.backend.pointwise(a * dt, "exp")


class Mamba2(Recurrent):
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


class GatedDeltaNet(Recurrent):
    """Linear attention by the gated delta rule, as in Qwen3.5."""

    def __init__(self, context: LayerContext, name: str, hf_module: Any) -> None:
        super().__init__(context, name, hf_module)
        self.k_dim, self.v_dim = hf_module.head_k_dim, hf_module.head_v_dim
        self.state_shapes.append((hf_module.num_v_heads, self.k_dim, self.v_dim))
        self.conv_sizes = [hf_module.key_dim, hf_module.key_dim, hf_module.value_dim]

    def _l2_norm(self, x: Tensor, length: float) -> Tensor:
        """Split [T, heads × k_dim] into heads, and scale each to this length by an RMS norm."""
        weight = x.new_full((self.k_dim,), length * self.k_dim**-0.5)
        return self.backend.rms_norm(x.unflatten(1, (-1, self.k_dim)), weight, 1e-6 / self.k_dim)

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, **_: object) -> Tensor:
        x = hidden_states[0]
        qkv, gate, b, a = (self.linear(x, f"in_proj_{name}") for name in ("qkv", "z", "b", "a"))
        q, k, v = self.convolve(qkv, batch).split(self.conv_sizes, dim=-1)
        q, k = self._l2_norm(q, self.k_dim**-0.5), self._l2_norm(k, 1.0)
        v = v.unflatten(1, (-1, self.v_dim))
        decays = self.decays(self.time_steps(a))
        beta = self.backend.pointwise(b, "sigmoid")
        y = batch.scan(self.name, q, k, v, decays, beta, delta=True)
        y = self.backend.rms_norm(y, self.vector("norm.weight"), self.epsilon).flatten(1)
        return self.linear(y * self.backend.pointwise(gate, "silu"), "out_proj")[None]
