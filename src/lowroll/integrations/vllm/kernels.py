"""`--quantization lowroll`: vLLM on a CPU runs a block-FP8 checkpoint on lowroll's kernels.

vLLM loads codes and scales into parameters of its usual names. They are then packed for our
kernels and dropped, at the first load and at every reload.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import (
    FusedMoEMethodBase,
    FusedMoeWeightScaleSupported,
    RoutedExperts,
)
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.parameter import BlockQuantScaleParameter, ModelWeightParameter
from vllm.model_executor.utils import set_weight_attrs

from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor, Scheme

if TYPE_CHECKING:
    from lowroll.kernels import Backend, Weight

_CODES = torch.float8_e4m3fn


def _backend() -> "Backend":
    from lowroll.kernels import select_backend  # every vLLM process imports this module

    return select_backend("cpu")


def _packed(codes: Tensor, scales: Tensor, scheme: Scheme) -> "Weight":
    """From [E, N, K] and its grid of scales."""
    from lowroll.kernels import ActivationQuantizer

    backend, inputs, (count, rows, columns) = _backend(), scheme.for_inputs("dynamic"), codes.shape
    assert inputs
    rounding = ActivationQuantizer(backend.round_inputs, inputs, None)
    weight = backend.allocate((count, rows, columns), scheme, rounding)
    weight.write(0, QuantizedTensor(codes.detach().view(torch.uint8), scales.detach(), scheme))
    return weight


def _drop(layer: nn.Module, *names: str) -> None:
    for name in names:
        setattr(layer, name, nn.Parameter(torch.empty(0), requires_grad=False))


@register_quantization_config("lowroll")
class Config(Fp8Config):
    @classmethod
    def get_name(cls) -> str:
        return "lowroll"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.half, torch.float32]

    @classmethod
    def override_quantization_method(
        cls, declared: dict[str, Any], asked: str | None, hf_config: Any = None
    ) -> str | None:
        if asked != "lowroll":
            return None
        if declared.get("quant_method") != "fp8" or not declared.get("weight_block_size"):
            raise LowrollError(
                "--quantization lowroll runs block FP8 in the fp8 dialect, as `lowroll convert "
                "--format fp8_block` writes it."
            )
        return "lowroll"

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return super().get_quant_method(layer, prefix)
        if not get_current_vllm_config().model_config.enforce_eager:
            raise LowrollError("--quantization lowroll needs --enforce-eager.")
        is_kept = is_layer_skipped(
            prefix,
            self.ignored_layers,
            self.packed_modules_mapping,
            match_mode=self.ignored_layers_match_mode,
        )
        scheme = Scheme(block=tuple(self.weight_block_size))
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if is_kept else Linear(scheme)
        moe = layer.moe_config
        return UnquantizedFusedMoEMethod(moe) if is_kept else Experts(moe, scheme)


class Linear(LinearMethodBase):
    """Matrices that vLLM fuses are one here too."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *sizes: Any,
        **attributes: Any,
    ) -> None:
        self._heights, width = output_partition_sizes, input_size_per_partition
        self._grids = [self._scheme.scale_shape((height, width)) for height in self._heights]
        layer.weight_block_size = list(self._scheme.block)
        if any(height % layer.weight_block_size[0] for height in self._heights[:-1]):
            raise LowrollError(
                f"vLLM misplaces the scales of {layer.prefix}, as no block divides the heights "
                f"{self._heights}. `lowroll plan --target vllm` says what to keep."
            )
        axes = {"input_dim": 1, "output_dim": 0, "weight_loader": attributes["weight_loader"]}
        grid = torch.empty(sum(g[0] for g in self._grids), self._grids[0][1], dtype=torch.float32)
        codes = torch.empty(sum(self._heights), width, dtype=_CODES)
        layer.register_parameter("weight", ModelWeightParameter(data=codes, **axes))
        layer.register_parameter("weight_scale_inv", BlockQuantScaleParameter(data=grid, **axes))

    def process_weights_after_loading(self, layer: Any) -> None:
        self._weight = _packed(layer.weight[None], layer.weight_scale_inv[None], self._scheme)
        _drop(layer, "weight", "weight_scale_inv")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = _backend().linear(x.flatten(0, -2).float().contiguous(), self._weight)
        return (y if bias is None else y + bias).to(x.dtype).unflatten(0, x.shape[:-1])


class Experts(FusedMoEMethodBase):
    """vLLM routes; this runs the chosen experts."""

    def __init__(self, moe: Any, scheme: Scheme) -> None:
        super().__init__(moe)
        self._scheme = scheme

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        is_usual = layer.activation.value == "silu" and not layer.apply_router_weight_on_input
        if self.moe.has_bias or self.moe.use_ep or layer.swiglu_limit or not is_usual:
            raise LowrollError(
                "--quantization lowroll runs SwiGLU experts without biases, limits, weighted "
                "inputs or expert parallelism. `lowroll serve` runs more."
            )
        layer.weight_block_size, inner = list(self._scheme.block), intermediate_size_per_partition
        by_block = attributes | {"quant_method": FusedMoeWeightScaleSupported.BLOCK.value}
        for name, parts, shape in (
            ("w13", 2, (inner, hidden_size)),
            ("w2", 1, (hidden_size, inner)),
        ):
            for suffix, (rows, columns), dtype, own in (
                ("weight", shape, _CODES, attributes),
                ("weight_scale_inv", self._scheme.scale_shape(shape), torch.float32, by_block),
            ):
                values = torch.empty(num_experts, parts * rows, columns, dtype=dtype)
                layer.register_parameter(f"{name}_{suffix}", each := nn.Parameter(values, False))
                set_weight_attrs(each, own)

    def process_weights_after_loading(self, layer: Any) -> None:
        from lowroll import kernels

        halves = zip(
            layer.w13_weight.chunk(2, 1), layer.w13_weight_scale_inv.chunk(2, 1), strict=True
        )
        stacks = (*halves, (layer.w2_weight, layer.w2_weight_scale_inv))
        gate, up, down = (_packed(codes, scales, self._scheme) for codes, scales in stacks)
        self._block = kernels.ExpertWeights(gate, up, down)
        _drop(layer, "w13_weight", "w13_weight_scale_inv", "w2_weight", "w2_weight_scale_inv")

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        inputs = x.float().contiguous(), topk_ids.long(), topk_weights.float()
        return _backend().experts(*inputs, self._block).to(x.dtype)
