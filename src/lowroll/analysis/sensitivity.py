"""The KL that each group costs in each format, estimated for all of them in a few passes.

To second order, a change δ in the logits costs ½ δᵀFδ, where F is the covariance of a sampled
token. A probe, which is a random vector v with that covariance, makes it ½ E[(v·δ)²], and one
backward pass carries v to the output of every group. There it meets the error that quantizing the
group makes, which the quantized kernels give exactly. Changed routes have no gradient;
route_flips.py adds what they cost.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowroll.analysis.mixed_precision import (
    BASELINE,
    MixedPrecisionModel,
    ReferenceBatch,
    SelectedWeights,
)
from lowroll.analysis.route_flips import RouterMargins, flip_kl, router_margins
from lowroll.kernels import ExpertWeights, Kernels, Weight
from lowroll.model import InferenceModel
from lowroll.policy.exact.attention import tree_batch
from lowroll.policy.exact.backend import DifferentiableBackend
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.routing import Routing
from lowroll.utils.progress import Advance, ignore_progress

_PROBES = 2
# The errors of this many neighbouring tokens add up before they are squared, as later tokens read
# all of them.
_WINDOW = 16

_Key = tuple[str, str]
"""The names of a group and of a weight set."""


@dataclass(frozen=True)
class Sensitivity:
    """The KL per token that one group costs in one weight set.

    Attributes:
        direct: on the unquantized model's routes.
        alone: with the routes that it changes when no other group is quantized.
        joint: with its share of those that change when all are. These add up.
    """

    direct: float
    alone: float
    joint: float


class _FrozenMatrix(TrainedMatrix):
    """An unquantized matrix that gets no gradient, with its `versions` in all weight sets."""

    def __init__(self, versions: dict[str, Weight], group: str | None) -> None:
        super().__init__(versions[BASELINE])
        self.versions = versions
        self.group = group

    def rows(self, indices: Tensor) -> Tensor:
        return self.packed.rows(indices).requires_grad_()  # The graph starts at the embedding.


_Select = Callable[[Any], Any]
"""A function from a `_FrozenMatrix` to one of its versions. It passes on a missing gate's None."""


def _select(group: str, weight_set: str, matrix: Any) -> Weight | None:
    """Return the version of a matrix that is run when only `group` is in `weight_set`."""
    return matrix and matrix.versions[weight_set if matrix.group == group else BASELINE]


def _select_experts(block: ExpertWeights, select: _Select) -> ExpertWeights:
    return replace(block, gate=select(block.gate), up=select(block.up), down=select(block.down))


