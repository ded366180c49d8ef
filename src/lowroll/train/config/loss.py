"""The sections that define the loss: `[mismatch]` and `[grpo]`."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from lowroll.errors import LowrollError, check_choice
from lowroll.offpolicy.correction import ImportanceSampling, RejectionSampling
from lowroll.rollout import MAX_TOP_LOGPROBS
from lowroll.train.config.section import (
    ConfigSection,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StrList,
)

HANDLINGS = ("none", "tis", "rejection", "replay", "score_centering", "exact")
_CORRECT_KWARGS = {
    "tis": ("rollout_is", "rollout_is_threshold", "rollout_is_batch_normalize"),
    "rejection": ("rollout_rs", "rollout_rs_threshold"),
}

# Each loss reads the clips in its own units, so each has defaults of its own.
_LOSS_DEFAULTS: dict[str, dict[str, Any]] = {
    "gspo": {
        "clip_ratio_low": 3e-4,
        "clip_ratio_high": 4e-4,
        "loss_agg_mode": "seq-mean-token-mean",
    },
    "cispo": {"clip_ratio_low": 10.0, "clip_ratio_high": 0.2},
    "dppo_tv": {"clip_ratio_low": 0.15, "clip_ratio_high": 0.15, "clip_ratio_c": 20.0},
    "dppo_kl": {"clip_ratio_low": 0.05, "clip_ratio_high": 0.05, "clip_ratio_c": 20.0},
}


class MismatchConfig(ConfigSection):
    """The section `[mismatch]`: how the gap between the engine and the policy is handled."""

    handling: StrList = ["tis"]
    bypass: bool = False
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"
    rollout_is: str = "token"
    rollout_is_threshold: float | str = 2.0
    rollout_is_batch_normalize: bool = False
    rollout_rs: str = "seq_mean_k3"
    rollout_rs_threshold: float | str = 0.01
    count_rejected: bool = False
    top_logprobs: Annotated[int, Field(ge=1, le=MAX_TOP_LOGPROBS)] = 128

    @property
    def centers_scores(self) -> bool:
        return "score_centering" in self.handling

    @property
    def is_reinforce(self) -> bool:
        """True if the loss is REINFORCE's, which clips nothing."""
        return self.loss_type == "reinforce" or self.centers_scores

    @property
    def bypasses_old_logprobs(self) -> bool:
        """True if the policy is compared with the engine, and never with its own old logprobs."""
        return self.bypass or self.centers_scores

    @property
    def correct_kwargs(self) -> dict[str, Any]:
        """The keywords of `correct` that `handling` turns on."""
        keys = {key for name in self.handling for key in _CORRECT_KWARGS.get(name, ())}
        return self.model_dump(include=keys)

    @property
    def normalizes_weights(self) -> bool:
        """True if the importance weights are divided by their mean over a step's samples."""
        return "tis" in self.handling and self.rollout_is_batch_normalize

    def model_post_init(self, context: object) -> None:
        for name in self.handling:
            check_choice("mismatch.handling", name, HANDLINGS)
        if len(set(self.handling)) > 1 and {"none", "exact"} & set(self.handling):
            raise LowrollError(
                "Of mismatch.handling, only tis, rejection, replay and score_centering combine."
            )
        by_sequence = "tis" in self.handling and self.rollout_is != "token"
        if self.centers_scores and (
            by_sequence or self.normalizes_weights or "rejection" in self.handling
        ):
            raise LowrollError(
                "Score centering needs each token's weight to depend on that token alone. Leave "
                "out rejection, mismatch.rollout_is and mismatch.rollout_is_batch_normalize."
            )
        if self.loss_type == "reinforce" and not self.bypasses_old_logprobs:
            raise LowrollError("mismatch.loss_type = 'reinforce' needs mismatch.bypass = true.")
        # The constructors validate these settings, even where `handling` leaves them unused.
        ImportanceSampling(self.rollout_is, self.rollout_is_threshold, normalize=False)
        RejectionSampling(self.rollout_rs, self.rollout_rs_threshold)


class GrpoConfig(ConfigSection):
    """The section `[grpo]`: the advantages and the loss."""

    mini_batches: PositiveInt = 1
    loss_mode: Literal["vanilla", "gspo", "cispo", "dppo_tv", "dppo_kl"] = "vanilla"
    clip_ratio_low: NonNegativeFloat = 0.2
    clip_ratio_high: NonNegativeFloat = 0.28
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3.0
    loss_agg_mode: Literal[
        "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = "token-mean"
    norm_adv_by_std_in_grpo: bool = True
    filter_groups: bool = False
    max_num_gen_batches: PositiveInt = 10
    overlong_buffer: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 1.0
    kl_coef: NonNegativeFloat = 0.0

    @model_validator(mode="before")
    @classmethod
    def _with_loss_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return _LOSS_DEFAULTS.get(str(given.get("loss_mode")), {}) | given

    def model_post_init(self, context: object) -> None:
        if self.clip_ratio_low >= 1 and self.loss_mode in ("vanilla", "gspo"):
            raise LowrollError(
                f"grpo.clip_ratio_low must be less than 1, not {self.clip_ratio_low:g}, where "
                f"grpo.loss_mode is {self.loss_mode}."
            )
