"""The sections that say what is sampled, and how: `[task]`, `[rollout]` and `[eval]`."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue

from lowroll.chat import ChatOptions
from lowroll.episodes.limits import MAX_TURNS, Limits
from lowroll.errors import LowrollError, check_choice
from lowroll.formats import activations_for, scheme_for
from lowroll.kernels import KV_FORMATS
from lowroll.planning import Precision, resolve_format
from lowroll.rewards.scoring import DEFAULT_TIMEOUT_SECONDS, DEFAULT_WORKERS
from lowroll.rollout import MAX_SAMPLES, Sampling, make_sampling
from lowroll.train.config.section import (
    ConfigSection,
    NonEmptyStr,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrList,
    StrOrList,
)

STORED = "stored"
"""The value of `rollout.format` that holds the model as its files do."""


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


class EvalConfig(ConfigSection):
    """The section `[eval]`: sampling on the held-out prompts."""

    every: NonNegativeInt = 10
    limit: PositiveInt = 128
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    temperature: NonNegativeFloat = 0.0

    def model_post_init(self, context: object) -> None:
        Sampling(temperature=self.temperature)  # which validates it
