"""The method `--quantization lowroll`, by which vLLM runs block FP8 on lowroll's CPU kernels.

vLLM loads codes and scales into parameters of its usual names. They are then packed for our
kernels and dropped, at the first load and at every reload. Every vLLM process imports this module,
so the kernels are imported only where they are used.
"""

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
import xxhash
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

_CODES_DTYPE = torch.float8_e4m3fn
_MOE = "vllm.model_executor.layers.fused_moe"
# Older releases have no router for a CPU, and leave it to the method to call one of these modules.
_HAS_ROUTER = find_spec(f"{_MOE}.router.cpu_router") is not None
_ROUTING_MODULE = (
    f"{_MOE}.cpu_fused_moe" if find_spec(f"{_MOE}.cpu_fused_moe") else f"{_MOE}.experts.cpu_moe"
)
_ROUTING_SETTINGS = (
    *("top_k", "use_grouped_topk", "renormalize", "topk_group", "num_expert_group"),
    *(
        "custom_routing_function",
        "scoring_func",
        "routed_scaling_factor",
        "e_score_correction_bias",
    ),
)


def _backend() -> "Backend":
    from lowroll.kernels import load_backend

    return load_backend("cpu")


def _pack(codes: Tensor, scales: Tensor, scheme: Scheme) -> "Weight":
    """Pack codes [E, N, K] and their grid of scales for the CPU kernels."""
    from lowroll.kernels import ActivationQuantizer

    input_scheme = scheme.for_inputs("dynamic")
    assert input_scheme
    quantizer = ActivationQuantizer(_backend().round_inputs, input_scheme, None)
    experts, rows, columns = codes.shape
    weight = _backend().allocate((experts, rows, columns), scheme, quantizer)
    weight.write(0, QuantizedTensor(codes.detach().view(torch.uint8), scales.detach(), scheme))
    return weight


def _release(layer: nn.Module, *names: str) -> None:
    """Free parameters that have been packed. Their checksums stay, for vLLM's own to cover."""
    for name in names:
        data = getattr(layer, name).detach().contiguous().view(torch.uint8).numpy()
        checksum = torch.tensor(list(xxhash.xxh3_64_digest(data)), dtype=torch.uint8)
        setattr(layer, name, nn.Parameter(checksum, requires_grad=False))


@register_quantization_config("lowroll")
class LowrollFp8Config(Fp8Config):
    """vLLM's FP8 config, with lowroll's methods for linear layers and experts."""

    @classmethod
    def get_name(cls) -> str:
        return "lowroll"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.half, torch.float32]

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Take over a block-FP8 checkpoint, but only when the user asks for that."""
        if user_quant != "lowroll":
            return None
        if hf_quant_cfg.get("quant_method") != "fp8" or not hf_quant_cfg.get("weight_block_size"):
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
        mode = getattr(self, "ignored_layers_match_mode", None)  # which older releases lack
        options = {"match_mode": mode} if mode else {}
        is_kept = is_layer_skipped(
            prefix, self.ignored_layers, self.packed_modules_mapping, **options
        )
        scheme = Scheme(block=tuple(self.weight_block_size))
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if is_kept else LowrollLinearMethod(scheme)
        moe = layer.moe_config
        return UnquantizedFusedMoEMethod(moe) if is_kept else LowrollMoEMethod(moe, scheme)


class LowrollLinearMethod(LinearMethodBase):
    """The method for a linear layer. Matrices that vLLM fuses are one here too."""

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
        heights = output_partition_sizes
        layer.weight_block_size = list(self._scheme.block)
        if any(height % layer.weight_block_size[0] for height in heights[:-1]):
            raise LowrollError(
                f"vLLM misplaces the scales of {layer.prefix}, as no block divides the heights "
                f"{heights}. `lowroll plan --target vllm` says what to keep."
            )
        shape = (sum(heights), input_size_per_partition)
        codes = torch.empty(shape, dtype=_CODES_DTYPE)
        grid = torch.empty(self._scheme.scale_shape(shape), dtype=torch.float32)
        axes = {"input_dim": 1, "output_dim": 0, "weight_loader": attributes["weight_loader"]}
        layer.register_parameter("weight", ModelWeightParameter(data=codes, **axes))
        layer.register_parameter("weight_scale_inv", BlockQuantScaleParameter(data=grid, **axes))

    def process_weights_after_loading(self, layer: Any) -> None:
        self._weight = _pack(layer.weight[None], layer.weight_scale_inv[None], self._scheme)
        _release(layer, "weight", "weight_scale_inv")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = _backend().linear(x.flatten(0, -2).float().contiguous(), self._weight)
        return (y if bias is None else y + bias).to(x.dtype).unflatten(0, x.shape[:-1])


class LowrollMoEMethod(FusedMoEMethodBase):
    """The method for an MoE layer, which runs the experts that vLLM has routed to."""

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
        is_swiglu = layer.activation.value == "silu" and not layer.apply_router_weight_on_input
        if self.moe.has_bias or self.moe.use_ep or layer.swiglu_limit or not is_swiglu:
            raise LowrollError(
                "--quantization lowroll runs SwiGLU experts without biases, limits, weighted "
                "inputs or expert parallelism. `lowroll serve` runs more."
            )
        layer.weight_block_size = list(self._scheme.block)
        by_block = attributes | {"quant_method": FusedMoeWeightScaleSupported.BLOCK.value}

        def add_stack(name: str, parts: int, shape: tuple[int, int]) -> None:
            """Register the codes and the scales of `parts` matrices, one above the other."""
            for suffix, (rows, columns), dtype, attrs in (
                ("weight", shape, _CODES_DTYPE, attributes),
                ("weight_scale_inv", self._scheme.scale_shape(shape), torch.float32, by_block),
            ):
                values = torch.empty(num_experts, parts * rows, columns, dtype=dtype)
                parameter = nn.Parameter(values, requires_grad=False)
                layer.register_parameter(f"{name}_{suffix}", parameter)
                set_weight_attrs(parameter, attrs)

        add_stack("w13", 2, (intermediate_size_per_partition, hidden_size))  # gate and up
        add_stack("w2", 1, (hidden_size, intermediate_size_per_partition))  # down

    def process_weights_after_loading(self, layer: Any) -> None:
        from lowroll.kernels import ExpertWeights

        codes = layer.w13_weight.chunk(2, dim=1)
        scales = layer.w13_weight_scale_inv.chunk(2, dim=1)
        gate, up = (_pack(codes[part], scales[part], self._scheme) for part in (0, 1))
        down = _pack(layer.w2_weight, layer.w2_weight_scale_inv, self._scheme)
        self._block = ExpertWeights(gate, up, down)
        _release(layer, "w13_weight", "w13_weight_scale_inv", "w2_weight", "w2_weight_scale_inv")

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        inputs = x.float().contiguous(), topk_ids.long(), topk_weights.float()
        return _backend().experts(*inputs, self._block).to(x.dtype)

    @property
    def is_monolithic(self) -> bool:
        """Whether vLLM is to call `apply_monolithic`, and leave the routing to it."""
        return not _HAS_ROUTER

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        settings = {name: getattr(layer, name) for name in _ROUTING_SETTINGS}
        select_experts = importlib.import_module(_ROUTING_MODULE).select_experts
        return self.apply(layer, x, *select_experts(x, router_logits, **settings))
