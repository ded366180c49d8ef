"""What each group costs in KL in each format, estimated for all of them in a few passes.

To second order, a change δ in the logits costs ½ δᵀFδ, where F is the covariance of a sampled
token. A random vector v with that covariance makes it ½ E[(v·δ)²], and one backward pass carries v
to the output of every group. There it meets the error that quantizing the group makes, which the
quantized kernels give exactly. Changed routes have no gradient; `route_flips` adds what they cost.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowroll.analysis import route_flips
from lowroll.analysis.mixed_precision import (
    BASELINE,
    MixedPrecisionModel,
    ReferenceBatch,
    SelectedWeights,
)
from lowroll.kernels import ExpertWeights
from lowroll.policy.exact.attention import tree_batch
from lowroll.policy.exact.backend import DifferentiableBackend
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.routing import Routing

PROBES = 2
_RUN = 16  # Errors of neighbouring tokens add up before they are squared, as later ones read both.


@dataclass(frozen=True)
class Cost:
    """One group's KL a token in one set of weights.

    Attributes:
        direct: on the unquantized model's routes.
        alone: with the routes that it changes when no other group is quantized.
        joint: with its share of those that change when all are. These add up.
    """

    direct: float
    alone: float
    joint: float


class _Fixed(TrainedMatrix):
    """A weight that gets no gradient, and knows its stand-ins in the other sets."""

    def __init__(self, lab: MixedPrecisionModel, name: str, index: int, group: str | None) -> None:
        super().__init__(
            lab.sets[BASELINE].matrices[name][index], torch.Tensor, torch.Tensor, None, None
        )
        self.group = group
        self.others = {key: weights.matrices[name][index] for key, weights in lab.sets.items()}

    def rows(self, indices: Tensor) -> Tensor:
        return self.packed.rows(indices).requires_grad_()


class _Probed(DifferentiableBackend):
    """Keeps each product's errors, and notes how far each moves what is being differentiated."""

    def __init__(self, lab: MixedPrecisionModel, candidates: list[str]) -> None:
        super().__init__(lab.kernels)
        self._kernels, self._candidates = lab.kernels.base, candidates
        self.moves: dict[tuple[str, str], Tensor | int] = defaultdict(int)
        self.choices: list[route_flips.Choice] = []
        self.routers_before: dict[str, int] = {}
        self._pending: route_flips.Choice | None = None

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        self._pending = route_flips.Choice.of(logits, routing, bias)
        self.choices += filter(None, [self._pending])
        return super().route(logits, routing, bias)

    def _watch(
        self, y: Tensor, groups: Iterable[str | None], run: Callable[[Any], Tensor]
    ) -> Tensor:
        """`run` computes y again, on the weights that a function picks."""
        for group in filter(None, dict.fromkeys(groups)):
            self.routers_before[group] = len(self.choices)
            for name in self._candidates:
                error = run(partial(_picked, group, name)) - y.detach()
                y.register_hook(partial(self._note, (group, name), error))
        return y.clone()  # the layer may add its bias in place

    def _note(self, key: tuple[str, str], error: Tensor, gradient: Tensor) -> None:
        self.moves[key] = self.moves[key] + (error * gradient).sum(1)

    def collect(self, run_of: Tensor, totals: dict[tuple[str, str], float]) -> None:
        """After a backward pass. `run_of` numbers each token's run."""
        for key, moves in self.moves.items():
            totals[key] += float(run_of.bincount(torch.as_tensor(moves)).square().sum())
        self.moves.clear()

    def watch_input(
        self, lab: MixedPrecisionModel, owners: dict[str, str], name: str, x: Tensor
    ) -> Tensor:
        """For the one input that a layer rounds by itself: latent attention's."""
        for key in self._candidates:
            error = lab.sets[key].round_input(name, x.detach()) - x.detach()
            x.register_hook(partial(self._note, (owners[name], key), error))
        return x

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        y = super().linear(x, weight)
        return self._watch(
            y, [weight.group], lambda pick: self._kernels.linear(x.detach(), pick(weight))
        )

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
        def run(pick: Any) -> Tensor:
            return self._kernels.experts(x.detach(), ids, weights.detach(), _picking(block, pick))

        groups = (each.group for each in (block.gate, block.up, block.down) if each)
        y, choice, self._pending = super().experts(x, ids, weights, block), self._pending, None
        if choice and len(choice.pair) == len(x):  # else each of a token's experts has its own row
            share, packed = weights.detach()[:, -1:], _picking(block, lambda w: w and w.packed)
            swap = torch.cat([-share, share], 1)
            change = self._kernels.experts(x.detach(), choice.pair.contiguous(), swap, packed)
            y.register_hook(partial(choice.note, change))
        return self._watch(y, groups, run)


