"""The KL that changed routes cost, which no gradient shows.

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
class RouterMargins:
    """How close one router came to choosing another expert, for each token of a forward pass.

    Attributes:
        pair: [T, 2], each token's last expert and the runner-up.
        margins: [T], the difference of their logits; differentiable.
        squares: [T] for each probe, the square of the swap's projection on it.
    """

    pair: Tensor
    margins: Tensor
    squares: list[Tensor] = field(default_factory=list)

    def record(self, change: Tensor, gradient: Tensor) -> None:
        """Project the change that each swap makes to the experts' output on a probe's gradient."""
        self.squares.append((change * gradient).sum(1).square())

    @property
    def swap_costs(self) -> Tensor:
        """The KL that each token's swap would cost: c in the formulas above."""
        return torch.stack(self.squares).mean(0) / 2

    def probe(self, generator: torch.Generator) -> Tensor:
        """Draw the gradient of the margins from which a backward pass measures V."""
        signs = torch.randint(2, self.margins.shape, generator=generator).to(self.margins) * 2 - 1
        return signs * self.swap_costs.sqrt() / self.margins.detach().abs().mean().clamp(min=1e-20)


def router_margins(logits: Tensor, routing: Routing, bias: Tensor | None) -> RouterMargins | None:
    """Find each token's runner-up. There is none if every eligible expert is chosen."""
    eligible = logits.shape[1] * (routing.topk_groups or 1) // (routing.num_groups or 1)
    if routing.top_k >= eligible:
        return None
    ids, _ = reference.route(logits.detach(), replace(routing, top_k=routing.top_k + 1), bias)
    last, runner_up = logits.gather(1, ids[:, -2:]).unbind(1)
    return RouterMargins(ids[:, -2:], last - runner_up)


def flip_kl(variance: float, swap_cost: float) -> float:
    """Compute the KL of the changed routes from V and Σ c. At most half of the tokens can swap."""
    return min(math.sqrt(variance * swap_cost / (2 * math.pi)), swap_cost / 2)
