"""What each group costs in KL in each format, estimated for all of them in a few passes.

To second order, a change δ in the logits costs ½ δᵀFδ, where F is the covariance of a sampled
token. A random vector v with that covariance makes it ½ E[(v·δ)²], and one backward pass carries v
to the output of every group. There it meets the error that quantizing the group makes, which the
quantized kernels give exactly. Changed routes are not seen: they have no gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowroll.audit.lab import EXACT, Lab, Shelf, Trial
from lowroll.kernels import Experts
from lowroll.policy.exact.backend import Differentiable
from lowroll.policy.exact.mixing import tree_step
from lowroll.policy.exact.products import Trained

PROBES = 2
_RUN = 16  # Errors of neighbouring tokens add up before they are squared, as later ones read both.

Costs = dict[str, dict[str, float]]
"""KL a token, by group and by set of weights."""


class _Fixed(Trained):
    """A weight that gets no gradient, and knows its stand-ins in the other sets."""

    def __init__(self, lab: Lab, name: str, index: int, group: str | None) -> None:
        super().__init__(
            lab.sets[EXACT].matrices[name][index], torch.Tensor, torch.Tensor, None, None
        )
        self.group = group
        self.others = {key: weights.matrices[name][index] for key, weights in lab.sets.items()}

    def rows(self, indices: Tensor) -> Tensor:
        return self.packed.rows(indices).requires_grad_()


class _Probed(Differentiable):
    """Keeps each product's errors, and notes how far each moves what is being differentiated."""

    def __init__(self, lab: Lab, candidates: list[str]) -> None:
        super().__init__(lab.kernels)
        self._kernels, self._candidates = lab.kernels.base, candidates
        self.moves: dict[tuple[str, str], Tensor | int] = defaultdict(int)

    def _watch(
        self, y: Tensor, groups: Iterable[str | None], run: Callable[[Any], Tensor]
    ) -> Tensor:
        """`run` computes y again, on the weights that a function picks."""
        for group in filter(None, dict.fromkeys(groups)):
            for name in self._candidates:
                error = run(partial(_picked, group, name)) - y.detach()
                y.register_hook(partial(self._note, (group, name), error))
        return y.clone()  # the layer may add its bias in place

    def _note(self, key: tuple[str, str], error: Tensor, gradient: Tensor) -> None:
        self.moves[key] = self.moves[key] + (error * gradient).sum(1)

    def watch_input(self, lab: Lab, owners: dict[str, str], name: str, x: Tensor) -> Tensor:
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

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, block: Experts) -> Tensor:
        def run(pick: Any) -> Tensor:
            chosen = replace(block, gate=pick(block.gate), up=pick(block.up), down=pick(block.down))
            return self._kernels.experts(x.detach(), ids, weights.detach(), chosen)

        groups = (each.group for each in (block.gate, block.up, block.down) if each)
        return self._watch(super().experts(x, ids, weights, block), groups, run)


def _picked(group: str, name: str, weight: _Fixed | None) -> Any:
    return weight and weight.others[name if weight.group == group else EXACT]


def _probe(logprobs: Tensor, random: torch.Generator) -> Tensor:
    """For each row, a vector whose covariance is diag(p) − ppᵀ."""
    signs = torch.randint(2, logprobs.shape, generator=random, dtype=torch.int8) * 2 - 1
    spread = (logprobs / 2).exp() * signs
    return spread - logprobs.exp() * spread.sum(1, keepdim=True)


def estimate(
    lab: Lab, trials: list[Trial], candidates: list[str], advance: Callable[[], object]
) -> Costs:
    """`advance` is called after each trial."""
    probed, random = _Probed(lab, candidates), torch.Generator().manual_seed(0)
    shelf, totals = Shelf(lab.sets, probed, probed), defaultdict[tuple[str, str], float](float)
    owners = {entry.name: name for name, group in lab.groups.items() for entry in group.entries}
    shelf.matrices = {
        name: [_Fixed(lab, name, index, owners.get(name)) for index in range(len(parts))]
        for name, parts in lab.sets[EXACT].matrices.items()
    }
    shelf.round_input = partial(probed.watch_input, lab, owners)  # type: ignore[method-assign]
    model = lab.model_on(shelf)
    for trial in trials:
        tree = trial.tree
        with torch.enable_grad():
            logits, _ = model(
                tree.ids, tree_step(model, tree, lab.kernels.base, torch.float32), trial.wanted
            )
        runs = torch.stack([tree.batch.sequences, tree.batch.positions // _RUN])
        _, run_of = runs.unique(dim=1, return_inverse=True)
        for remaining in reversed(range(PROBES)):
            logits.backward(_probe(trial.logprobs, random), retain_graph=remaining > 0)
            for key, moves in probed.moves.items():
                totals[key] += float(run_of.bincount(torch.as_tensor(moves)).square().sum())
            probed.moves.clear()
        del logits
        advance()
    divisor = 2 * PROBES * sum(len(trial.wanted) for trial in trials)
    return {
        group: {name: totals[group, name] / divisor for name in candidates} for group in lab.groups
    }
