"""The settings of a training run. docs/training.md explains each.

pydantic checks each value by its annotation, and then a section's `model_post_init` checks the
values against each other.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

from lowroll.chat import ChatOptions
from lowroll.episodes.limits import MAX_TURNS, Limits
from lowroll.errors import LowrollError, check_choice
from lowroll.formats import activations_for, scheme_for
from lowroll.kernels import KV_FORMATS
from lowroll.offpolicy.correction import ImportanceSampling, RejectionSampling
from lowroll.planning import Precision, needs_calibration, resolve_format
from lowroll.rewards.scoring import DEFAULT_TIMEOUT_SECONDS, DEFAULT_WORKERS
from lowroll.rollout import MAX_SAMPLES, MAX_TOP_LOGPROBS, Sampling, make_sampling
from lowroll.utils.devices import device_name
from lowroll.weights.lora import MAX_RANK

PositiveInt = Annotated[int, Field(ge=1, le=2**31)]
NonNegativeInt = Annotated[int, Field(ge=0, le=2**31)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NonEmptyStr = Annotated[str, Field(min_length=1)]
StrList = Annotated[list[NonEmptyStr], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
StrOrList = NonEmptyStr | Annotated[list[NonEmptyStr], Field(min_length=1)]
# `auto` is settled as the settings are read, so that every rank and actor gets the same device.
DeviceName = Annotated[NonEmptyStr, AfterValidator(device_name)]

STORED = "stored"
"""The value of `rollout.format` that holds the model as its files do."""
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


class ConfigSection(BaseModel):
    """A table of settings, which refuses unknown keys and values of another type."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class TaskConfig(ConfigSection):
    """The section `[task]`: the prompts, their reward, and any tools or environment."""

    name: Literal["gsm8k", "arithmetic"] | None = None
    data: NonEmptyStr | None = None
    largest: Annotated[int, Field(ge=2, le=10**9)] = 99
    prompts: StrOrList | None = None
    eval_prompts: StrOrList | None = None
    column: NonEmptyStr | None = None
    answer_column: NonEmptyStr | None = None
    raw: bool = False
    filter_overlong_prompts: bool = False
    chat_template_kwargs: dict[str, JsonValue] = {}
    continue_final_message: bool = False
    reward: StrOrList | None = None
    reward_weights: list[float] = []
    reward_kwargs: dict[str, JsonValue] = {}
    reward_workers: Annotated[int, Field(ge=1, le=1024)] = DEFAULT_WORKERS
    reward_timeout: Annotated[float, Field(gt=0, le=86_400)] = DEFAULT_TIMEOUT_SECONDS
    reward_on_timeout: float | None = None
    tools: StrList = []
    environment: NonEmptyStr | None = None
    environment_factory: NonEmptyStr | None = None

    @property
    def has_environments(self) -> bool:
        """True if each episode has an object of its own, which may also score it."""
        return bool(self.environment or self.environment_factory)

    @property
    def has_episodes(self) -> bool:
        """True if tools or an environment answer the model, so that a sample has several turns."""
        return bool(self.tools) or self.has_environments

    @property
    def chat(self) -> ChatOptions:
        return ChatOptions(
            chat_template_kwargs=self.chat_template_kwargs or None,
            continue_final_message=self.continue_final_message,
        )

    def model_post_init(self, context: object) -> None:
        if (self.name and self.prompts) or not (
            self.name or self.prompts or self.environment_factory
        ):
            raise LowrollError("Give either task.name (gsm8k or arithmetic) or task.prompts.")
        if self.prompts and not (self.reward or self.has_environments):
            raise LowrollError("task.prompts needs a task.reward, such as 'rewards.py:score'.")
        if not self.prompts and (self.eval_prompts or self.column or self.answer_column):
            raise LowrollError("task.eval_prompts and the columns go with task.prompts.")
        if not self.reward and (self.reward_weights or self.reward_kwargs):
            raise LowrollError("task.reward_weights and task.reward_kwargs go with task.reward.")
        if self.environment and self.environment_factory:
            raise LowrollError("Give either task.environment or task.environment_factory.")
        if self.has_episodes and (self.raw or self.continue_final_message):
            raise LowrollError(
                "Tools and environments answer whole turns of a chat, so they take neither "
                "task.raw nor task.continue_final_message."
            )
        ChatOptions(chat_template_kwargs=self.chat_template_kwargs)  # which validates them


class RolloutConfig(ConfigSection):
    """The section `[rollout]`: the engine's precision, how it samples, and where it runs."""

    format: str = "fp8_block"
    activations: str | None = None
    keep: StrList = []
    quantize_router: bool = False
    quantize_head: bool = False
    kv_format: str = "bf16"
    prompts: PositiveInt = 8
    n: Annotated[int, Field(ge=2, le=MAX_SAMPLES)] = 8
    max_tokens: PositiveInt = 128
    temperature: PositiveFloat = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: StrList = []
    skip_special_tokens: bool = True
    max_turns: Annotated[int, Field(ge=1, le=MAX_TURNS)] = Limits.max_turns
    max_length: PositiveInt | None = None
    tool_timeout: Annotated[float, Field(gt=0, le=86_400)] = Limits.timeout
    max_tool_output: PositiveInt = Limits.max_tool_output
    url: StrList = []
    served_model: NonEmptyStr | None = None
    sync_folder: NonEmptyStr | None = None
    transport: Literal["broadcast", "ipc", "http"] | None = None
    colocate: bool = False
    tolerance: PositiveFloat | None = None
    staleness: Annotated[int, Field(ge=0, le=64)] = 0

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings that are keywords of `generate`."""
        keys = {"max_tokens", "temperature", "top_p", "top_k", "stop", "skip_special_tokens"}
        return self.model_dump(include=keys)

    @property
    def precision(self) -> Precision:
        """The settings that say what the engine quantizes, and how."""
        keys = {"format", "activations", "keep", "quantize_router", "quantize_head", "kv_format"}
        settings = self.model_dump(include=keys)
        if self.format == STORED:  # which is BF16, unless the model is quantized
            settings["format"] = "bf16"
        return Precision(**settings)

    @property
    def engine_keywords(self) -> dict[str, Any]:
        """The same settings, as `Engine` takes them."""
        return self.precision.keywords | ({"format": None} if self.format == STORED else {})

    def model_post_init(self, context: object) -> None:
        if self.format != STORED and isinstance(format := resolve_format(self.format), str):
            activations_for(scheme_for(format), self.activations)
        check_choice("kv_format", self.kv_format, KV_FORMATS)
        make_sampling(seed=0, **self.sampling)  # which validates them


EPISODE_DEFAULTS = RolloutConfig().model_dump(
    include={"max_turns", "max_length", "tool_timeout", "max_tool_output"}
)
"""The defaults of the keys of `[rollout]` that only a task with tools or an environment takes."""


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


class EvalConfig(ConfigSection):
    """The section `[eval]`: sampling on the held-out prompts."""

    every: NonNegativeInt = 10
    limit: PositiveInt = 128
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    temperature: NonNegativeFloat = 0.0

    def model_post_init(self, context: object) -> None:
        Sampling(temperature=self.temperature)  # which validates it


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
