"""The time that `lowroll generate` takes to give one token, with Granite converted to FP8.

The first run has nothing compiled. The floor is a process that only imports transformers' model.

python benchmarks/start.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from harness import GRANITE, THREADS, TOY, show

ROUNDS = 1 if TOY else 3


def seconds(*arguments: str, **variables: str) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)} | variables
    start = time.time()
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    return time.time() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        cache = f"{scratch}/cache"
        seconds("-m", "lowroll", "convert", GRANITE, model, "--format", "fp8_block")
        command = "-m", "lowroll", "generate", model, "Hello", "--max-tokens", "1"
        if TOY:  # compiling has no toy size
            cold, *warm = [seconds(*command)] * 2
        else:
            cold, *warm = (seconds(*command, NUMBA_CACHE_DIR=cache) for _ in range(1 + ROUNDS))
    floor = [seconds("-c", "from transformers import GraniteMoeForCausalLM") for _ in range(ROUNDS)]
    figures = cold, statistics.median(warm), statistics.median(floor)
    show(
        ["", "Nothing compiled", "Warm", "Imports alone"],
        ["Seconds", *map("{:.1f}".format, figures)],
    )


if __name__ == "__main__":
    main()
