"""Stand-ins for vLLM's kernels for NVFP4 with BF16 inputs, of which it has none for a CPU.

The configuration, the parameters and the loaders stay vLLM's own.
"""

import traceback

import torch
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import select_experts
from vllm.model_executor.layers.quantization import modelopt

MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def dequantize(packed, scales, global_scale):
    if any(frame.name == "finalize_layerwise_processing" for frame in traceback.extract_stack()):
        raise MemoryError("vLLM has kept this layer's tensors until the end of the update.")
    values = torch.tensor([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)])
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    return (values[codes] * scales.float().repeat_interleave(16, -1) * global_scale).bfloat16()


class LinearKernel:
    def process_weights_after_loading(self, layer):
        self.weight = dequantize(layer.weight, layer.weight_scale, layer.weight_global_scale)

    def apply_weights(self, layer, x, bias):
        return torch.nn.functional.linear(x, self.weight, bias)


def process_experts(method, layer):
    first, second = layer.w13_weight_scale_2[:, 0], layer.w2_weight_scale_2  # as Marlin takes them
    method.gate_up = dequantize(layer.w13_weight, layer.w13_weight_scale, first[:, None, None])
    method.down = dequantize(layer.w2_weight, layer.w2_weight_scale, second[:, None, None])


def apply_experts(method, layer, x, router_logits, *_, **__):
    weights, ids = select_experts(x, router_logits, layer.top_k, False, layer.renormalize)
    gate, up = (x @ method.gate_up.mT).chunk(2, -1)
    outputs = (torch.nn.functional.silu(gate) * up) @ method.down.mT  # of every expert
    chosen = outputs[ids.long(), torch.arange(len(x))[:, None]]
    return (chosen * weights[..., None]).sum(1).to(x.dtype)


modelopt.init_nvfp4_linear_kernel = lambda use_a16: LinearKernel()
modelopt.select_nvfp4_moe_backend = lambda **_: (None, None)
modelopt.ModelOptNvFp4FusedMoE.process_weights_after_loading = process_experts
modelopt.ModelOptNvFp4FusedMoE.get_fused_moe_quant_config = lambda method, layer: None
modelopt.ModelOptNvFp4FusedMoE.is_monolithic = True
modelopt.ModelOptNvFp4FusedMoE.apply_monolithic = apply_experts
