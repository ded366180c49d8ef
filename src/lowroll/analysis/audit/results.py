"""What an audit is asked, and what it finds. `Audit.document` is the JSON that users keep."""

from dataclasses import dataclass, field
from typing import Any

from lowroll.analysis.audit.timing import Speed
from lowroll.analysis.statistics import Estimate

FORMAT_VERSION = 1
TIS_CAP = 2.0
COMMON_TOKENS = 4096
"""The most tokens whose full distributions are held for each variant."""
COMMON_ROLLOUTS = 256
"""The most rollouts that those are taken from."""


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
    prompt_file: str | None = None
    column: str | None = None
    raw: bool = False

    def document(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "formats": self.formats,
            "activations": self.activations,
            "kv_format": self.kv_format,
            "keep": self.keep,
            "n": self.n,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "seed": self.seed,
            "prompt_file": self.prompt_file,
            "column": self.column,
            "raw": self.raw,
        }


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
    speed: Speed | None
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
    kl_by_prompt: list[float] = field(repr=False)

    def document(self) -> dict[str, Any]:
        """Give all but the raw numbers, `gaps` and `kl_by_prompt`."""
        return {
            "name": self.name,
            "format": self.format,
            "router": self.router,
            "tokens": self.tokens,
            "tokens_per_second": self.tokens_per_second,
            "speed": self.speed and self.speed.document(),
            "weight_bytes": self.weight_bytes,
            "kl": self.kl,
            "k3_kl": self.k3_kl,
            "full_kl": self.full_kl.document(),
            "changed_expert_sets": self.changed_expert_sets and self.changed_expert_sets.document(),
            "changed_expert_sets_by_layer": self.changed_expert_sets_by_layer,
            "tis_capped": self.tis_capped,
            "mismatch": self.mismatch,
            "calibration": self.calibration,
            "example": self.example,
        }


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Paired ratios of `variant` to `baseline`, on the common tokens."""

    variant: str
    baseline: str
    full_kl_ratio: Estimate | None
    changed_expert_sets_ratio: Estimate | None

    def document(self) -> dict[str, Any]:
        return {
            "variant": self.variant,
            "baseline": self.baseline,
            "full_kl_ratio": self.full_kl_ratio and self.full_kl_ratio.document(),
            "changed_expert_sets_ratio": self.changed_expert_sets_ratio
            and self.changed_expert_sets_ratio.document(),
        }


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

    def document(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "layer": self.layer,
            "kind": self.kind,
            "kl": self.kl,
            "part": self.part,
            "ablated": self.ablated,
        }


@dataclass(frozen=True)
class Bucket:
    """The mean KL of the tokens whose position, or probability, is from `low` to below `high`."""

    low: float
    high: float
    tokens: int
    kl: float

    def document(self) -> dict[str, Any]:
        return {
            "low": self.low,
            "high": self.high,
            "tokens": self.tokens,
            "kl": self.kl,
        }


@dataclass(frozen=True)
class WorstToken:
    """`probability` is the token's in the unquantized model."""

    context: str
    token: str
    position: int
    probability: float
    kl: float

    def document(self) -> dict[str, Any]:
        return {
            "context": self.context,
            "token": self.token,
            "position": self.position,
            "probability": self.probability,
            "kl": self.kl,
        }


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

    def document(self) -> dict[str, Any]:
        return {
            "variant": self.variant,
            "full_kl": self.full_kl.document(),
            "sources": self.sources,
            "groups": [each.document() for each in self.groups],
            "by_position": [each.document() for each in self.by_position],
            "by_probability": [each.document() for each in self.by_probability],
            "worst": [each.document() for each in self.worst],
        }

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
class Recommendation:
    """What to train with.

    Attributes:
        format: a format's name, or a plan's file.
        handling: `tis`, `plan` (a search, and then TIS) or `exact`.
        summary: both, in a few words.
        reason: why, in a few sentences.
        commands: lines for a POSIX shell, to be run in order.
        note: what the user has to supply or change in them.
    """

    format: str
    handling: str
    summary: str
    reason: str
    commands: list[str]
    note: str

    def document(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "handling": self.handling,
            "summary": self.summary,
            "reason": self.reason,
            "commands": self.commands,
            "note": self.note,
        }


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
    prompts_needed: int | None
    recommendation: Recommendation

    def document(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "settings": self.settings.document(),
            "prompts": self.prompts,
            "common_tokens": self.common_tokens,
            "environment": self.environment,
            "example_prompt": self.example_prompt,
            "variants": [each.document() for each in self.variants],
            "comparisons": [each.document() for each in self.comparisons],
            "explanations": [each.document() for each in self.explanations],
            "verdict": self.verdict,
            "prompts_needed": self.prompts_needed,
            "recommendation": self.recommendation.document(),
        }
