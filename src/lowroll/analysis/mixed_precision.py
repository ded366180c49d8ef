"""One model held in several formats at once, so that any mix of them can be run without loading."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lowroll.analysis.audit.measures import full_kl
from lowroll.checkpoint import Checkpoint
from lowroll.kernels import KV_FORMATS, Backend
from lowroll.kernels.reference.routing import weigh
from lowroll.model import InferenceModel, ModelWeights, WeightSource, build_model, empty_weights
from lowroll.planning import (
    Plan,
    Role,
    meta_model,
    read_config,
)
from lowroll.planning.modules import ServedModule, served_modules
from lowroll.policy.exact.attention import tree_batch
from lowroll.policy.exact.tree import PrefixTree, build_prefix_tree
from lowroll.rollout import Rollout
from lowroll.routing import Routing
from lowroll.utils import memory
from lowroll.utils.batching import token_batches
from lowroll.weights import CalibratedScales

BASELINE = "bf16"
"""The name of the set of weights that is not quantized."""
Assignment = Mapping[str, str]
"""The set of weights for each group, by their names. Groups that it leaves out are EXACT."""

_BATCH_TOKENS = 768


def groups_of(plan: Plan) -> dict[str, ServedModule]:
    """What a server runs as one: fused linear layers, and a layer's routed experts."""
    order = {entry.name: index for index, entry in enumerate(plan.entries)}
    modules = (m for m in served_modules(plan) if m.role in (Role.LINEAR, Role.EXPERTS))
    return {m.name: m for m in sorted(modules, key=lambda m: order[m.entries[0].name])}


@dataclass
class ReferenceBatch:
    """Some rollouts as one forward pass, and what the unquantized model made of them.

    Attributes:
        rollouts: their tokens.
        tree: those, packed.
        wanted: which of the packed tokens predicts each sampled one.
        logprobs: [sampled tokens, V].
        experts: [packed tokens, MoE layers, top_k].
    """

    rollouts: list[Rollout]
    tree: PrefixTree
    wanted: Tensor
    logprobs: Tensor = field(init=False)
    experts: Tensor = field(init=False)

    @property
    def temperature(self) -> float:
        """That of the rollouts, at which every distribution is taken."""
        return self.rollouts[0].sampling.distribution[0]


class _Router:
    """Chooses as the kernels do, or as it is told."""

    def __init__(self, kernels: Backend) -> None:
        self._kernels = kernels
        self.replayed: Iterator[Tensor] | None = None

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.replayed is None:
            return self._kernels.route(logits, routing, bias)
        ids = next(self.replayed).contiguous()
        return ids, weigh(logits, ids, routing)


class SelectedWeights:
    """Stands where the engine's `ModelWeights` do. `matrices` holds whichever have been picked."""

    def __init__(self, sets: dict[str, ModelWeights], backend: Any, router: Any) -> None:
        self.sets = sets
        self.plan = sets[BASELINE].plan
        self.kernels = replace(
            sets[BASELINE].kernels, base=backend, moe=backend, router=router, fused=None
        )
        self.cache_scales = sets[BASELINE].cache_scales
        self.matrices: dict[str, Any] = {}
        self.sources: dict[str, ModelWeights] = {}

    @property
    def vectors(self) -> dict[str, Tensor]:
        return self.sets[BASELINE].vectors

    def rearrange(self, name: str, into_stacks: Any) -> None:
        for weights in self.sets.values():
            weights.rearrange(name, into_stacks)

    def round_input(self, name: str, x: Tensor) -> Tensor:
        return self.sources[name].round_input(name, x) if name in self.sources else x


class MixedPrecisionModel:
    """Its baseline is the unquantized model with an fp32 cache, which is an fp32 trainer's twin.

    Args:
        model: a Hub name or a folder.
        plans: the plan of each set of weights, EXACT among them.
        kv_format: that of the engine which the mixes stand for.
        scales: its calibrated scales, if it has any.
    """

    def __init__(
        self,
        model: str,
        plans: dict[str, Plan],
        kv_format: str,
        scales: CalibratedScales | None = None,
    ) -> None:
        needed = sum(plan.bytes_after for plan in plans.values()) + 2**31
        memory.require(
            needed, f"holding {model} in {', '.join(plans)}", "Try a smaller model of the family."
        )
        self.plans, self.kv_format, self._config = plans, kv_format, read_config(model)
        self.groups, hf_model = groups_of(plans[BASELINE]), meta_model(self._config)
        kernels = empty_weights(hf_model, plans[BASELINE], "cpu", "cpu", kv_format).kernels
        self.sets = {name: ModelWeights(plan, kernels, kv_format) for name, plan in plans.items()}
        self.kernels, self._router = kernels, _Router(kernels.base)
        self._shelf = SelectedWeights(self.sets, kernels.base, self._router)
        self._model = self.model_on(self._shelf)
        for name, weights in self.sets.items():
            weights.scales = scales or CalibratedScales()
            weights.stage(Checkpoint(model).parts(plans[name]))()

    def model_on(self, weights: WeightSource) -> InferenceModel:
        return build_model(meta_model(self._config), weights)

    def trials(self, rollouts: list[Rollout]) -> list[ReferenceBatch]:
        batches = token_batches(rollouts, lambda r: len(r.fed_ids), _BATCH_TOKENS, padded=False)
        return list(map(self._trial, batches))

    def _trial(self, rollouts: list[Rollout]) -> ReferenceBatch:
        sequences = [rollout.fed_ids for rollout in rollouts]
        tree = build_prefix_tree(sequences, not self._model.state_shapes, self.kernels.device)
        paths = tree.places.split(list(map(len, sequences)))
        ends = (path[-len(r.token_ids) :] for path, r in zip(paths, rollouts, strict=True))
        trial = ReferenceBatch(rollouts, tree, torch.cat(list(ends)))
        trial.logprobs, trial.experts = self.run(trial, {}, "fp32")
        return trial

    @torch.no_grad()
    def run(
        self,
        trial: ReferenceBatch,
        mix: Assignment,
        kv_format: str | None = None,
        replay: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The logprobs and the experts. With `replay`, the experts are the baseline's."""
        shelf = self._shelf
        shelf.sources = {
            e.name: self.sets[mix[name]] for name in mix for e in self.groups[name].entries
        }
        picked = {name: weights.matrices[name] for name, weights in shelf.sources.items()}
        shelf.matrices = self.sets[BASELINE].matrices | picked
        self._router.replayed = iter(trial.experts.unbind(1)) if replay else None
        dtype = KV_FORMATS[kv_format or self.kv_format]
        step = tree_batch(self._model, trial.tree, self.kernels.base, dtype)
        logits, experts = self._model(trial.tree.ids, step, trial.wanted)
        return (logits / trial.temperature).log_softmax(-1), experts

    def kl(self, trials: list[ReferenceBatch], mix: Assignment, **options: Any) -> Tensor:
        """KL(mix ‖ baseline) at each sampled token. `options` are those of `run`."""
        return torch.cat([full_kl(self.run(t, mix, **options)[0], t.logprobs) for t in trials])

    def everywhere(self, name: str) -> dict[str, str]:
        return dict.fromkeys(self.groups, name)
