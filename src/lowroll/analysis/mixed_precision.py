"""One model held in several formats at once, so that any mix of them runs without loading."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from lowroll.analysis.statistics import full_kl
from lowroll.checkpoint import Checkpoint
from lowroll.kernels import KV_FORMATS, Backend, kernel_device
from lowroll.kernels.reference.routing import weigh_experts
from lowroll.model import InferenceModel, ModelWeights, WeightSource, build_model, empty_weights
from lowroll.planning import Plan, Role, meta_model, read_config
from lowroll.planning.modules import ServedModule, served_modules
from lowroll.policy.exact.attention import tree_batch
from lowroll.policy.exact.backend import DifferentiableBackend
from lowroll.policy.exact.tree import PrefixTree, build_prefix_tree
from lowroll.rollout import Rollout
from lowroll.routing import Routing
from lowroll.utils import memory
from lowroll.utils.batching import token_batches
from lowroll.weights import CalibratedScales

BASELINE = "bf16"
"""The name of the weight set that is not quantized."""
HEAD = "LM head"
"""The key of the LM head in an assignment. It is none of the groups."""
Assignment = Mapping[str, str]
"""A mix of formats: the name of a weight set for each group. Other groups stay in `BASELINE`."""

_BATCH_TOKENS = 768


def fused_groups(plan: Plan) -> dict[str, ServedModule]:
    """List in order what a server runs as one: fused linear layers, and a layer's experts."""
    order = {entry.name: index for index, entry in enumerate(plan.entries)}
    modules = sorted(served_modules(plan), key=lambda module: order[module.entries[0].name])
    return {module.name: module for module in modules if module.role in (Role.LINEAR, Role.EXPERTS)}


@dataclass
class ReferenceBatch:
    """Some rollouts packed into one forward pass, with the baseline's results for them.

    Attributes:
        tree: the rollouts' tokens, with shared prefixes packed once.
        logits_indices: the packed token that predicts each sampled one.
        temperature: that of the rollouts, at which every distribution is taken.
        logprobs: [sampled tokens, V].
        experts: [packed tokens, MoE layers, top_k].
    """

    tree: PrefixTree
    logits_indices: Tensor
    temperature: float
    logprobs: Tensor = field(init=False)
    experts: Tensor = field(init=False)


@dataclass
class _ReplayRouter:
    """A router that replays each MoE layer's expert ids in turn, or else asks the backend."""

    backend: Backend
    replayed: Iterator[Tensor] | None = None

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.replayed is None:
            return self.backend.route(logits, routing, bias)
        topk_ids = next(self.replayed).contiguous()
        return topk_ids, weigh_experts(logits, topk_ids, routing)


class SelectedWeights:
    """A `WeightSource` that takes each matrix from one of several weight sets.

    `backend` and `router` replace the baseline's kernels. They stand in for a `Backend`, though
    they have only the operations that the layers call.
    """

    def __init__(
        self,
        weight_sets: dict[str, ModelWeights],
        backend: Backend | DifferentiableBackend,
        router: _ReplayRouter | DifferentiableBackend,
    ) -> None:
        self._weight_sets = weight_sets
        self._sources: dict[str, ModelWeights] = {}
        baseline = weight_sets[BASELINE]
        self.plan = baseline.plan
        base = cast(Backend, backend)
        self.kernels = replace(
            baseline.kernels, base=base, moe=base, router=cast(Backend, router), fused=None
        )
        self.cache_scales = baseline.cache_scales
        self.matrices: dict[str, Any] = {}

    def select(self, sources: dict[str, ModelWeights]) -> None:
        """Take these matrices from the weight sets given for them, and the rest unquantized."""
        self._sources = sources
        selected = {name: weights.matrices[name] for name, weights in sources.items()}
        self.matrices = self._weight_sets[BASELINE].matrices | selected

    @property
    def vectors(self) -> dict[str, Tensor]:
        return self._weight_sets[BASELINE].vectors

    def rearrange(self, name: str, into_stacks: Callable[[Tensor], list[Tensor]]) -> None:
        for weights in self._weight_sets.values():
            weights.rearrange(name, into_stacks)

    def round_input(self, name: str, x: Tensor) -> Tensor:
        return self._sources[name].round_input(name, x) if name in self._sources else x


