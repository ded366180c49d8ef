"""What a routing method is."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How router logits become experts and their weights.

    Scores are the fp32 softmax of the logits. The `top_k` best experts are chosen, ties going to
    the lower index, and weighted by their scores; `renormalize` makes those sum to 1.
    """

    top_k: int
    renormalize: bool
