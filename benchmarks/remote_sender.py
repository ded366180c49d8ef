"""The trainer of remote_sync.py. It uses only public names, so that any release can run it.

python remote_sender.py MODEL URL ROUNDS [TRANSPORT]
"""

import json
import statistics
import sys
import threading
import time

import psutil
import torch
from transformers import AutoModelForCausalLM

import lowroll


def timed_sync(remote: "lowroll.remote.RemoteEngine", policy: torch.nn.Module) -> tuple[float, int]:
    """Return the seconds that a full update takes, and the peak of the resident memory in it."""
    process = psutil.Process()
    sizes = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    remote.sync(policy, delta=False)
    seconds = time.perf_counter() - start
    done.set()
    return seconds, max(sizes, default=0)


def main() -> None:
    model, url, rounds, *transport = sys.argv[1:]
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    with lowroll.connect(url, **({"transport": transport[0]} if transport else {})) as remote:
        remote.sync(policy, delta=False)
        at_rest = psutil.Process().memory_info().rss
        seconds, peaks = zip(*(timed_sync(remote, policy) for _ in range(int(rounds))), strict=True)
    print(
        json.dumps({"seconds": statistics.median(seconds), "bytes": max(*peaks, at_rest) - at_rest})
    )


if __name__ == "__main__":
    main()
