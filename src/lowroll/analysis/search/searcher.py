"""A search from start to end: sample, estimate, choose, and measure on held-out prompts."""

import gc
from dataclasses import dataclass, replace

import numpy as np
import torch

from lowroll.analysis.mixed_precision import BASELINE, Assignment, MixedPrecisionModel, fused_groups
from lowroll.analysis.search.frontier import Frontier, GroupOption
from lowroll.analysis.search.result import PlanPoint, SearchResult
from lowroll.analysis.sensitivity import estimate_sensitivity
from lowroll.analysis.statistics import Estimate, ratio_of_sums, token_mean
from lowroll.compat import checked_plan, shapes
from lowroll.engine import Engine
from lowroll.engine.loading import is_quantized
from lowroll.errors import LowrollError
from lowroll.formats import activations_for, scheme_for
from lowroll.kernels import kernel_device
from lowroll.planning import Plan, Precision, read_config
from lowroll.planning.head import check_head_is_kept
from lowroll.planning.plan_file import with_entries
from lowroll.rollout import Rollout, Sampling
from lowroll.utils import memory
from lowroll.utils.progress import Advance, Progress

_DEFAULT = "default"  # the weight set of the format's own plan
_BISECTIONS = 6
_CURVE = (0.03, 0.15, 0.5)  # the plotted plans, as shares of the way from fewest to most bytes


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The one limit that a search must meet. `max_growth` multiplies the default plan's bytes."""

    max_kl: float | None = None
    max_bytes: int | None = None
    max_growth: float | None = None


class _SearchSpace:
    """The weight sets that a search chooses from.

    Attributes:
        plans: the plan of each weight set, and the format's default plan.
        candidates: the quantized weight sets, the smallest first.
        sizes: each group's bytes in each weight set that it may take, the smallest first.
        fixed_bytes: the size of all that is in no group, such as the LM head.
    """

    def __init__(self, model: str, precision: Precision, target: str | None, tp_size: int) -> None:
        shapes.check_deployment(target, tp_size)
        scheme = scheme_for(str(precision.format))
        config = read_config(model)
        if scheme is None or precision.activations == "static" or is_quantized(model, config):
            raise LowrollError(
                "A search needs an unquantized model, a quantized --format to start from, and "
                "activations that are not static."
            )
        targets = shapes.required_targets(target, tp_size)
        candidates = {_DEFAULT: precision}
        if scheme.is_fp4:
            # Searched scales take the same bytes as the default's, and have less error.
            candidates = {"searched": replace(precision, format=f"{scheme.name}_mse")}
        # Servers are only known to load one quantized format beside BF16.
        if scheme.bits == 4 and not targets:
            # The step up keeps the kind of arithmetic, and the way in which inputs are rounded.
            activations = activations_for(scheme, precision.activations)
            wider = "int8" if scheme.is_integer or activations == "int8" else "fp8_block"
            candidates["8 bits"] = replace(precision, format=wider, activations=activations)
        precisions = {_DEFAULT: precision, **candidates, BASELINE: Precision(keep=precision.keep)}
        self.plans = {name: checked_plan(model, each) for name, each in precisions.items()}
        if targets:
            check_head_is_kept(self.plans[_DEFAULT])
        self.candidates = list(candidates)
        self._groups = {name: fused_groups(plan) for name, plan in self.plans.items()}

        self.sizes: dict[str, dict[str, int]] = {group: {} for group in self._groups[BASELINE]}
        for name in [*candidates, BASELINE]:
            problems = shapes.shape_problems(self.plans[name], config, targets, tp_size)
            unloadable = {module for problem in problems for module in problem.modules}
            for group, module in self._groups[name].items():
                is_allowed = group not in unloadable and all(e.scheme for e in module.entries)
                if is_allowed or name == BASELINE:
                    self.sizes[group][name] = sum(entry.bytes_after for entry in module.entries)
        group_bytes = sum(own[BASELINE] for own in self.sizes.values())
        self.fixed_bytes = self.plan_of({}).bytes_after - group_bytes

    def byte_limit(self, budget: Budget) -> int | None:
        """Return the bytes that a budget leaves for the groups, or None if it limits the KL."""
        limit = budget.max_bytes
        if budget.max_growth is not None:
            limit = int(self.plans[_DEFAULT].bytes_after * budget.max_growth)
        if limit is None:
            return None
        smallest = self.fixed_bytes + sum(min(own.values()) for own in self.sizes.values())
        if limit < smallest:
            raise LowrollError(
                f"No plan in {self.plans[_DEFAULT].format} fits into {memory.format_bytes(limit)}. "
                f"The smallest takes {memory.format_bytes(smallest)} (--max-bytes {smallest})."
            )
        return limit - self.fixed_bytes

    def plan_of(self, assignment: Assignment) -> Plan:
        """Assemble the plan that holds each group as its weight set does."""
        chosen = {
            entry.name: replace(entry, reason=f"{entry.role.value}, by the search")
            for group, weight_set in assignment.items()
            for entry in self._groups[weight_set][group].entries
        }
        if head := self.plans[_DEFAULT].int8_head:
            chosen[head.name] = head
        baseline = self.plans[BASELINE]
        return with_entries(baseline, [chosen.get(entry.name, entry) for entry in baseline.entries])


