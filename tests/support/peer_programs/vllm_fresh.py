"""Print vLLM's logprobs for some tokens, from a fresh load of each checkpoint.

python vllm_fresh.py TOKENS FOLDER...
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import vllm.v1.worker.cpu_worker  # noqa: F401 (once, rather than in each process)
from vllm import LLM, SamplingParams

ids = json.loads(sys.argv[1])
results = []


def fresh_logprobs(folder):
    is_fp8 = "quantization_config" in Path(folder, "config.json").read_text()
    engine = LLM(folder, enforce_eager=True, quantization="lowroll" if is_fp8 else None)
    (output,) = engine.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=0))
    rows = zip(ids[1:], output.prompt_logprobs[1:], strict=True)
    return [row[token].logprob for token, row in rows]


for folder in sys.argv[2:]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        results.append(process.submit(fresh_logprobs, folder).result())
print("RESULT", json.dumps(results))
