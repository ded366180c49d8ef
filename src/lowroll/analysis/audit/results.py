"""What an audit is asked, and what it finds.

`AuditResult` and the dataclasses inside it are the schema of audit.json, so their field names are
stored keys, and must never change. docs/audit.md defines the figures.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lowroll.analysis.statistics import Estimate
from lowroll.planning import Precision
from lowroll.utils.documents import DocumentFormat

TIS_CAP = 2.0
COMMON_TOKENS = 4096
"""The most tokens whose full distributions are held for each variant."""
COMMON_ROLLOUTS = 256
"""The most rollouts that the common tokens are taken from."""
CHECKPOINT_PLAN = "checkpoint-plan.json"
"""The plan file for a checkpoint whose precision no format's name describes."""


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    """The options of `lowroll audit`, which its recommended commands repeat.

    With `against`, `model` is a quantized checkpoint, and that is its source.
    """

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
    device: str = "cpu"
    against: str | None = None
    quantize_head: bool = False

    @property
    def source(self) -> str:
        """The model that the trainer holds, and that each of the `formats` is made from."""
        return self.against or self.model

    def precision(self, format: str) -> Precision:
        """Return the precision in which a format is audited. The baseline stays plain BF16."""
        if format == "bf16":
            return Precision(keep=self.keep)
        shared = Precision(
            activations=self.activations,
            keep=self.keep,
            quantize_head=self.quantize_head,
            kv_format=self.kv_format,
        )
        return shared.in_format(format, self.formats)


@dataclass(frozen=True)
class Speed:
    """The repeated timings of one engine.

    Attributes:
        timings: in tokens a second.
        ratios: of each to BF16's timing right beside it; empty if there is no comparison.
        ratio: their median, or None unless they agree.
    """

    timings: list[float]
    ratios: list[float] = field(default_factory=list)
    ratio: float | None = None


@dataclass(frozen=True, kw_only=True)
class VariantResult:
    """The figures of one format, with its router `kept` or `quantized`, or None if it is dense.

    A quantized checkpoint's `router` is `stored`, as is all of it.

    Attributes:
        gaps: the trainer's logprob less the engine's, for each sampled token. It is not stored.
        kl_by_prompt: the full-vocabulary KL, summed over each prompt. It is not stored.
    """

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
    gaps: list[float] = field(default_factory=list, repr=False)
    kl_by_prompt: list[float] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class VariantRatios:
    """Paired ratios of `variant` to `baseline`, on the common tokens."""

    variant: str
    baseline: str
    full_kl_ratio: Estimate | None
    changed_expert_sets_ratio: Estimate | None


@dataclass(frozen=True)
class GroupCost:
    """The KL that one fused group causes.

    Attributes:
        kind: its name within its layer.
        kl: the estimate when it alone is quantized.
        part: its estimated part of the KL when all are.
        ablated: `kl` as a real run measured it; only for the costliest groups.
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
    """A token with one of the largest KLs. Its `probability` is the unquantized model's."""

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
        """Each source's share of the measured KL."""
        return {name: kl / (self.full_kl.value or 1) for name, kl in self.sources.items()}

    @property
    def estimated_kl(self) -> float:
        """The sum of all groups' estimated parts."""
        return sum(group.part for group in self.groups)

    @property
    def kind_shares(self) -> dict[str, float]:
        """Each kind of tensor's share of the estimated KL, the largest first."""
        shares = dict.fromkeys((group.kind for group in self.groups), 0.0)
        for group in self.groups:
            shares[group.kind] += group.part / (self.estimated_kl or 1)
        return dict(sorted(shares.items(), key=lambda pair: -pair[1]))

    @property
    def ablated(self) -> list[GroupCost]:
        """The groups whose KL was also measured, the costliest first."""
        return sorted((g for g in self.groups if g.ablated is not None), key=lambda g: -g.kl)


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    """The format to train with, and the way to handle its mismatch.

    Attributes:
        format: a format's name, or a plan's file.
        handling: `tis`, `plan` (a search, and then TIS) or `exact`.
        summary: both, in a few words.
        reason: why, in a few sentences.
        commands: lines for a POSIX shell, to be run in order.
        note: what the user has to supply or change in them.
        plan: what the commands expect in the report's folder as CHECKPOINT_PLAN. It is not stored.
    """

    format: str
    handling: str
    summary: str
    reason: str
    commands: list[str]
    note: str
    plan: Any = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class CheckpointResult:
    """What a quantized checkpoint stores, and how it differs from its source beyond that.

    Attributes:
        activations: each way in which its quantized layers round their inputs.
        source_format: None unless the source is quantized too.
        changed_weights: the tensors that differ from the source's by more than rounding.
        changed_settings: the keys of its configuration that have other values in the source's.
        findings: the kinds of all else that `lowroll check` finds wrong with it.
    """

    format: str
    dialect: str | None
    activations: list[str]
    kv_format: str
    source_format: str | None
    changed_weights: list[str]
    changed_settings: list[str]
    findings: list[str]


@dataclass(frozen=True, kw_only=True)
class AuditResult:
    """Everything that an audit found. The first of its `variants` is the BF16 baseline."""

    settings: AuditSettings
    prompts: int
    common_tokens: int
    environment: dict[str, Any]
    example_prompt: str
    variants: list[VariantResult]
    comparisons: list[VariantRatios]
    explanations: list[Explanation]
    verdict: list[str]
    prompts_needed: int | None
    recommendation: Recommendation
    checkpoint: CheckpointResult | None = None

    def document(self) -> dict[str, Any]:
        """Return the content of audit.json."""
        fields = asdict(replace(self, recommendation=replace(self.recommendation, plan=None)))
        del fields["recommendation"]["plan"]
        if not self.settings.quantize_head:
            del fields["settings"]["quantize_head"]
        for variant in fields["variants"]:
            del variant["gaps"], variant["kl_by_prompt"]
        return AUDIT_FORMAT.stamp(fields)


AUDIT_FORMAT = DocumentFormat("an audit", AuditResult)
