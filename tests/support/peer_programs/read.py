"""A program that loads checkpoints with other projects' readers, and saves their weights.

python read.py READER=FOLDER...    # writes FOLDER/READER.pt
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file


def dequantizer(folder, *ignore):
    """Read with compressed-tensors' own dequantizer.

    It sees only names, so it must be told that the embedding is no linear layer.
    """
    from compressed_tensors.entrypoints.convert.converters import CompressedTensorsDequantizer

    converter = CompressedTensorsDequantizer(folder, ["model.embed_tokens", *ignore], torch.float32)
    return converter.process(load_file(folder / "model.safetensors"))


def transformers(folder):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    options = CompressedTensorsConfig(dequantize=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=options).state_dict()


def modelopt(folder):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    config = json.loads((folder / "hf_quant_config.json").read_text())
    algorithm = config["quantization"]["quant_algo"]
    stored = load_file(folder / "model.safetensors")
    weights = {}
    for name, codes in stored.items():
        if (scale := stored.get(f"{name}_scale")) is None:
            continue
        rows, columns = codes.shape
        if "NVFP4" in algorithm:
            tensor = NVFP4QTensor(torch.Size([rows, 2 * columns]), torch.float32, codes)
            global_scale = stored[f"{name}_scale_2"]
            weights[name] = tensor.dequantize(
                scale=scale, double_scale=global_scale, block_sizes={-1: 16}
            )
        elif algorithm == "MXFP8":
            weights[name] = MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        else:
            tensor = FP8QTensor(codes.shape, torch.float32, codes)
            weights[name] = tensor.dequantize(scale=scale.reshape(-1, 1))
    return weights


if __name__ == "__main__":
    readers = {reader.__name__: reader for reader in (dequantizer, transformers, modelopt)}
    # ModelOpt patches transformers when it is imported, so it goes last.
    for task in sorted(sys.argv[1:], key=lambda task: task.startswith("modelopt")):
        reader, _, folder = task.partition("=")
        torch.save(readers[reader](Path(folder)), Path(folder) / f"{reader}.pt")
