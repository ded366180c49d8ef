"""Loading a checkpoint's tensors into a running vLLM model, whose kernels have repacked it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.model_loader import reload


@dataclass
class ModelReload:
    """One reload of a model by vLLM's own means, which keep the addresses in its CUDA graphs.

    Between `start` and `finish` the model cannot run. It keeps the tensors that its `load_weights`
    is given until their layer is whole, so their memory must not be reused.
    """

    model: Any
    model_config: Any
    device: torch.device
    is_open: bool = False

    def start(self) -> None:
        """Give the parameters the form that a checkpoint has, unless that has been done."""
        if self.is_open:
            return
        self.is_open = True
        with torch.device(self.device):
            getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self.model)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Give vLLM's INT8 kernel for a CPU what it has at the first load, while layers repack.

        It takes its output's type from the default dtype, and keeps only the address of its scales.
        """
        if self.device.type != "cpu":
            yield
            return
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.model_config.dtype)
        try:
            with register_module_parameter_registration_hook(_hold_int8_scales):
                yield
        finally:
            torch.set_default_dtype(before)

    @torch.no_grad()
    def finish(self) -> None:
        """Repack what has been loaded, if a reload has been started."""
        if not self.is_open:
            return
        with torch.device(self.device), self.loading():
            if hasattr(reload, "finish_reload"):
                reload.finish_reload(self.model, self.model_config, self.device)
            else:
                reload.finalize_layerwise_reload(self.model, self.model_config)
        self.is_open = False
        if self.device.type == "cpu":
            repack_for_cpu(self.model)


def _hold_int8_scales(layer: Any, name: str, parameter: Any) -> None:
    """Keep a layer's new scales alive. A reload copies them into the old ones, and drops them."""
    is_int8 = getattr(getattr(layer, "weight", None), "dtype", None) is torch.int8
    if name == "weight_scale" and is_int8 and not parameter.is_meta:
        layer.lowroll_held_scales = parameter.untyped_storage()


@torch.no_grad()
def repack_for_cpu(model: Any) -> None:
    """Redo what vLLM does for its CPU kernels only at first.

    That is to pack plain experts and a tied head, and to copy Mamba-2's convolution.
    """
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        unpacked = getattr(getattr(layer, "conv1d", None), "_cpu_unpacked_conv_weight", None)
        if isinstance(method, UnquantizedFusedMoEMethod) and method.moe_kernel:
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)
        elif isinstance(layer, ParallelLMHead) and isinstance(method, UnquantizedEmbeddingMethod):
            method.process_weights_after_loading(layer)
        elif unpacked is not None and hasattr(layer, "conv_weights"):
            layer.conv_weights.copy_(unpacked)
