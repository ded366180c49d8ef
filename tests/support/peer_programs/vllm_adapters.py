"""Give vLLM's own LoRA manager each checkpoint's `adapter`, and write what its layers then hold.

python vllm_adapters.py FOLDER...

Each checkpoint's matrices are the adapter's products, so every layer's B A must equal its weight.
vLLM has no LoRA kernel for experts on a CPU. None is run here, so the experts' kernel is mocked.
"""

import sys
from unittest.mock import MagicMock

import forking
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.layers import fused_moe
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype


def mock_kernels(model):
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, unquantized.UnquantizedFusedMoEMethod):
            method.moe_kernel = MagicMock(
                is_monolithic=False,
                impl=MagicMock(spec=fused_moe.FusedMoEKernelModularImpl),
                fused_experts=MagicMock(spec=fused_moe.LoRAExpertsMixin),
            )
            method.moe_kernel.fused_experts.is_monolithic = lambda: False


def products_and_weights(layer):
    """Pair B A of the adapter in a layer's first slot with each of the layer's weights."""

    def product(a_slices, b_slices):
        pairs = zip(a_slices, b_slices, strict=True)
        return torch.cat([b[0].float() @ a[0].float() for a, b in pairs], dim=-2)

    if isinstance(layer, fused_moe.FusedMoEWithLoRA):
        experts = layer.base_layer.routed_experts
        yield product(layer.w13_lora_a_stacked, layer.w13_lora_b_stacked), experts.w13_weight
        yield product(layer.w2_lora_a_stacked, layer.w2_lora_b_stacked), experts.w2_weight
    elif isinstance(getattr(layer, "lora_a_stacked", None), tuple):
        yield product(layer.lora_a_stacked, layer.lora_b_stacked)[0], layer.base_layer.weight


def load(folder):
    options = {"enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 128}
    options |= {"enable_lora": True, "language_model_only": True}
    config = EngineArgs(folder, **options).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}.store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(config.model_config.dtype):
            model = initialize_model(config)
        loader = get_model_loader(config.load_config)
        model.load_weights(loader.get_all_weights(config.model_config, model))
        mock_kernels(model)
        manager = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        manager.create_lora_manager(model, config)
        manager.add_adapter(LoRARequest("adapter", 1, f"{folder}/adapter"))
    errors, energy = {}, 0.0
    for name, layer in model.lora_manager.modules.items():
        for index, (product, weight) in enumerate(products_and_weights(layer)):
            if product.any():
                errors[f"{name} {index}"] = float((product - weight).norm() / product.norm())
                energy += float(product.square().sum())
    return {"errors": errors, "energy": energy}


forking.import_vllm()
backend = MagicMock(), MagicMock(is_monolithic=lambda: False)
unquantized.select_unquantized_moe_backend = MagicMock(return_value=backend)
# On a CPU, vLLM would refuse experts without a gate.
moe_config.current_platform = MagicMock(wraps=moe_config.current_platform, is_xpu=lambda: True)
with torch.no_grad():
    forking.for_each(sys.argv[1:], load)
