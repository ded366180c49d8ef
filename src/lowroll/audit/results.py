"""What an audit is asked, and what it finds. `Audit.document` is the JSON that users keep."""

from dataclasses import asdict, dataclass, field
from typing import Any

from lowroll.audit.statistics import Estimate

FORMAT_VERSION = 1
TIS_CAP = 2.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    formats: tuple[str, ...]
    activations: str | None
    kv_format: str
    keep: tuple[str, ...]
    n: int
    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True)
class Variant:
    """One way to hold the rollout model. `router` is `kept`, `quantized`, or None if dense."""

    format: str
    router: str | None

    @property
    def name(self) -> str:
        plain = self.router is None or self.format == "bf16"
        return self.format if plain else f"{self.format}, router {self.router}"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One variant's figures. docs/audit.md defines them."""

    name: str
    format: str
    router: str | None
    tokens: int
    tokens_per_second: float
    weight_bytes: int
    kl: float
    k3_kl: float
    full_kl: Estimate
    changed_expert_sets: Estimate | None
    changed_expert_sets_by_layer: list[float]
    tis_capped: float
    mismatch: dict[str, float | None]
    calibration: list[str]
    example: str
    gaps: list[float] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Paired ratios of `variant` to `baseline`, on the common tokens."""

    variant: str
    baseline: str
    full_kl_ratio: Estimate | None
    changed_expert_sets_ratio: Estimate | None


@dataclass(frozen=True, kw_only=True)
class Audit:
    settings: Settings
    prompts: int
    common_tokens: int
    environment: dict[str, Any]
    example_prompt: str
    variants: list[Finding]
    comparisons: list[Comparison]
    verdict: list[str]

    def document(self) -> dict[str, Any]:
        document = {"format_version": FORMAT_VERSION, **asdict(self)}
        for variant in document["variants"]:
            del variant["gaps"]  # a number for every token: plotted, not kept
        return document
