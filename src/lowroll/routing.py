"""The description of an MoE router, and the FlashInfer routing methods that compute the same."""

import math
from dataclasses import dataclass
from enum import IntEnum
from numbers import Real
from typing import Any

from lowroll.errors import LowrollError, check_choice, check_integer

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus", "none", "sparsemixer")


class RoutingMethod(IntEnum):
    """The names and values of `RoutingMethodType` in FlashInfer 0.7.8."""

    Default = 0
    Renormalize = 1
    DeepSeekV3 = 2
    Llama4 = 3
    RenormalizeNaive = 4
    TopK = 5
    SigmoidRenorm = 6
    MiniMax2 = 7
    Sigmoid = 8
    TopKSigmoid = 9
    Unspecified = 10
    LogitBiasSigmoidRenorm = 11
    LogitBiasSigmoid = 12

    def value_in(self, engine: str) -> int:
        """Return the value of this name in `flashinfer`, `vllm` (0.32.0) or `sglang` (1.0.1).

        The last two end at 9, which they call Unspecified, so no value may be passed as it is.
        """
        check_choice("engine", engine, ("flashinfer", "vllm", "sglang"))
        if engine == "flashinfer" or self <= RoutingMethod.Sigmoid:
            return int(self)
        if self is RoutingMethod.Unspecified:
            return 9
        raise LowrollError(f"{engine} has no routing method called {self.name}.")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """A rule that turns router logits into experts and their weights.

    All is fp32, and ties go to the lower index.

    Attributes:
        top_k: the number of experts that a token gets.
        scoring: from logits to scores: `softmax`, `sigmoid`, `sqrtsoftplus` or `none`. Or
            `sparsemixer`, as Phi-MoE routes in eval mode: experts are chosen one after another,
            each weighted by a softmax over itself and the unchosen experts that are near it.
        renormalize: divide the chosen experts' scores by their sum.
        num_groups: the number of groups of experts, each ranked by its two best; 0 for none.
        topk_groups: choose only within this many of the best groups.
        scale: multiplies the weights, last of all.
        bias_space: what a bias is added to, `score` or `logit`; None if there is no bias. It moves
            the choice, and never the weights.
        jitter: for `sparsemixer`, a logit x is near the chosen one c unless
            (c - x) / max(c, |x|) is above twice this.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = False
    num_groups: int = 0
    topk_groups: int = 0
    scale: float = 1.0
    bias_space: str | None = None
    jitter: float = 0.0

    def document(self) -> dict[str, Any]:
        """Describe the routing as reports store it."""
        return {
            "top_k": self.top_k,
            "scoring": self.scoring,
            "renormalize": self.renormalize,
            "num_groups": self.num_groups,
            "topk_groups": self.topk_groups,
            "scale": self.scale,
            "bias_space": self.bias_space,
            **({"jitter": self.jitter} if self.is_sparsemixer else {}),
        }

    def __post_init__(self) -> None:
        check_integer("top_k", self.top_k, least=1)
        check_choice("scoring", self.scoring, SCORINGS)
        check_integer("num_groups", self.num_groups, least=0)
        check_integer("topk_groups", self.topk_groups, min(1, self.num_groups), self.num_groups)
        if self.bias_space is not None:
            check_choice("bias_space", self.bias_space, ("score", "logit"))
        if not isinstance(self.scale, Real) or not 0 < self.scale < math.inf:
            raise LowrollError(f"The routing's scale must be positive, not {self.scale!r}.")
        if self.renormalize and self.scoring == "none":
            raise LowrollError("Raw logits cannot be renormalized: their sum may be zero.")
        if not isinstance(self.jitter, Real) or not 0 <= self.jitter < math.inf:
            raise LowrollError(f"The routing's jitter must be 0 or more, not {self.jitter!r}.")
        if self.jitter and not self.is_sparsemixer:
            raise LowrollError(f"Only sparsemixer has a jitter, and the scoring is {self.scoring}.")
        if self.is_sparsemixer and (self.renormalize or self.num_groups or self.bias_space):
            raise LowrollError("sparsemixer has no bias and no groups, and is not renormalized.")

    @property
    def is_sparsemixer(self) -> bool:
        """Whether each chosen expert has a softmax of its own, so that it has no single score."""
        return self.scoring == "sparsemixer"

    @property
    def is_grouped(self) -> bool:
        """Whether groups exclude any expert."""
        return self.topk_groups < self.num_groups

    def check_experts(self, experts: int) -> None:
        """Refuse a number of experts that the groups or `top_k` do not fit."""
        if self.num_groups and experts % self.num_groups:
            raise LowrollError(f"{self.num_groups} groups do not divide {experts} experts.")
        eligible = experts
        among = f"there are only {experts} experts"
        if self.is_grouped:
            size = experts // self.num_groups
            if size < 2:
                raise LowrollError("A group is ranked by its two best experts, so it needs two.")
            eligible = size * self.topk_groups
            among = f"the {self.topk_groups} best groups hold only {eligible} experts"
        if self.top_k > eligible:
            raise LowrollError(f"top_k is {self.top_k}, but {among}.")

    @property
    def methods(self) -> tuple[RoutingMethod, ...]:
        """Every method that computes this, the usual name first. There may be none."""
        m = RoutingMethod
        sigmoid = self.scoring == "sigmoid"
        if sigmoid and self.bias_space == "score" and self.renormalize:
            if self.is_grouped:
                return (m.DeepSeekV3,)
            return (m.DeepSeekV3, m.MiniMax2) if self.num_groups else (m.MiniMax2, m.DeepSeekV3)
        if self.is_grouped:
            return ()
        if sigmoid and self.bias_space == "logit":
            return (m.LogitBiasSigmoidRenorm if self.renormalize else m.LogitBiasSigmoid,)
        if self.bias_space or self.scale != 1:  # no other method takes either
            return ()
        if sigmoid and not self.renormalize:
            plain = (m.Sigmoid, m.TopKSigmoid)
            return (m.Llama4, *plain) if self.top_k == 1 else plain
        return {
            "softmax": (m.RenormalizeNaive, m.Renormalize) if self.renormalize else (m.Default,),
            "sigmoid": (m.SigmoidRenorm,),
            "none": (m.TopK,),
        }.get(self.scoring, ())

    @property
    def method(self) -> RoutingMethod:
        """The method that computes this, or Unspecified. It is never one that is nearly right."""
        return next(iter(self.methods), RoutingMethod.Unspecified)

    def __str__(self) -> str:
        clauses = {
            f"top {self.top_k} by {'logit' if self.scoring == 'none' else self.scoring}": True,
            f"with a jitter of {self.jitter:g}": self.is_sparsemixer,
            f"with a bias on the {self.bias_space}": self.bias_space is not None,
            f"within {self.topk_groups} of {self.num_groups} groups": self.is_grouped,
            "renormalized": self.renormalize,
            f"times {self.scale:g}": self.scale != 1,
        }
        return ", ".join(clause for clause, applies in clauses.items() if applies)
