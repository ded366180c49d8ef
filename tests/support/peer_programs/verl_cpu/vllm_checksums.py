"""Checksums of a vLLM model's parameters. As a program, it prints those of fresh loads.

python vllm_checksums.py FOLDER...
"""

import hashlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch


def checksums(model):
    return {
        name: hashlib.sha256(tensor.detach().flatten().view(torch.uint8).numpy()).hexdigest()
        for name, tensor in model.named_parameters()
    }


def of_fresh_load(folder):
    from vllm import LLM

    (found,) = LLM(folder, enforce_eager=True, quantization="lowroll").apply_model(checksums)
    return found


if __name__ == "__main__":
    import vllm.v1.worker.cpu_worker  # noqa: F401 (once, rather than in each process)

    results = []
    for folder in sys.argv[1:]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            results.append(process.submit(of_fresh_load, folder).result())
    print("RESULT", json.dumps(results))
