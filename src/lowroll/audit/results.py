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


@dataclass(frozen=True)
class GroupCost:
    """One fused group's estimated `kl` when it alone is quantized, and its `part` when all are.

    For the largest, `ablated` is the first of these as it was measured.
    """

    name: str
    layer: int
    kind: str
    kl: float
    part: float
    ablated: float | None


@dataclass(frozen=True)
class Bucket:
    """The mean KL of the tokens whose position, or probability, is from `low` to below `high`."""

    low: float
    high: float
    tokens: int
    kl: float


@dataclass(frozen=True)
class WorstToken:
    """`probability` is the token's in the unquantized model."""

    context: str
    token: str
    position: int
    probability: float
    kl: float


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """One variant's KL, taken apart. `sources` add up to it."""

    variant: str
    full_kl: Estimate
    sources: dict[str, float]
    groups: list[GroupCost]
    by_position: list[Bucket]
    by_probability: list[Bucket]
    worst: list[WorstToken]

    @property
    def source_shares(self) -> dict[str, float]:
        return {name: kl / (self.full_kl.value or 1) for name, kl in self.sources.items()}

    @property
    def estimated(self) -> float:
        return sum(group.part for group in self.groups)

    @property
    def kind_shares(self) -> dict[str, float]:
        """Of the estimates, the largest first."""
        shares = dict.fromkeys((group.kind for group in self.groups), 0.0)
        for group in self.groups:
            shares[group.kind] += group.part / (self.estimated or 1)
        return dict(sorted(shares.items(), key=lambda pair: -pair[1]))

    @property
    def ablated(self) -> list[GroupCost]:
        return sorted((g for g in self.groups if g.ablated is not None), key=lambda g: -g.kl)


@dataclass(frozen=True, kw_only=True)
class Audit:
    settings: Settings
    prompts: int
    common_tokens: int
    environment: dict[str, Any]
    example_prompt: str
    variants: list[Finding]
    comparisons: list[Comparison]
    explanations: list[Explanation]
    verdict: list[str]

    def document(self) -> dict[str, Any]:
        document = {"format_version": FORMAT_VERSION, **asdict(self)}
        for variant in document["variants"]:
            del variant["gaps"]  # a number for every token: plotted, not kept
        return document
