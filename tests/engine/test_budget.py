"""The sizes of a step and of the KV cache, on the CPU and on a GPU of a stated size."""

from types import SimpleNamespace

import pytest
import torch

from lowroll import Engine, LowrollError, Rollout
from lowroll.engine import core_of, scheduler
from lowroll.engine.budget import MemoryBudget
from lowroll.utils import memory

import tiny
from checks import same_bits

GIB = 2**30
GPU = torch.device("meta")
# A step of 8,192 tokens, and the largest graph's of 4,096.
RESERVE = GIB + 4 * (12288 * (3 * (144 + 2 * 200) + 12 * 144) + 6 * 512 * tiny.VOCABULARY)


@pytest.fixture(scope="module")
def engine():
    return Engine(tiny.model("granitemoe", max_position_embeddings=2**20), "fp8")


def on_a_gpu(engine, kv_cache_tokens=None, max_batch_tokens=8192, max_sequences=128):
    core = core_of(engine)
    sizes = kv_cache_tokens, max_batch_tokens, max_sequences
    return MemoryBudget(core.model, core.weights, *sizes, GPU)


def test_the_reserve_follows_the_size_of_a_step(engine):
    assert on_a_gpu(engine).reserve_bytes == RESERVE
    assert GIB < on_a_gpu(engine, max_batch_tokens=512).reserve_bytes < RESERVE


def test_the_default_cache_takes_what_is_free_or_a_third_of_it(engine, monkeypatch):
    monkeypatch.setattr(memory, "available_on", lambda device: 40 * GIB + RESERVE)
    budget, cache = on_a_gpu(engine), core_of(engine).scheduler.kv_cache
    page_bytes = sum(pages[0].nbytes for pages in (*cache.pages.values(), cache.topk_ids))
    assert budget.cache_size(10 * GIB)[0] == 30 * GIB // page_bytes
    assert budget.cache_size(10 * GIB, shared=True)[0] == 10 * GIB // page_bytes
    assert on_a_gpu(engine, max_sequences=2).cache_size()[0] == 2 * 2**20 // 16
    assert on_a_gpu(engine, kv_cache_tokens=100).cache_size()[0] == 7
    with pytest.raises(LowrollError, match=r"4,096 tokens.*kv_cache_tokens.*max_batch_tokens"):
        budget.cache_size(40 * GIB)


@pytest.mark.parametrize(("fraction", "expected"), [(1.0, 54), (0.25, 14), (0.05, 0)])
def test_what_is_available_on_a_gpu_respects_the_limit_of_the_process(
    monkeypatch, fraction, expected
):
    cuda = SimpleNamespace(
        mem_get_info=lambda device: (50 * GIB, 80 * GIB),
        memory_reserved=lambda device: 10 * GIB,
        memory_allocated=lambda device: 6 * GIB,
        get_per_process_memory_fraction=lambda device: fraction,
    )
    monkeypatch.setattr(memory, "torch", SimpleNamespace(cuda=cuda))
    assert memory.available_on(torch.device("cuda")) == expected * GIB


def test_scoring_long_rollouts_takes_the_logits_in_parts(engine, monkeypatch):
    def run(chunks):
        logits = whole_run(chunks)
        rows.append(len(logits))
        return logits

    rollouts = [
        Rollout(prompt_ids=[k] * 50, token_ids=list(range(100)), logprobs=torch.zeros(100))
        for k in range(3)
    ]
    expected = engine.evaluate(rollouts)
    rows, whole_run = [], core_of(engine).runner.run
    monkeypatch.setattr(core_of(engine).runner, "run", run)
    monkeypatch.setattr(scheduler, "_MAX_SCORED_TOKENS", 130)
    found = engine.evaluate(rollouts)
    assert rows == [130, 130, 40]
    assert all(same_bits(a, b) for (a, _), (b, _) in zip(found, expected, strict=True))