class _ProbingBackend(DifferentiableBackend):
    """A backend that projects each matmul's quantization errors on the gradient of its output.

    Attributes:
        direct: the sum of the squared projections on the logits' probes.
        variances: the same for the probes of the routers' margins, which is V in route_flips.py.
        swap_costs: Σ c in route_flips.py, for each router by its index.
        routers_before: how many routers run before each group, which cannot affect them.
    """

    def __init__(self, kernels: Kernels, candidates: list[str]) -> None:
        super().__init__(kernels)
        self._backend = kernels.base
        self._candidates = candidates
        self._generator = torch.Generator().manual_seed(0)
        self._projections: dict[_Key, Tensor] = {}
        self._routers: list[RouterMargins] = []
        self._last_router: RouterMargins | None = None
        self.direct = defaultdict[_Key, float](float)
        self.variances = defaultdict[_Key, float](float)
        self.swap_costs = defaultdict[int, float](float)
        self.routers_before: dict[str, int] = {}

    def probe(self, model: InferenceModel, batch: ReferenceBatch) -> None:
        """Run a model that is built on this backend forward and backward, and add to the sums."""
        tree = batch.tree
        with torch.enable_grad():
            forward_batch = tree_batch(model, tree, self._backend, torch.float32)
            logits, _ = model(tree.ids, forward_batch, batch.logits_indices)
        windows = torch.stack([tree.batch.sequences, tree.batch.positions // _WINDOW]).cpu()
        _, window_ids = windows.unique(dim=1, return_inverse=True)
        for _ in range(_PROBES):
            probe = _logits_probe(batch.logprobs, self._generator)
            logits.backward(probe / batch.temperature, retain_graph=True)
            self._add_squares(self.direct, window_ids)

        routers = {index: router for index, router in enumerate(self._routers) if router.squares}
        self._routers.clear()
        for index, router in routers.items():
            self.swap_costs[index] += float(router.swap_costs.sum())
        if routers:
            probes = [router.probe(self._generator) for router in routers.values()]
            torch.autograd.backward([router.margins for router in routers.values()], probes)
            self._add_squares(self.variances, window_ids)

    def _add_squares(self, sums: dict[_Key, float], window_ids: Tensor) -> None:
        """Add the last backward pass's projections to `sums`, squared window by window."""
        for key, projections in self._projections.items():
            # A GPU would add up each window in an order that changes from run to run.
            sums[key] += float(window_ids.bincount(projections.cpu()).square().sum())
        self._projections.clear()

    def watch(self, y: Tensor, group: str, quantized: Callable[[str], Tensor]) -> None:
        """Have backward passes project y's errors. `quantized` computes y in a weight set."""
        for weight_set in self._candidates:
            error = quantized(weight_set) - y.detach()
            y.register_hook(partial(self._project, (group, weight_set), error))

    def _project(self, key: _Key, error: Tensor, gradient: Tensor) -> None:
        self._projections[key] = self._projections.get(key, 0) + (error * gradient).sum(1)

    def _watch_matmul(
        self, y: Tensor, matrices: Iterable[Any], matmul: Callable[[_Select], Tensor]
    ) -> Tensor:
        """Watch y for each group among its matrices. `matmul` computes it on selected versions."""

        def quantized(group: str, weight_set: str) -> Tensor:
            return matmul(partial(_select, group, weight_set))

        for group in dict.fromkeys(matrix.group for matrix in matrices if matrix and matrix.group):
            self.routers_before[group] = len(self._routers)
            self.watch(y, group, partial(quantized, group))
        return y.clone()  # The layer may add its bias in place.

    def linear(self, x: Tensor, weight: TrainedMatrix) -> Tensor:
        def matmul(select: _Select) -> Tensor:
            return self._backend.linear(x.detach(), select(weight))

        return self._watch_matmul(super().linear(x, weight), [weight], matmul)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        self._last_router = router_margins(logits, routing, bias)
        if self._last_router:
            self._routers.append(self._last_router)
        return super().route(logits, routing, bias)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
        def matmul(select: _Select) -> Tensor:
            selected = _select_experts(block, select)
            return self._backend.experts(x.detach(), ids, weights.detach(), selected)

        y = super().experts(x, ids, weights, block)
        router = self._last_router
        self._last_router = None
        # Llama 4 gives each of a token's experts a row of its own, so its swaps are left out.
        if router and len(router.pair) == len(x):
            last_weight = weights.detach()[:, -1:]
            swap = torch.cat([-last_weight, last_weight], 1)
            unquantized = _select_experts(block, lambda matrix: matrix and matrix.packed)
            change = self._backend.experts(x.detach(), router.pair.contiguous(), swap, unquantized)
            y.register_hook(partial(router.record, change))
        return self._watch_matmul(y, [block.gate, block.up, block.down], matmul)


class _ProbedWeights(SelectedWeights):
    """The unquantized weights as a `_ProbingBackend` takes them."""

    def __init__(self, mixed: MixedPrecisionModel, backend: _ProbingBackend) -> None:
        super().__init__(mixed.weight_sets, backend, backend)
        self._backend = backend
        self._group_of = {e.name: name for name, g in mixed.groups.items() for e in g.entries}
        for name, parts in mixed.weight_sets[BASELINE].matrices.items():
            self.matrices[name] = []
            for part in range(len(parts)):
                versions = {key: own.matrices[name][part] for key, own in mixed.weight_sets.items()}
                self.matrices[name].append(_FrozenMatrix(versions, self._group_of.get(name)))

    def round_input(self, name: str, x: Tensor) -> Tensor:
        """Watch an input that a layer quantizes outside a matmul, as latent attention does."""

        def quantized(weight_set: str) -> Tensor:
            return self._weight_sets[weight_set].round_input(name, x.detach())

        self._backend.watch(x, self._group_of[name], quantized)
        return x


def _logits_probe(logprobs: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a vector for each row, whose covariance is diag(p) − ppᵀ."""
    signs = torch.randint(2, logprobs.shape, generator=generator, dtype=torch.int8) * 2 - 1
    spread = (logprobs / 2).exp() * signs.to(logprobs.device)
    return spread - logprobs.exp() * spread.sum(1, keepdim=True)


def estimate_sensitivity(
    mixed: MixedPrecisionModel,
    batches: list[ReferenceBatch],
    candidates: list[str],
    advance: Advance = ignore_progress,
) -> dict[str, dict[str, Sensitivity]]:
    """Estimate each group's KL in each of the weight sets `candidates`, advancing by batches."""
    backend = _ProbingBackend(mixed.kernels, candidates)
    model = mixed.build_on(_ProbedWeights(mixed, backend))
    for batch in batches:
        backend.probe(model, batch)
        advance(1)

    tokens = sum(len(batch.logits_indices) for batch in batches)
    # The KL of changed routes is shared out by variance, at the rate of the first weight set,
    # which is the one that most groups stay in.
    total = sum(backend.variances[group, candidates[0]] for group in mixed.groups)
    rate = flip_kl(total, sum(backend.swap_costs.values())) / total if total else 0

    def sensitivity(group: str, weight_set: str) -> Sensitivity:
        direct = backend.direct[group, weight_set] / (2 * _PROBES)
        variance = backend.variances[group, weight_set]
        first = backend.routers_before.get(group, 0)
        downstream = sum(cost for router, cost in backend.swap_costs.items() if router >= first)
        alone = direct + flip_kl(variance, downstream)
        return Sensitivity(direct / tokens, alone / tokens, (direct + rate * variance) / tokens)

    return {g: {name: sensitivity(g, name) for name in candidates} for g in mixed.groups}
