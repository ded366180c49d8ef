"""One variant's raw measurements, and the figures that follow from them."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lowroll.analysis.audit.results import TIS_CAP, Speed, VariantRatios, VariantResult
from lowroll.analysis.audit.trainer import Evaluation
from lowroll.analysis.statistics import full_kl, ratio_of_sums, token_mean
from lowroll.engine.calibration import Calibration
from lowroll.offpolicy import mismatch
from lowroll.offpolicy.metrics import as_json
from lowroll.planning import Plan
from lowroll.rollout import Rollout


@dataclass(frozen=True)
class Variant:
    """One way to hold the rollout model. `router` is `kept`, `quantized`, or None if dense.

    It is `stored` for a quantized checkpoint, which is held just as it is.
    """

    format: str
    router: str | None

    @property
    def name(self) -> str:
        if self.router == "stored":
            return f"{self.format}, as stored"
        is_plain = self.router is None or self.format == "bf16"
        return self.format if is_plain else f"{self.format}, router {self.router}"


@dataclass(frozen=True)
class CommonRollouts:
    """The BF16 samples that every variant is run on, and the index of each one's prompt."""

    rollouts: list[Rollout]
    prompt_indices: list[int]

    @property
    def lengths(self) -> list[int]:
        return [len(rollout.token_ids) for rollout in self.rollouts]

    def sum_by_prompt(self, values: list[float] | list[int]) -> np.ndarray:
        """Add up a value for each rollout into one for each prompt."""
        return np.bincount(self.prompt_indices, values)


@dataclass
class VariantRun:
    """A variant's measurements, filled in first by its engine and later by the trainer.

    Attributes:
        rollouts: the variant's own samples.
        seconds: how long they took.
        speed: its repeated timings, if it had any.
        evaluations: the engine's evaluation of each common rollout that is not yet compared.
        trainer_logprobs: the trainer's logprobs for each of `rollouts`.
        kl_sums: the full-vocabulary KL, summed over each common rollout.
        changed_counts: for each common rollout and layer, the tokens whose set of experts differs.
    """

    variant: Variant
    plan: Plan
    calibration: Calibration | None
    weight_bytes: int
    rollouts: list[Rollout]
    seconds: float
    speed: Speed | None = None
    evaluations: list[Evaluation] = field(default_factory=list)
    trainer_logprobs: list[Tensor] = field(default_factory=list)
    kl_sums: list[float] = field(default_factory=list)
    changed_counts: list[list[int]] = field(default_factory=list)

    def compare_next(self, trainer_logprobs: Tensor, trainer_experts: Tensor | None) -> None:
        """Compare the next common rollout with the trainer's evaluation, and free the engine's."""
        logprobs, experts = self.evaluations.pop(0)
        self.kl_sums.append(float(full_kl(logprobs, trainer_logprobs).sum()))
        if experts is not None and trainer_experts is not None:
            sampled = slice(-len(logprobs), None)
            ours, theirs = experts[sampled, :, :, None], trainer_experts[sampled, :, None, :]
            same = ours == theirs  # A checkpoint may have another top_k than its source.
            differs = ~(same.any(-1).all(-1) & same.any(-2).all(-1))
            self.changed_counts.append(differs.sum(0).tolist())

    def result(self, common: CommonRollouts) -> VariantResult:
        """Compute the variant's figures, once the trainer has scored everything."""
        engine_logprobs = [rollout.logprobs for rollout in self.rollouts]
        metrics = mismatch(self.trainer_logprobs, engine_logprobs)
        gaps = torch.cat(self.trainer_logprobs) - torch.cat(engine_logprobs)
        tokens = common.sum_by_prompt(common.lengths)
        kl, changed = self.sums_by_prompt(common)
        by_layer = [float(sum(n) / tokens.sum()) for n in zip(*self.changed_counts, strict=True)]
        return VariantResult(
            name=self.variant.name,
            format=self.variant.format,
            router=self.variant.router,
            tokens=len(gaps),
            tokens_per_second=len(gaps) / self.seconds,
            speed=self.speed,
            weight_bytes=self.weight_bytes,
            kl=metrics["rollout_corr/kl"],
            k3_kl=metrics["rollout_corr/k3_kl"],
            full_kl=token_mean(kl, tokens),
            changed_expert_sets=ratio_of_sums(changed, tokens * len(by_layer)),
            changed_expert_sets_by_layer=by_layer,
            tis_capped=float((gaps > math.log(TIS_CAP)).double().mean()),
            mismatch=as_json(metrics),
            calibration=self.calibration.report() if self.calibration else [],
            example=self.rollouts[0].text,
            gaps=gaps.tolist(),
            kl_by_prompt=kl.tolist(),
        )

    def ratios_to(self, baseline: "VariantRun", common: CommonRollouts) -> VariantRatios:
        """Compare this variant with another, paired by prompt."""
        kl, changed = self.sums_by_prompt(common)
        baseline_kl, baseline_changed = baseline.sums_by_prompt(common)
        return VariantRatios(
            variant=self.variant.name,
            baseline=baseline.variant.name,
            full_kl_ratio=ratio_of_sums(kl, baseline_kl),
            changed_expert_sets_ratio=ratio_of_sums(changed, baseline_changed),
        )

    def sums_by_prompt(self, common: CommonRollouts) -> tuple[np.ndarray, np.ndarray]:
        """Sum the KL and the changed expert sets over each prompt."""
        changed = list(map(sum, self.changed_counts)) or [0] * len(common.rollouts)
        return common.sum_by_prompt(self.kl_sums), common.sum_by_prompt(changed)
