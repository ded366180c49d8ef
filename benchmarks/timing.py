"""One contender's turn in benchmarks/rollout.py, which gives this script a job as a JSON file."""

import json
import statistics
import sys
import time
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import lowroll

from engines import TOP, Engine, Lowroll, Sample, Setup
from harness import TOY, peak_gib, report
from workloads import Work

LEAST_SECONDS = 0 if TOY else 2.5
_FIRST_TOKENS = count(200)
_given: list[list[list[int]]] = []


def altered(prompts: list[list[int]]) -> list[list[int]]:
    """Give prompts a first token that none had before, so that no prefix cache holds them."""
    first = next(_FIRST_TOKENS)
    return [[first, *prompt[1:]] for prompt in prompts]


def unseen(prompts: list[list[int]]) -> list[list[int]]:
    """Return prompts as they are the first time, and altered from then on."""
    if prompts in _given:
        return altered(prompts)
    _given.append(prompts)
    return prompts


def time_calls(engine: Engine, work: Work) -> dict[str, Any]:
    """Time a workload by the median of enough calls, after a short one with the same batch."""
    from numba.core import event  # only now, as vLLM does not start once Numba is imported

    prompts, n, tokens = work
    engine.sample(altered(prompts), n, min(tokens, 3))
    seconds: list[float] = []
    first: dict[str, Any] = {}
    while not seconds or sum(seconds) < LEAST_SECONDS:
        given = unseen(prompts)
        with event.install_recorder("numba:compiler_lock") as compiled:
            start = time.perf_counter()
            samples: list[Sample] = engine.sample(given, n, tokens)
            elapsed = time.perf_counter() - start
        assert [len(logprobs) for _, logprobs in samples] == [tokens] * len(prompts) * n
        if compiled.buffer:
            print("The warm-up missed a kernel, so this call does not count.", file=sys.stderr)
            continue
        seconds.append(elapsed)
        first = first or {"peak": peak_gib(), "last": [given[-1], *samples[-1]]}
    done = len(prompts[0]) if tokens == 1 else len(prompts) * n * tokens
    return {"speed": done / statistics.median(seconds), **first}


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    module, name = job["engine"].split(".")
    engine = getattr(import_module(module), name)(Setup(**job["setup"]))
    works = {name: time_calls(engine, work) for name, work in job["works"].items()}
    tops = (engine.score(*text).topk(TOP) for text in job["texts"])
    report(
        works=works,
        tops=[(top.indices.tolist(), top.values.tolist()) for top in tops],
        bytes_per_token=engine.bytes_per_token() if isinstance(engine, Lowroll) else None,
        source=lowroll.__file__,
    )


if __name__ == "__main__":
    main()
