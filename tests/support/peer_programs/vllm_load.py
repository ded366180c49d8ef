"""Load checkpoints with vLLM's own models and loaders, and write what each left unfilled.

python vllm_load.py '{FOLDER: whether to load its prediction layers too, ...}'

vLLM has kernels for few formats on a CPU. None is run here, so the choice of kernels is mocked.
"""

import json
import re
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import forking
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

METHODS = "vllm.model_executor.layers.quantization."
UNFILLED = 0xA5


def mock_kernels():
    get_quantization_config("fp8")  # which imports most methods
    for scheme in ("wna16", "w8a8_int8"):
        import_module(
            f"{METHODS}compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_{scheme}"
        )
    for name, module in list(sys.modules.items()):
        if name.startswith((METHODS, "vllm.model_executor.layers.fused_moe.unquantized")):
            for function in vars(module):
                if re.fullmatch(r"init_\w+_kernel", function):
                    setattr(module, function, MagicMock())
                elif function == "choose_mp_linear_kernel":
                    setattr(module, function, MagicMock(return_value=MagicMock(__name__="mock")))
                elif re.fullmatch(r"select_\w+_moe_backend", function):
                    setattr(module, function, MagicMock(return_value=(MagicMock(), MagicMock())))
    # On a CPU, vLLM would refuse experts without a gate.
    moe_config.current_platform = MagicMock(wraps=moe_config.current_platform, is_xpu=lambda: True)
    forking.allow_sparse_attention()


def unfilled(config, model_config):
    """Name the parameters whose every byte is as it was before loading."""
    with set_default_torch_dtype(model_config.dtype):
        model = initialize_model(config, model_config=model_config)
    for parameter in model.parameters():
        parameter.data.view(-1).view(torch.uint8).fill_(UNFILLED)
    model.load_weights(get_model_loader(config.load_config).get_all_weights(model_config, model))
    raw = {name: p.data.reshape(-1).view(torch.uint8) for name, p in model.named_parameters()}
    return [name for name, data in raw.items() if len(data) and (data == UNFILLED).all()]


def load(folder):
    draft = {"method": "mtp", "num_speculative_tokens": 1} if with_draft[folder] else None
    options = {"enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 128}
    config = EngineArgs(folder, speculative_config=draft, **options).create_engine_config()
    models = [
        config.model_config,
        *([config.speculative_config.draft_model_config] if draft else []),
    ]
    declared = json.loads(Path(folder, "config.json").read_text())
    if declared["model_type"] == "step3p5":  # Without remote code, the list is cut short.
        for model in models:
            model.hf_config.layer_types = declared["layer_types"]
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}.store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        return {"unfilled": [name for model in models for name in unfilled(config, model)]}


with_draft = json.loads(sys.argv[1])
forking.import_vllm()
mock_kernels()
forking.for_each(with_draft, load)
