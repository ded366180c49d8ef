"""A program that quantizes models with llm-compressor, and saves each result's dequantized weights.

python compress.py '[[SOURCE, OUT, {keywords of QuantizationModifier}], ...]'

The keywords may also have `calibrate`, and the `dtype` to load the model in, which its scales get.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from read import dequantizer
from transformers import AutoModelForCausalLM

for source, out, recipe in json.loads(sys.argv[1]):
    data = {}
    if recipe.pop("calibrate", False):
        ids = [list(range(1, 33)), list(range(200, 232))]
        dataset = Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * 32] * 2})
        data = {"dataset": dataset, "num_calibration_samples": 2, "pipeline": "basic"}
    model = AutoModelForCausalLM.from_pretrained(source, dtype=recipe.pop("dtype", "auto"))
    oneshot(model=model, recipe=QuantizationModifier(**recipe), output_dir=out, **data)
    if len(recipe.get("config_groups", ())) < 2:  # its dequantizer takes one scheme only
        torch.save(dequantizer(Path(out), "re:.*(gate|router.*)$"), Path(out) / "dequantizer.pt")
