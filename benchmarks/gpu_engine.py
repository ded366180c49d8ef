"""The engine's and exact mode's part of the GPU's benchmarks, which gpu_figures.py runs."""

import copy
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import lowroll
from lowroll.engine import core_of
from lowroll.rollout import Sampling

from harness import TOY, show

DEVICE = torch.device("cpu" if TOY else "cuda:0")
QWEN = Qwen3MoeConfig(
    vocab_size=64 if TOY else 151_936,
    hidden_size=128 if TOY else 2048,
    num_attention_heads=2 if TOY else 32,
    num_key_value_heads=1 if TOY else 4,
    head_dim=128,
    num_experts=4 if TOY else 128,
    num_experts_per_tok=2 if TOY else 8,
    moe_intermediate_size=32 if TOY else 768,
    norm_topk_prob=True,
    max_position_embeddings=40960,
)
FORMATS = ("bf16", "fp8_block", *(() if TOY else ("nvfp4", "int8", "int8_channel", "int4")))
LAYERS, DISTINCT_LAYERS = (1, 1) if TOY else (48, 2)
LONG, SHORT, NEW = (4, 2, 2) if TOY else (8000, 256, 64)
BATCH = 2 if TOY else 128
REPEATS = 1 if TOY else 200
RANDOM = random.Random(0)


def random_policy(layers: int) -> torch.nn.Module:
    """Build a policy whose layers repeat a few, so that it fits beside an engine of full size."""
    config = copy.deepcopy(QWEN)
    config.num_hidden_layers = DISTINCT_LAYERS
    with DEVICE:
        policy = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Tokens then differ enough in every layer to be spread over all experts, as a real model's are.
    torch.nn.init.normal_(policy.get_input_embeddings().weight, std=10)
    policy.model.layers = torch.nn.ModuleList([*policy.model.layers] * (layers // DISTINCT_LAYERS))
    policy.config.num_hidden_layers = layers
    return policy


def prompts(count: int, length: int) -> list[list[int]]:
    return [RANDOM.choices(range(QWEN.vocab_size), k=length) for _ in range(count)]


def seconds(work: Callable[[], object]) -> float:
    """Time the second of two calls. The first compiles and captures."""
    for _ in range(2):
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def host_seconds(engine: lowroll.Engine) -> float:
    """Time the host's work in a long prompt's steps, each begun on an idle GPU."""
    core = core_of(engine)
    steps = core.steps(core.processor.generation_request(prompts(1, LONG), 1, Sampling()))
    total = 0.0
    for _ in range(max(1, LONG // core.scheduler.max_batch_tokens)):  # these wait for no logits
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        next(steps)
        total += time.perf_counter() - start
    steps.close()
    return total


def step_seconds(engine: lowroll.Engine, count: int, length: int) -> float:
    """Time a step that decodes so many sequences, from a prompt of this length."""
    for _ in range(2):
        times: list[float] = []
        options = {"max_tokens": NEW, "ignore_eos": True}
        record = partial(lambda times, _: times.append(time.perf_counter()), times)
        engine.generate(prompts(1, length), n=count, progress=record, **options)
    return (times[-1] - times[-NEW // 2 - 1]) / (NEW // 2)


def rollouts() -> None:
    policy = random_policy(LAYERS)
    header = ["Engine", "Prefill, tokens/s", "In steps of 4,096", "Host µs a token"]
    rows = [[*header, f"Decode {BATCH}, ms", "Decode 1 at 8k, ms"]]
    for format in FORMATS:
        options = {"backend": "triton", "kv_cache_tokens": 2**15, "max_batch_tokens": 4096}
        engine = lowroll.Engine(policy, format, device=DEVICE, **options)
        scheduler = core_of(engine).scheduler
        prefill = partial(lambda engine: engine.generate(prompts(1, LONG), max_tokens=1), engine)
        in_large_steps = LONG / seconds(prefill)
        scheduler.max_batch_tokens = 512
        rates = [f"{rate:.0f}" for rate in (LONG / seconds(prefill), in_large_steps)]
        host = 1e6 * host_seconds(engine) / (LONG // 512 * 512 or LONG)
        steps = step_seconds(engine, BATCH, SHORT), step_seconds(engine, 1, LONG)
        rows.append([format, *rates, f"{host:.1f}", *(f"{1e3 * each:.1f}" for each in steps)])
        del engine, scheduler, prefill
    show(*rows)


@contextmanager
def busy_gpu() -> Iterator[None]:
    """Keep large matmuls running on another stream, so that kernels' timing varies."""
    done = threading.Event()

    def run() -> None:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            x = torch.randn(4096, 4096, device=DEVICE, dtype=torch.bfloat16)
            while not done.is_set():
                for _ in range(50):
                    x @ x
                stream.synchronize()

    thread = threading.Thread(target=done.wait if TOY else run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def differing_bits(engine: lowroll.Engine, policy: torch.nn.Module) -> str:
    """Sample batches of other sizes each time, and count the logprobs that the policy's are not."""
    differing = total = 0
    with busy_gpu(), torch.no_grad():
        for seed in range(REPEATS):
            batch = prompts(RANDOM.randint(1, 2), RANDOM.randint(1, LONG // 8 + 1))
            samples = engine.generate(
                batch, n=RANDOM.randint(1, 2), max_tokens=NEW // 8 + 1, seed=seed
            )
            scores = torch.cat(lowroll.score(policy, samples)).cpu()
            sampled = torch.cat([sample.logprobs for sample in samples])
            differing += int((scores.view(torch.int32) != sampled.view(torch.int32)).sum())
            total += len(scores)
    return f"{differing} of {total}"


def training_rate(policy: torch.nn.Module, samples: list[lowroll.Rollout]) -> float:
    """Measure the tokens a second of a forward and a backward pass."""
    tokens = sum(len(sample.fed_ids) for sample in samples)
    return tokens / seconds(lambda: torch.cat(lowroll.score(policy, samples)).sum().backward())


def exact_mode() -> None:
    policy = random_policy(DISTINCT_LAYERS)
    header = [f"Exact mode, {DISTINCT_LAYERS} layers", f"Differing logprobs in {REPEATS} rounds"]
    rows = [[*header, "Training, tokens/s", "Plain transformers"]]
    for format in FORMATS:
        options = {"backend": "triton", "kv_cache_tokens": 2**15}
        engine = lowroll.Engine(policy, format, device=DEVICE, **options)
        samples = engine.generate(prompts(1, LONG // 4), max_tokens=NEW, ignore_eos=True)
        plain = training_rate(policy, samples)
        lowroll.make_exact(policy, engine)
        rates = f"{training_rate(policy, samples):.0f}", f"{plain:.0f}"
        rows.append([format, differing_bits(engine, policy), *rates])
        del engine, policy.forward
    show(*rows)
