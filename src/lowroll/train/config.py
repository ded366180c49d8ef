"""What a run can be told. docs/training.md explains each setting."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from lowroll.chat import ChatOptions
from lowroll.errors import LowrollError, check_choice
from lowroll.formats import activations_for, scheme_for
from lowroll.kernels import KV_FORMATS
from lowroll.offpolicy.importance import Importance
from lowroll.offpolicy.rejection import Rejection
from lowroll.planning import Precision, resolve_format
from lowroll.rewards.scoring import TIMEOUT_SECONDS, WORKERS
from lowroll.rollout import MAX_SAMPLES, Sampling, sampling_for

Count = Annotated[int, Field(ge=1, le=2**31)]
Whole = Annotated[int, Field(ge=0, le=2**31)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
OneOrMore = Text | Annotated[list[Text], Field(min_length=1)]

HANDLINGS = ("none", "tis", "rejection", "replay", "exact")


def listed(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


class Section(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class TaskConfig(Section):
    name: Literal["gsm8k", "arithmetic"] | None = None
    data: Text | None = None
    largest: Annotated[int, Field(ge=2, le=10**9)] = 99
    prompts: OneOrMore | None = None
    eval_prompts: OneOrMore | None = None
    column: Text | None = None
    answer_column: Text | None = None
    raw: bool = False
    filter_overlong_prompts: bool = False
    chat_template_kwargs: dict[str, JsonValue] = {}
    continue_final_message: bool = False
    reward: OneOrMore | None = None
    reward_weights: list[float] = []
    reward_kwargs: dict[str, JsonValue] = {}
    reward_workers: Annotated[int, Field(ge=1, le=1024)] = WORKERS
    reward_timeout: Annotated[float, Field(gt=0, le=86_400)] = TIMEOUT_SECONDS
    reward_on_timeout: float | None = None

    @property
    def chat(self) -> ChatOptions:
        return ChatOptions(
            chat_template_kwargs=self.chat_template_kwargs or None,
            continue_final_message=self.continue_final_message,
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.name is None) == (self.prompts is None):
            raise LowrollError("Give either task.name (gsm8k or arithmetic) or task.prompts.")
        if self.prompts and not self.reward:
            raise LowrollError("task.prompts needs a task.reward, such as 'rewards.py:score'.")
        if self.name and (self.eval_prompts or self.column or self.answer_column):
            raise LowrollError("task.eval_prompts and the columns go with task.prompts.")
        if not self.reward and (self.reward_weights or self.reward_kwargs):
            raise LowrollError("task.reward_weights and task.reward_kwargs go with task.reward.")
        ChatOptions(chat_template_kwargs=self.chat_template_kwargs)
        return self


class RolloutConfig(Section):
    format: str = "fp8_block"
    activations: str | None = None
    keep: Texts = []
    quantize_router: bool = False
    kv_format: str = "bf16"
    prompts: Count = 8
    n: Annotated[int, Field(ge=2, le=MAX_SAMPLES)] = 8
    max_tokens: Count = 128
    temperature: Positive = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Texts = []
    skip_special_tokens: bool = True
    url: Texts = []
    served_model: Text | None = None
    sync_folder: Text | None = None
    tolerance: Positive | None = None
    staleness: Annotated[int, Field(ge=0, le=64)] = 0

    @property
    def sampling(self) -> dict[str, Any]:
        """As keywords of `generate`."""
        return self.model_dump(
            include={"max_tokens", "temperature", "top_p", "top_k", "stop", "skip_special_tokens"}
        )

    @property
    def precision(self) -> Precision:
        return Precision(
            self.format,
            activations=self.activations,
            keep=self.keep,
            quantize_router=self.quantize_router,
            kv_format=self.kv_format,
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(format := resolve_format(self.format), str):
            activations_for(scheme_for(format), self.activations)
        check_choice("kv_format", self.kv_format, KV_FORMATS)
        sampling_for(seed=0, **self.sampling)
        return self


class MismatchConfig(Section):
    handling: Texts = ["tis"]
    bypass: bool = False
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"
    rollout_is: str = "token"
    rollout_is_threshold: float | str = 2.0
    rollout_is_batch_normalize: bool = False
    rollout_rs: str = "seq_mean_k3"
    rollout_rs_threshold: float | str = 0.01
    count_rejected: bool = False

    @property
    def correction(self) -> dict[str, Any]:
        """As keywords of `correct`."""
        kinds = {"rollout_is": "tis", "rollout_rs": "rejection"}
        return {key: value for key, value in self if kinds.get(key[:10]) in self.handling}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for each in self.handling:
            check_choice("mismatch.handling", each, HANDLINGS)
        if len(set(self.handling)) > 1 and {"none", "exact"} & set(self.handling):
            raise LowrollError("Of mismatch.handling, only tis, rejection and replay combine.")
        if self.loss_type == "reinforce" and not self.bypass:
            raise LowrollError("mismatch.loss_type = 'reinforce' needs mismatch.bypass = true.")
        Importance(self.rollout_is, self.rollout_is_threshold, self.rollout_is_batch_normalize)
        Rejection(self.rollout_rs, self.rollout_rs_threshold)
        return self


class GrpoConfig(Section):
    mini_batches: Count = 1
    clip_ratio_low: Fraction = 0.2
    clip_ratio_high: NotNegative = 0.28
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3.0
    loss_agg_mode: Literal[
        "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = "token-mean"
    norm_adv_by_std_in_grpo: bool = True
    filter_groups: bool = False
    max_num_gen_batches: Count = 10
    overlong_buffer: Whole = 0
    overlong_penalty: NotNegative = 1.0
    kl_coef: NotNegative = 0.0


class OptimizerConfig(Section):
    lr: Positive = 1e-6
    warmup_steps: Whole = 0
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: Positive = 1e-8
    weight_decay: NotNegative = 0.0
    grad_clip: Positive = 1.0
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    micro_batch_tokens: Count = 2048
    activation_checkpointing: bool | None = None


class LoraConfig(Section):
    rank: Whole = 0
    alpha: Positive = 32.0
    targets: Texts = []


class EvalConfig(Section):
    every: Whole = 10
    limit: Count = 128
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    temperature: NotNegative = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        Sampling(temperature=self.temperature)
        return self


class CheckpointConfig(Section):
    every: Whole = 10
    keep: Count = 1


class ClusterConfig(Section):
    ray: Text | None = None
    ranks: Annotated[int, Field(ge=1, le=4096)] = 1
    replicas: Annotated[int, Field(ge=1, le=4096)] = 1
    cpus: Annotated[int, Field(ge=1, le=4096)] = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.ray and (self.ranks, self.replicas) != (1, 1):
            raise LowrollError("cluster.ranks and cluster.replicas need --ray ADDRESS, or local.")
        return self


class Config(Section):
    model: Text
    out: Text
    steps: Count = 100
    seed: Whole = 0
    device: Text = "cpu"
    tensorboard: bool = False
    samples: Whole = 8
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
        return bool(self.rollout.url or self.cluster.ray)

    @property
    def is_exact(self) -> bool:
        return "exact" in self.mismatch.handling

    @property
    def checkpoints_activations(self) -> bool:
        """An exact policy keeps little more than a checkpointed one does anyway."""
        asked = self.optimizer.activation_checkpointing
        return not self.is_exact if asked is None else asked

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, value, bound, most in (
            ("mini_batches", self.grpo.mini_batches, "prompts", self.rollout.prompts),
            ("overlong_buffer", self.grpo.overlong_buffer, "max_tokens", self.rollout.max_tokens),
        ):
            if value > most:
                raise LowrollError(f"grpo.{key} is {value}, more than rollout.{bound}, {most}.")
        if self.rollout.staleness and (self.is_exact or not self.samples_elsewhere):
            raise LowrollError("rollout.staleness needs rollout.url or --ray, and is never exact.")
        calibrates = self.rollout.activations == "static" or self.rollout.kv_format == "fp8"
        if self.is_exact and self.samples_elsewhere and calibrates:
            raise LowrollError("Exact mode with calibrated scales needs the engine in the trainer.")
        return self
