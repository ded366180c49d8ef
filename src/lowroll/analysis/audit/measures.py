"""One variant's raw measurements, and the figures that follow from them."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lowroll.analysis.audit.results import TIS_CAP, Comparison, Finding, Variant
from lowroll.analysis.audit.timing import Speed
from lowroll.analysis.statistics import ratio_of_sums
from lowroll.offpolicy import mismatch
from lowroll.offpolicy.metrics import as_json
from lowroll.rollout import Rollout

Evaluation = tuple[Tensor, Tensor | None]
"""A rollout's full logprobs [sampled tokens, V], and its experts."""


@dataclass
class Measured:
    """Filled in two stages: by the variant's engine, and later by the trainer.

    Attributes:
        rollouts: the variant's own samples.
        calibration: what its engine reported of calibrating.
        speed: its repeated timings, if it had any.
        common: its engine's view of each common rollout, until the trainer's has been compared.
        trainer_logprobs: the trainer's logprobs for each of `rollouts`.
        kl_sums: full-vocabulary KL, summed over each common rollout.
        changed: for each common rollout and layer, the tokens whose set of experts differs.
    """

    variant: Variant
    rollouts: list[Rollout]
    seconds: float
    weight_bytes: int
    calibration: list[str]
    speed: Speed | None = None
    common: list[Evaluation] = field(default_factory=list)
    trainer_logprobs: list[Tensor] = field(default_factory=list)
    kl_sums: list[float] = field(default_factory=list)
    changed: list[list[int]] = field(default_factory=list)

    def compare_next(self, trainer: Evaluation) -> None:
        """Compare the next common rollout with the trainer's view of it, and let go of it."""
        (ours, our_experts), (theirs, their_experts) = self.common.pop(0), trainer
        self.kl_sums.append(float(full_kl(ours, theirs).sum()))
        if our_experts is not None and their_experts is not None:
            sampled = slice(-len(ours), None)
            differ = our_experts[sampled].sort().values != their_experts[sampled].sort().values
            self.changed.append(differ.any(-1).sum(0).tolist())

    def finding(self, common_lengths: list[int], prompt_of: list[int]) -> Finding:
        """`prompt_of` gives each common rollout's prompt."""
        engine_logprobs = [rollout.logprobs for rollout in self.rollouts]
        metrics = mismatch(self.trainer_logprobs, engine_logprobs)
        gaps = torch.cat(self.trainer_logprobs) - torch.cat(engine_logprobs)
        lengths = np.bincount(prompt_of, common_lengths)
        kl, changed = self._by_prompt(prompt_of)
        by_layer = np.sum(self.changed, axis=0) / lengths.sum() if self.changed else np.empty(0)
        mean_kl = ratio_of_sums(kl, lengths)
        assert mean_kl
        return Finding(
            name=self.variant.name,
            format=self.variant.format,
            router=self.variant.router,
            tokens=len(gaps),
            tokens_per_second=len(gaps) / self.seconds,
            speed=self.speed,
            weight_bytes=self.weight_bytes,
            kl=metrics["rollout_corr/kl"],
            k3_kl=metrics["rollout_corr/k3_kl"],
            full_kl=mean_kl,
            changed_expert_sets=ratio_of_sums(changed, lengths * len(by_layer)),
            changed_expert_sets_by_layer=by_layer.tolist(),
            tis_capped=float((gaps > math.log(TIS_CAP)).double().mean()),
            mismatch=as_json(metrics),
            calibration=self.calibration,
            example=self.rollouts[0].text,
            gaps=gaps.tolist(),
            kl_by_prompt=kl.tolist(),
        )

    def against(self, baseline: "Measured", prompt_of: list[int]) -> Comparison:
        (kl, changed), (base_kl, base_changed) = (m._by_prompt(prompt_of) for m in (self, baseline))
        return Comparison(
            variant=self.variant.name,
            baseline=baseline.variant.name,
            full_kl_ratio=ratio_of_sums(kl, base_kl),
            changed_expert_sets_ratio=ratio_of_sums(changed, base_changed),
        )

    def _by_prompt(self, prompt_of: list[int]) -> tuple[np.ndarray, np.ndarray]:
        changed = [sum(layers) for layers in self.changed] or [0] * len(prompt_of)
        return np.bincount(prompt_of, self.kl_sums), np.bincount(prompt_of, changed)


def full_kl(rollout_logprobs: Tensor, trainer_logprobs: Tensor) -> Tensor:
    """KL(rollout ‖ trainer) over the whole vocabulary, for each token.

    Both are normalized again in float64: fp32 leaves errors of 1e-7, as large as a small KL.
    """
    ours, theirs = (x.double().log_softmax(-1) for x in (rollout_logprobs, trainer_logprobs))
    return (ours.exp() * (ours - theirs)).sum(-1).clamp(min=0)