class MixedPrecisionModel:
    """A model with several weight sets, which measures the KL of any assignment of them.

    The KL is against the unquantized model with an fp32 KV cache, which an fp32 trainer equals.

    Args:
        model: a Hub name or a folder.
        plans: the plan of each weight set by its name, `BASELINE` among them.
        kv_format: the KV cache's format in the engine that an assignment stands for.
        scales: that engine's calibrated scales, if it has any.
        device: where the weights and the reference batches are held.
        checkpoint: a quantized checkpoint of the model, which then gives every set but `BASELINE`.
    """

    def __init__(
        self,
        model: str,
        plans: dict[str, Plan],
        kv_format: str,
        scales: CalibratedScales | None = None,
        device: str | torch.device = "cpu",
        checkpoint: str | None = None,
    ) -> None:
        device = kernel_device(device)
        needed = sum(plan.bytes_after for plan in plans.values()) + 2**31
        remedy = "Try a smaller model of the family."
        memory.require(needed, f"holding {model} in {', '.join(plans)}", remedy, device)
        self._config = read_config(model)
        self.kv_format = kv_format
        self.groups = fused_groups(plans[BASELINE])
        self._entries = {name: group.entries for name, group in self.groups.items()}
        if head := plans[BASELINE].head:
            self._entries[HEAD] = (head,)
        hf_model = meta_model(self._config)
        backend = "cpu" if device.type == "cpu" else "triton"
        self.kernels = empty_weights(hf_model, plans[BASELINE], backend, device, kv_format).kernels
        self.weight_sets = {
            name: ModelWeights(plan, self.kernels, kv_format) for name, plan in plans.items()
        }
        self._router = _ReplayRouter(self.kernels.base)
        self._selected = SelectedWeights(self.weight_sets, self.kernels.base, self._router)
        self._model = self.build_on(self._selected)
        for name, weights in self.weight_sets.items():
            weights.scales = scales or CalibratedScales.empty()
            location = model if name == BASELINE else checkpoint or model
            commit = weights.stage(Checkpoint(location).shards(plans[name]))
            commit()

    def build_on(self, weights: WeightSource) -> InferenceModel:
        """Build this model's layers on a source of weights."""
        return build_model(meta_model(self._config), weights)

    def uniform(self, weight_set: str) -> Assignment:
        """Assign every group to one weight set, and the LM head too if that holds it in INT8."""
        return dict.fromkeys(self.groups, weight_set) | self.head_of(weight_set)

    def head_of(self, weight_set: str) -> dict[str, str]:
        """Assign only the LM head to a weight set, if that holds it in INT8."""
        return {HEAD: weight_set} if self.weight_sets[weight_set].plan.int8_head else {}

    def reference_batches(self, rollouts: list[Rollout]) -> list[ReferenceBatch]:
        """Pack rollouts into batches, and run the baseline on each."""
        batches = token_batches(rollouts, lambda r: len(r.fed_ids), _BATCH_TOKENS, padded=False)
        return list(map(self._reference_batch, batches))

    def _reference_batch(self, rollouts: list[Rollout]) -> ReferenceBatch:
        sequences = [rollout.fed_ids for rollout in rollouts]
        tree = build_prefix_tree(sequences, not self._model.state_shapes, self.kernels.device)
        paths = tree.indices.split(list(map(len, sequences)))
        sampled = [path[-len(r.token_ids) :] for path, r in zip(paths, rollouts, strict=True)]
        temperature, _, _ = rollouts[0].sampling.distribution
        batch = ReferenceBatch(tree, torch.cat(sampled), temperature)
        batch.logprobs, batch.experts = self.forward(batch, {}, "fp32")
        return batch

    @torch.no_grad()
    def forward(
        self,
        batch: ReferenceBatch,
        assignment: Assignment,
        kv_format: str | None = None,
        replay: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return an assignment's logprobs and experts. `replay` forces the baseline's experts."""
        sources = {
            name: self.weight_sets[weight_set]
            for group, weight_set in assignment.items()
            for entry in self._entries[group]
            for name in (entry.name, *entry.tied)
        }
        self._selected.select(sources)
        self._router.replayed = iter(batch.experts.unbind(1)) if replay else None
        kv_dtype = KV_FORMATS[kv_format or self.kv_format]
        forward_batch = tree_batch(self._model, batch.tree, self.kernels.base, kv_dtype)
        logits, experts = self._model(batch.tree.ids, forward_batch, batch.logits_indices)
        return (logits / batch.temperature).log_softmax(-1), experts

    def kl(
        self,
        batches: list[ReferenceBatch],
        assignment: Assignment,
        kv_format: str | None = None,
        replay: bool = False,
    ) -> Tensor:
        """Compute KL(assignment ‖ baseline) at each sampled token, as a tensor on the host.

        The other arguments are those of `forward`.
        """
        kls = []
        for batch in batches:
            logprobs, _ = self.forward(batch, assignment, kv_format, replay)
            kls.append(full_kl(logprobs, batch.logprobs))
        return torch.cat(kls).cpu()
