"""A program that calibrates models with ModelOpt, an FP8 KV cache included, and exports them.

python modelopt_export.py '[[SOURCE, OUT, "FP8" or "NVFP4"], ...]'
"""

import json
import sys

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from transformers import AutoModelForCausalLM

for source, out, algorithm in json.loads(sys.argv[1]):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    recipe = getattr(mtq, f"{algorithm}_DEFAULT_CFG")
    recipe = recipe | {"quant_cfg": [*recipe["quant_cfg"], *mtq.FP8_KV_CFG["quant_cfg"]]}
    mtq.quantize(model, recipe, lambda model: model(torch.arange(256).view(4, 64)))
    export_hf_checkpoint(model, export_dir=out)
