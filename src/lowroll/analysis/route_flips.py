"""What changed routes cost, which no gradient shows.

A token swaps its last expert for the runner-up when noise closes the margin between their logits.
Margins are spread about evenly near 0, at a density of 1 / their mean, so noise of deviation σ does
that with a probability of σ / (mean × √(2π)). A swap's cost c is measured as any other error's is.
One backward pass from all margins, with random signs, gives V = Σ c (σ / mean)² for every group at
once. If the noise is alike at all the routers that follow, the swaps then cost √(V × Σ c / 2π).
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lowroll.kernels import reference
from lowroll.routing import Routing


@dataclass
class Choice:
    """One router's close calls in one pass.

    Attributes:
        pair: [T, 2], each token's last expert and the runner-up.
        margins: [T], between their logits; differentiable.
        squares: [T], for each probe, the square of how far the swap moves it.
    """

    pair: Tensor
    margins: Tensor
    squares: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, logits: Tensor, routing: Routing, bias: Tensor | None) -> "Choice | None":
        """None if every expert that could be chosen is."""
        if routing.top_k >= logits.shape[1] * (routing.topk_groups or 1) // (
            routing.num_groups or 1
        ):
            return None
        ids, _ = reference.route(logits.detach(), replace(routing, top_k=routing.top_k + 1), bias)
        last, runner_up = logits.gather(1, ids[:, -2:]).unbind(1)
        return cls(ids[:, -2:], last - runner_up)

    def note(self, change: Tensor, gradient: Tensor) -> None:
        self.squares.append((change * gradient).sum(1).square())

    @property
    def costs(self) -> Tensor:
        return torch.stack(self.squares).mean(0) / 2

    def probe(self, random: torch.Generator) -> Tensor:
        signs = torch.randint(2, self.margins.shape, generator=random) * 2 - 1
        return signs * self.costs.sqrt() / self.margins.detach().abs().mean().clamp(min=1e-20)


def cost(variance: float, at_stake: float) -> float:
    """From V and Σ c. At most half of the tokens can swap."""
    return min(math.sqrt(variance * at_stake / (2 * math.pi)), at_stake / 2)
