"""Calibration: finding static scales by running prompts through the model."""

from dataclasses import dataclass

import torch

from lowroll.engine.cache import KVCache, pages_for
from lowroll.engine.runner import ModelRunner, check_logits
from lowroll.engine.scheduler import Scheduler
from lowroll.engine.sequence import Sequence
from lowroll.errors import short_list
from lowroll.model import InferenceModel, ModelWeights
from lowroll.utils.progress import Advance
from lowroll.weights import CalibratedScales

_MAX_BATCH_TOKENS = 512
_MAX_SEQUENCES = 8


@dataclass(frozen=True)
class Calibration:
    """The scales that calibration found, and how well its prompts covered the experts.

    Attributes:
        scales: `inputs` by fused group, and `kv` by attention module.
        tokens: how many the prompts held.
        expert_tokens: for each MoE block, how many of them each of its experts received.
    """

    scales: CalibratedScales
    tokens: int
    expert_tokens: dict[str, list[int]]

    @property
    def unreached(self) -> dict[str, list[int]]:
        """The experts that received no token. Like the others, they use their layer's scale."""
        return {
            block: [expert for expert, count in enumerate(counts) if count == 0]
            for block, counts in self.expert_tokens.items()
            if 0 in counts
        }

    def report(self) -> list[str]:
        """Describe the coverage in sentences."""
        scales = len(self.scales.inputs) + 2 * len(self.scales.kv)
        lines = [f"Calibrated {scales:,} scales on {self.tokens:,} tokens."]
        counts = sorted(count for block in self.expert_tokens.values() for count in block)
        if not counts or not self.scales.inputs:
            return lines
        lines.append(
            f"They reached {sum(map(bool, counts)):,} of {len(counts):,} experts: the least used "
            f"got {counts[0]:,} tokens, and the median one {counts[len(counts) // 2]:,}."
        )
        if missed := [f"{b}: {e}" for b, experts in self.unreached.items() for e in experts]:
            lines.append(
                f"Not reached: {short_list(missed, most=6)}. Those fall back on the scales of "
                "their layer's other experts; more varied prompts would cover them."
            )
        return lines


@torch.no_grad()
def calibrate(
    model: InferenceModel, weights: ModelWeights, prompts: list[list[int]], progress: Advance
) -> Calibration:
    """Set every static scale to cover the largest magnitude that the prompts bring to it.

    Meanwhile none of them rounds anything and the cache is BF16, so the result does not depend on
    the scales before, nor on the order of the prompts. If it is interrupted, those scales stay.
    """
    pages = pages_for(max(map(len, prompts)) + 2 * _MAX_BATCH_TOKENS)
    kv_cache = KVCache(model, torch.bfloat16, pages, states=_MAX_SEQUENCES + 1)
    runner = ModelRunner(model, kv_cache)
    scheduler = Scheduler(kv_cache, _MAX_BATCH_TOKENS, _MAX_SEQUENCES)
    scheduler.add(Sequence(list(ids), logits_from=len(ids) - 1) for ids in prompts)
    counts = {block: torch.zeros(n, dtype=torch.int64) for block, n in model.num_experts.items()}
    try:
        for scale in weights.static_scales:
            scale.amax = torch.zeros((), device=model.device, dtype=torch.float32)
        while chunks := scheduler.schedule():
            check_logits(runner.run(chunks))
            for sequence in (chunk.sequence for chunk in chunks if chunk.logits_positions):
                if (experts := kv_cache.routed_experts(sequence)) is not None:
                    for total, topk_ids in zip(counts.values(), experts.unbind(1), strict=True):
                        total += topk_ids.flatten().bincount(minlength=len(total))
                scheduler.finish(sequence)
                progress(len(sequence.ids))
        for scale in weights.static_scales:
            scale.finish_calibration()
    finally:
        for scale in weights.static_scales:
            scale.amax = None
    expert_tokens = {block: total.tolist() for block, total in counts.items()}
    return Calibration(weights.scales, sum(map(len, prompts)), expert_tokens)