def _picking(block: ExpertWeights, pick: Callable[[Any], Any]) -> ExpertWeights:
    return replace(block, gate=pick(block.gate), up=pick(block.up), down=pick(block.down))


def _picked(group: str, name: str, weight: _Fixed | None) -> Any:
    return weight and weight.others[name if weight.group == group else BASELINE]


def _probe(logprobs: Tensor, random: torch.Generator) -> Tensor:
    """For each row, a vector whose covariance is diag(p) − ppᵀ."""
    signs = torch.randint(2, logprobs.shape, generator=random, dtype=torch.int8) * 2 - 1
    spread = (logprobs / 2).exp() * signs
    return spread - logprobs.exp() * spread.sum(1, keepdim=True)


def estimate(
    lab: MixedPrecisionModel,
    trials: list[ReferenceBatch],
    candidates: list[str],
    advance: Callable[[], object],
) -> dict[str, dict[str, Cost]]:
    """By group and by set of weights. `advance` is called after each trial."""
    probed, random = _Probed(lab, candidates), torch.Generator().manual_seed(0)
    shelf, at_stake = SelectedWeights(lab.sets, probed, probed), defaultdict[int, float](float)
    totals, variances = (defaultdict[tuple[str, str], float](float) for _ in range(2))
    owners = {entry.name: name for name, group in lab.groups.items() for entry in group.entries}
    shelf.matrices = {
        name: [_Fixed(lab, name, index, owners.get(name)) for index in range(len(parts))]
        for name, parts in lab.sets[BASELINE].matrices.items()
    }
    shelf.round_input = partial(probed.watch_input, lab, owners)  # type: ignore[method-assign]
    model = lab.model_on(shelf)
    for trial in trials:
        tree = trial.tree
        with torch.enable_grad():
            logits, _ = model(
                tree.ids, tree_batch(model, tree, lab.kernels.base, torch.float32), trial.wanted
            )
        runs = torch.stack([tree.batch.sequences, tree.batch.positions // _RUN])
        _, run_of = runs.unique(dim=1, return_inverse=True)
        for _ in range(PROBES):
            logits.backward(_probe(trial.logprobs, random) / trial.temperature, retain_graph=True)
            probed.collect(run_of, totals)
        choices = {i: choice for i, choice in enumerate(probed.choices) if choice.squares}
        for index, choice in choices.items():
            at_stake[index] += float(choice.costs.sum())
        if choices:
            margins, probes = zip(
                *((c.margins, c.probe(random)) for c in choices.values()), strict=True
            )
            torch.autograd.backward(margins, probes)
            probed.collect(run_of, variances)
            del margins
        del logits, choices, probed.choices[:]
        advance()

    tokens = sum(len(trial.wanted) for trial in trials)
    # All are shared out at the rate of the first set, which is the one that most groups stay in.
    whole = sum(variances[group, candidates[0]] for group in lab.groups)
    rate = whole and route_flips.cost(whole, sum(at_stake.values())) / whole

    def cost(group: str, name: str) -> Cost:
        direct, variance = totals[group, name] / (2 * PROBES), variances[group, name]
        later = sum(c for i, c in at_stake.items() if i >= probed.routers_before.get(group, 0))
        alone, joint = direct + route_flips.cost(variance, later), direct + rate * variance
        return Cost(direct / tokens, alone / tokens, joint / tokens)

    return {group: {name: cost(group, name) for name in candidates} for group in lab.groups}