class _Split:
    """The rollouts of half of the prompts, `n` of each, on which assignments are measured.

    Attributes:
        head: what is added to every assignment, so that its LM head is the default plan's.
    """

    def __init__(
        self, mixed: MixedPrecisionModel, rollouts: list[Rollout], n: int, advance: Advance
    ) -> None:
        self._mixed = mixed
        self._advance = advance
        self._kl_sums: dict[object, np.ndarray] = {}
        self.head = mixed.head_of(_DEFAULT)
        self.batches = mixed.reference_batches(rollouts)
        lengths = [len(rollout.token_ids) for rollout in rollouts]
        self._prompt_indices = np.repeat(np.arange(len(rollouts)) // n, lengths)
        self.token_counts = np.bincount(self._prompt_indices)

    def kl_sums(self, assignment: Assignment) -> np.ndarray:
        """Sum the KL over each prompt's tokens. An assignment is run only once."""
        key = tuple(assignment.items())
        if key not in self._kl_sums:
            kl = self._mixed.kl(self.batches, {**assignment, **self.head})
            self._kl_sums[key] = np.bincount(self._prompt_indices, kl)
            self._advance(1)
        return self._kl_sums[key]

    def kl(self, assignment: Assignment) -> Estimate:
        """Measure an assignment's KL per token."""
        return token_mean(self.kl_sums(assignment), self.token_counts)


def search_plan(
    model: str,
    precision: Precision,
    budget: Budget,
    prompts: list[list[int]],
    progress: Progress,
    *,
    n: int,
    max_tokens: int,
    seed: int,
    temperature: float = 1.0,
    target: str | None = None,
    tensor_parallel: int = 1,
    device: str | torch.device = "cpu",
) -> SearchResult:
    """Find the best mix of `precision` and higher ones within a budget.

    The even prompts are searched on, and the odd ones are held out to measure the result.
    """
    if len(prompts) < 2:
        raise LowrollError("A search needs at least two prompts: half of them are held out.")
    if Sampling(temperature=temperature).temperature == 0:
        raise LowrollError("A search measures sampling, so its temperature must be above 0.")
    device = kernel_device(device)
    space = _SearchSpace(model, precision, target, tensor_parallel)
    byte_limit = space.byte_limit(budget)
    tokens = len(prompts) * n * max_tokens
    logprob_bytes = 4 * tokens * read_config(model).get_text_config().vocab_size
    what = f"the distributions of {tokens:,} tokens"
    memory.require(logprob_bytes, what, "Lower --limit.", device)

    progress.begin("sampling", tokens)
    rollouts = Engine(model, device=device).generate(
        [*prompts[0::2], *prompts[1::2]],
        n=n,
        max_tokens=max_tokens,
        seed=seed,
        temperature=temperature,
        progress=progress.advance,
    )
    gc.collect()  # frees the engine, whose KV cache may fill a GPU
    held_out_start = len(prompts[0::2]) * n

    progress.begin("loading")
    mixed = MixedPrecisionModel(model, space.plans, "bf16", device=device)
    search_split = _Split(mixed, rollouts[:held_out_start], n, progress.advance)
    progress.begin("estimating", len(search_split.batches))
    costs = estimate_sensitivity(mixed, search_split.batches, space.candidates, progress.advance)

    options: dict[str, list[GroupOption]] = {group: [] for group in space.sizes}
    for group, sizes in space.sizes.items():
        for weight_set, nbytes in sizes.items():
            kl = 0.0 if weight_set == BASELINE else costs[group][weight_set].joint
            options[group].append(GroupOption(weight_set, nbytes, kl))
    frontier = Frontier(options)
    if byte_limit is None:
        assert budget.max_kl is not None
        progress.begin("choosing", _BISECTIONS + 2)
        chosen = _smallest_within_kl(frontier, search_split, budget.max_kl)
    else:
        chosen = frontier.within(byte_limit)
    del search_split  # frees its distributions before the other half's are computed

    progress.begin("measuring", len(_CURVE) + 3)
    held_out = _Split(mixed, rollouts[held_out_start:], n, progress.advance)
    return _compare(chosen, dict.fromkeys(mixed.groups, _DEFAULT), space, frontier, held_out)


def _smallest_within_kl(frontier: Frontier, split: _Split, max_kl: float) -> Assignment:
    """Bisect the bytes with real runs. The top of the KL's interval must meet the budget."""

    def kl_bound(nbytes: int) -> float:
        kl = split.kl(frontier.within(nbytes))
        return kl.high or kl.value

    low, high = frontier.min_bytes, frontier.max_bytes
    if kl_bound(low) <= max_kl:
        return frontier.within(low)
    if (floor := kl_bound(high)) > max_kl:
        quantized = "only the LM head" if split.head else "nothing"
        raise LowrollError(
            f"No plan has a KL of at most {max_kl:g}: with {quantized} quantized, rounding the KV "
            f"cache leaves up to {floor:.3g} (--max-kl {floor * 1.01:.3g})."
        )
    for _ in range(_BISECTIONS):
        # The first bytes gain the most, so the root of the bytes spent is what is bisected.
        root = (np.sqrt(low - frontier.min_bytes) + np.sqrt(high - frontier.min_bytes)) / 2
        middle = frontier.min_bytes + int(root**2)
        if kl_bound(middle) <= max_kl:
            high = middle
        else:
            low = middle
    return frontier.within(high)


def _compare(
    chosen: Assignment, default: Assignment, space: _SearchSpace, frontier: Frontier, split: _Split
) -> SearchResult:
    """Measure the chosen assignment beside the default, the usual rule and other sizes."""

    def point(assignment: Assignment) -> PlanPoint:
        return PlanPoint(space.plan_of(assignment).bytes_after, split.kl(assignment))

    plan = space.plan_of(chosen)
    last_layers = frontier.last_layers(plan.bytes_after - space.fixed_bytes)
    span = frontier.max_bytes - frontier.min_bytes
    return SearchResult(
        plan=plan,
        chosen=point(chosen),
        default=point(default),
        last_layers=point(last_layers),
        to_default=ratio_of_sums(split.kl_sums(chosen), split.kl_sums(default)),
        to_last_layers=ratio_of_sums(split.kl_sums(chosen), split.kl_sums(last_layers)),
        curve=[point(frontier.within(frontier.min_bytes + int(share * span))) for share in _CURVE],
        prompts=len(split.token_counts),
        tokens=int(split.token_counts.sum()),
    )
