"""64 clients of `lowroll serve` against the embedded engine: Granite in block FP8, on 2 threads.

Each client asks for 64 tokens with their logprobs, after one of 8 prompts, over loopback. Engine
and server take turns. Then the clients go on without pause for MINUTES (10), every other one
streaming, while a sync changes the weights each minute.

python benchmarks/serve.py [MINUTES]
"""

import itertools
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import torch
from transformers import AutoModelForCausalLM

import lowroll
from lowroll.tasks import BUILT_IN_PROMPTS

from harness import GRANITE, THREADS, TOY, server, show

CLIENTS, PROMPTS, TOKENS, ROUNDS = (2, 2, 2, 1) if TOY else (64, 8, 64, 3)
MINUTES, MINUTE = (1, 1) if TOY else (10, 60)


def prompt(turn: int, client: int) -> str:
    return f"Exercise {turn}. {BUILT_IN_PROMPTS[client % PROMPTS]}"


def ask(http: httpx2.Client, turn: int, client: int, stream: bool = False) -> None:
    body = {"prompt": prompt(turn, client), "max_tokens": TOKENS, "ignore_eos": True, "logprobs": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    text = http.post("/v1/completions", json=body).raise_for_status().text
    assert f'"completion_tokens":{TOKENS},' in text


def compare(http: httpx2.Client, pool: ThreadPoolExecutor) -> None:
    engine = lowroll.Engine(GRANITE, "fp8_block")
    runs = {
        "embedded engine": lambda turn: engine.generate(
            [prompt(turn, c) for c in range(CLIENTS)], max_tokens=TOKENS, ignore_eos=True, seed=turn
        ),
        "server": lambda turn: list(pool.map(lambda c: ask(http, turn, c), range(CLIENTS))),
    }
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    for turn, (name, run) in itertools.product(range(ROUNDS), runs.items()):
        start = time.perf_counter()
        run(turn)
        speeds[name].append(CLIENTS * TOKENS / (time.perf_counter() - start))
    base = statistics.median(speeds["embedded engine"])
    rows = (
        [name, ", ".join(f"{x:.0f}" for x in each), f"{statistics.median(each) / base:.0%}"]
        for name, each in speeds.items()
    )
    show(["", "tokens/s", "median, of the engine's"], *rows)


def endure(
    url: str, process: psutil.Process, http: httpx2.Client, pool: ThreadPoolExecutor, minutes: int
) -> None:
    policy = AutoModelForCausalLM.from_pretrained(GRANITE)
    remote = lowroll.connect(url)
    start = time.monotonic()
    answered = []

    def client(number: int) -> None:
        for turn in itertools.count(ROUNDS):
            if time.monotonic() > start + MINUTE * minutes:
                return
            ask(http, turn, number, stream=number % 2 == 1)
            answered.append(turn)

    clients = pool.map(client, range(CLIENTS))
    rows = [["minute", "requests", "version", "server GiB"]]
    for minute in range(1, minutes + 1):
        layers = policy.model.layers
        layers[minute % len(layers)].self_attn.o_proj.weight.data.mul_(1.01)
        version = remote.sync(policy)
        time.sleep(max(1, start + MINUTE * minute - time.monotonic()))
        rows.append(
            [
                *map(str, (minute, len(answered), version)),
                f"{process.memory_info().rss / 2**30:.2f}",
            ]
        )
    list(clients)  # raises if any request failed
    show(*rows)
    print(f"All {len(answered):,} requests succeeded.")


def main() -> None:
    torch.set_num_threads(THREADS)
    limits = httpx2.Limits(max_keepalive_connections=CLIENTS)
    with (
        server("--enable-weight-updates") as (url, process),
        httpx2.Client(base_url=url, timeout=600, limits=limits, trust_env=False) as http,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        compare(http, pool)
        if minutes := int(sys.argv[1]) if sys.argv[1:] else MINUTES:
            endure(url, process, http, pool, minutes)


if __name__ == "__main__":
    main()
