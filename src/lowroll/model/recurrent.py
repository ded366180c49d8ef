"""Layers that keep a state of fixed size for each sequence: Mamba-2, and the gated delta rule."""

from typing import Any

from torch import Tensor

from lowroll.model.layers import ForwardBatch, Layer
from lowroll.model.source import WeightSource


class Recurrent(Layer):
    """`state_shapes` are those of one sequence: the convolution's inputs, and the recurrence's."""

    def __init__(
        self, weights: WeightSource, name: str, hf_model: Any, state: tuple[int, ...]
    ) -> None:
        super().__init__(weights, name)
        channels, _, taps = hf_model.conv1d.weight.shape
        self.state_shapes = [(taps - 1, channels), state]
        self.epsilon = float(hf_model.norm.variance_epsilon)

    def convolve(self, x: Tensor, step: ForwardBatch) -> Tensor:
        taps, bias = self.vector("conv1d.weight")[:, 0].T, self.vector("conv1d.bias")
        return step.convolve(self.kernels, self.name, x, taps, bias)

    def time_steps(self, raw: Tensor) -> Tensor:
        return self.kernels.pointwise(raw + self.vector("dt_bias"), "softplus")

    def decays(self, time_steps: Tensor) -> Tensor:
        pointwise = self.kernels.pointwise
        return pointwise(-pointwise(self.vector("A_log"), "exp") * time_steps, "exp")


class Mamba2(Recurrent):
    def __init__(self, weights: WeightSource, name: str, hf_model: Any) -> None:
        state = hf_model.num_heads, hf_model.ssm_state_size, hf_model.head_dim
        super().__init__(weights, name, hf_model, state)
        self.heads, self.groups = hf_model.num_heads, hf_model.n_groups
        self.limits = hf_model.time_step_limit
        self.projected = [hf_model.intermediate_size, hf_model.conv_dim, hf_model.num_heads]
        self.convolved = [
            hf_model.intermediate_size,
            *[hf_model.n_groups * hf_model.ssm_state_size] * 2,
        ]

    def forward(self, hidden_states: Tensor, step: ForwardBatch, **unused: object) -> Tensor:
        kernels = self.kernels
        gate, mixed, raw = self.project(hidden_states[0], "in_proj").split(self.projected, dim=-1)
        x, b, c = self.convolve(mixed, step).split(self.convolved, dim=-1)
        x = x.unflatten(1, (self.heads, -1))
        b, c = (each.unflatten(1, (self.groups, -1)) for each in (b, c))
        time_steps = self.time_steps(raw).clamp(*self.limits)
        y = step.scan(kernels, self.name, False, c, b, x, self.decays(time_steps), time_steps)
        y = (y + self.vector("D")[:, None] * x).flatten(1) * kernels.pointwise(gate, "silu")
        groups = y.unflatten(1, (self.groups, -1))
        y = kernels.rms_norm(groups, y.new_ones(groups.shape[-1]), self.epsilon).flatten(1)
        return self.project(y * self.vector("norm.weight"), "out_proj")[None]


class GatedDelta(Recurrent):
    def __init__(self, weights: WeightSource, name: str, hf_model: Any) -> None:
        state = hf_model.num_v_heads, hf_model.head_k_dim, hf_model.head_v_dim
        super().__init__(weights, name, hf_model, state)
        _, self.key_size, self.value_size = state
        self.convolved = [hf_model.key_dim, hf_model.key_dim, hf_model.value_dim]

    def _of_length(self, x: Tensor, length: float) -> Tensor:
        size = self.key_size
        weight = x.new_full((size,), length * size**-0.5)
        return self.kernels.rms_norm(x.unflatten(1, (-1, size)), weight, 1e-6 / size)

    def forward(self, hidden_states: Tensor, step: ForwardBatch, **unused: object) -> Tensor:
        x, kernels = hidden_states[0], self.kernels
        mixed, gate, b, a = (self.project(x, f"in_proj_{part}") for part in ("qkv", "z", "b", "a"))
        q, k, v = self.convolve(mixed, step).split(self.convolved, dim=-1)
        q, k = self._of_length(q, self.key_size**-0.5), self._of_length(k, 1.0)
        v = v.unflatten(1, (-1, self.value_size))
        gates = self.decays(self.time_steps(a)), kernels.pointwise(b, "sigmoid")
        y = step.scan(kernels, self.name, True, q, k, v, *gates)
        y = kernels.rms_norm(y, self.vector("norm.weight"), self.epsilon).flatten(1)
        return self.project(y * kernels.pointwise(gate, "silu"), "out_proj")[None]
