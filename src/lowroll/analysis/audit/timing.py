"""Speed from short timings that take turns, so that a busy machine slows every engine alike."""

import time
from dataclasses import dataclass
from statistics import median
from typing import Any

from lowroll.engine import Engine
from lowroll.rollout import Rollout

ROUNDS = 6  # The range of six ratios holds their true median 97 times in 100.
_AGREEMENT = 1.5  # Ratios agree if the largest is at most this many times the smallest.
_SEQUENCES, _STEPS = 32, 2


@dataclass(frozen=True)
class Speed:
    """The repeated timings of one engine, in tokens a second.

    Attributes:
        timings: its own.
        baseline: BF16's, each taken right beside one of those; empty if there is no comparison.
    """

    timings: list[float]
    baseline: list[float]

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.timings, self.baseline, strict=False)]

    @property
    def ratio(self) -> float | None:
        """The median of the ratios to BF16, or None unless they agree."""
        ratios = self.ratios
        return median(ratios) if ratios and max(ratios) <= _AGREEMENT * min(ratios) else None

    def document(self) -> dict[str, Any]:
        return {"timings": self.timings, "ratios": self.ratios, "ratio": self.ratio}


def time_in_turns(engines: list[Engine], rollouts: list[Rollout]) -> list[list[float]]:
    """Give each engine's timings of a few steps of decoding, on a batch like the rollouts'.

    Each sequence starts from one sampled token, so the prefix cache has no part in it. The
    timings of two engines end as soon as their ratios disagree, which no more of them could mend.
    """
    prompts = [[rollout.token_ids[len(rollout.token_ids) // 2]] for rollout in rollouts]
    prompts, timings = prompts[:_SEQUENCES], [list[float]() for _ in engines]
    order = list(zip(engines, timings, strict=True))
    for seed in range(ROUNDS):
        for engine, own in order:
            start = time.perf_counter()
            engine.generate(prompts, max_tokens=_STEPS, ignore_eos=True, seed=seed)
            own.append(len(prompts) * _STEPS / (time.perf_counter() - start))
        if len(timings) == 2 and Speed(*timings).ratio is None:
            break
        order.reverse()  # so that neither always runs on what the other left in the CPU's caches
    return timings
