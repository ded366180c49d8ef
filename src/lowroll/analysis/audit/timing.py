"""Speed from short timings that take turns, so that a busy machine slows every engine alike."""

import time
from statistics import median

from lowroll.analysis.audit.results import Speed
from lowroll.engine import Engine
from lowroll.rollout import Rollout

_ROUNDS = 6  # The range of six ratios holds their true median 97 times in 100.
_AGREEMENT = 1.5  # Ratios agree if the largest is at most this many times the smallest.
_SEQUENCES = 32
_DECODE_STEPS = 2


def compare_speeds(timings: list[float], baseline: list[float]) -> Speed:
    """Compare an engine's timings with those that BF16 had beside them."""
    ratios = [own / other for own, other in zip(timings, baseline, strict=True)]
    is_steady = max(ratios) <= _AGREEMENT * min(ratios)
    return Speed(timings, ratios, median(ratios) if is_steady else None)


def time_in_turns(engines: list[Engine], rollouts: list[Rollout]) -> list[list[float]]:
    """Time each engine in tokens a second, on a few decode steps of a batch like the rollouts'.

    Each sequence starts from one sampled token, so the prefix cache has no part in it. The
    timings of two engines end as soon as their ratios disagree, which no more of them could mend.
    """
    prompts = [[r.token_ids[len(r.token_ids) // 2]] for r in rollouts[:_SEQUENCES]]
    for engine in engines:
        if engine.device.type != "cpu":  # A GPU captures a graph for each new size of batch.
            engine.generate(prompts, max_tokens=_DECODE_STEPS, ignore_eos=True)
    timings: list[list[float]] = [[] for _ in engines]
    order = list(zip(engines, timings, strict=True))
    for seed in range(_ROUNDS):
        for engine, own in order:
            start = time.perf_counter()
            engine.generate(prompts, max_tokens=_DECODE_STEPS, ignore_eos=True, seed=seed)
            own.append(len(prompts) * _DECODE_STEPS / (time.perf_counter() - start))
        if len(timings) == 2 and compare_speeds(*timings).ratio is None:
            break
        order.reverse()  # so that neither always runs on what the other left in the CPU's caches
    return timings
