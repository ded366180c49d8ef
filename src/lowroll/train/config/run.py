"""All settings of a run, with the sections on its optimizer, its checkpoints and its cluster."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from lowroll.errors import LowrollError
from lowroll.planning import needs_calibration
from lowroll.train.config.loss import GrpoConfig, MismatchConfig
from lowroll.train.config.sampling import EPISODE_DEFAULTS, EvalConfig, RolloutConfig, TaskConfig
from lowroll.train.config.section import (
    ConfigSection,
    DeviceName,
    Fraction,
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrList,
)
from lowroll.weights.lora import MAX_RANK


class OptimizerConfig(ConfigSection):
    """The section `[optimizer]`: AdamW, and the memory of the backward pass."""

    lr: PositiveFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    grad_clip: PositiveFloat = 1.0
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    micro_batch_tokens: PositiveInt = 2048
    activation_checkpointing: bool | None = None


class LoraConfig(ConfigSection):
    """The section `[lora]`: the adapters. With a rank of 0, every parameter is trained."""

    rank: NonNegativeInt = 0
    alpha: PositiveFloat = 32.0
    targets: StrList = []
    merge: bool = True

    def model_post_init(self, context: object) -> None:
        if not self.merge and self.rank > MAX_RANK:
            raise LowrollError(f"lora.rank must be at most {MAX_RANK}, not {self.rank}.")
        if not (self.merge or self.rank):
            raise LowrollError("lora.merge = false trains adapters, so set lora.rank, such as 16.")


class CheckpointConfig(ConfigSection):
    """The section `[checkpoint]`: how often one is saved, and how many are kept."""

    every: NonNegativeInt = 10
    keep: PositiveInt = 1


class ClusterConfig(ConfigSection):
    """The section `[cluster]`: Ray's address, and how many ranks and replicas run on it."""

    ray: NonEmptyStr | None = None
    ranks: Annotated[int, Field(ge=1, le=4096)] = 1
    replicas: Annotated[int, Field(ge=1, le=4096)] = 1
    cpus: Annotated[int, Field(ge=1, le=4096)] = 1

    def model_post_init(self, context: object) -> None:
        if not self.ray and (self.ranks, self.replicas) != (1, 1):
            raise LowrollError("cluster.ranks and cluster.replicas need --ray ADDRESS, or local.")


class Config(ConfigSection):
    """All settings of a run. run.json stores them under these names, in this order."""

    model: NonEmptyStr
    out: NonEmptyStr
    steps: PositiveInt = 100
    seed: NonNegativeInt = 0
    device: DeviceName = "cpu"
    tensorboard: bool = False
    samples: NonNegativeInt = 8
    task: TaskConfig
    rollout: RolloutConfig = RolloutConfig()
    mismatch: MismatchConfig = MismatchConfig()
    grpo: GrpoConfig = GrpoConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def samples_elsewhere(self) -> bool:
        """True if the engine is a server or Ray actors, rather than in the trainer's process."""
        return bool(self.rollout.url or self.cluster.ray)

    @property
    def max_sampled_tokens(self) -> int:
        """The most tokens that are sampled for one rollout, over all its turns."""
        return self.rollout.max_tokens * (self.rollout.max_turns if self.task.has_episodes else 1)

    @property
    def is_exact(self) -> bool:
        """True if the policy's logprobs at the start of a step are known to be the engine's.

        Unmerged adapters make them so, unless the engine is someone's server or lags behind.
        """
        by_construction = not (self.lora.merge or self.rollout.url or self.rollout.staleness)
        return by_construction or "exact" in self.mismatch.handling

    @property
    def top_logprobs(self) -> int:
        """How many of the engine's likeliest tokens the loss needs at each position."""
        return self.mismatch.top_logprobs if self.mismatch.centers_scores else 0

    @property
    def checkpoints_activations(self) -> bool:
        """True if activations are recomputed. It gains little with `make_exact`, so is opt-in."""
        setting = self.optimizer.activation_checkpointing
        return not (self.is_exact and self.lora.merge) if setting is None else setting

    def updated(self, settings: Mapping[str, Any]) -> "Config":
        """Validate a copy with other values for some dotted keys, such as `rollout.n`."""
        document = self.model_dump(exclude_unset=True)
        for dotted, value in settings.items():
            section, key = dotted.split(".")
            document.setdefault(section, {})[key] = value
        return Config.model_validate(document)

    def flatten(self) -> dict[str, Any]:
        """Map each setting's dotted key, such as `rollout.n`, to its value."""
        settings: dict[str, Any] = {}
        for name, value in self.model_dump().items():
            if isinstance(value, dict):
                settings |= {f"{name}.{key}": item for key, item in value.items()}
            else:
                settings[name] = value
        return settings

    def model_post_init(self, context: object) -> None:
        for key, value, bound, limit in (
            ("mini_batches", self.grpo.mini_batches, "prompts", self.rollout.prompts),
            ("overlong_buffer", self.grpo.overlong_buffer, "max_tokens", self.rollout.max_tokens),
        ):
            if value > limit:
                raise LowrollError(f"grpo.{key} is {value}, more than rollout.{bound}, {limit}.")
        if self.mismatch.is_reinforce and self.grpo.loss_mode != "vanilla":
            raise LowrollError(
                "Score centering and mismatch.loss_type = 'reinforce' are losses of their own, so "
                f"they do not go with grpo.loss_mode = '{self.grpo.loss_mode}'."
            )
        for key, default in EPISODE_DEFAULTS.items():
            if getattr(self.rollout, key) != default and not self.task.has_episodes:
                raise LowrollError(
                    f"rollout.{key} needs task.tools, task.environment or task.environment_factory."
                )
        if self.rollout.staleness and (self.is_exact or not self.samples_elsewhere):
            raise LowrollError("rollout.staleness needs rollout.url or --ray, and is never exact.")
        if self.rollout.colocate and (self.rollout.staleness or not self.rollout.url):
            raise LowrollError("rollout.colocate needs rollout.url, and no rollout.staleness.")
        calibrates = needs_calibration(self.rollout.activations, self.rollout.kv_format)
        # The trainer's own packed copy finds the same scales as Ray's replicas do.
        has_other_scales = self.samples_elsewhere if self.lora.merge else self.rollout.url
        if self.is_exact and has_other_scales and calibrates:
            raise LowrollError("Exact mode with calibrated scales needs the engine in the trainer.")
        if not self.lora.merge and "replay" in self.mismatch.handling:
            raise LowrollError(
                "With lora.merge = false the policy routes as lowroll's engine does, and replays "
                "nothing. Take replay out of mismatch.handling."
            )
        if self.is_exact and self.mismatch.normalizes_weights:
            raise LowrollError(
                "With lora.merge = false this run has no mismatch, so there are no importance "
                "weights to normalize. Leave mismatch.rollout_is_batch_normalize out."
            )
