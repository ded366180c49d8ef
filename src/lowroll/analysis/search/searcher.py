"""A search from start to end: sample, estimate, choose, and measure on unseen prompts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from rich.progress import Progress

from lowroll.analysis import sensitivity
from lowroll.analysis.mixed_precision import BASELINE, Assignment, MixedPrecisionModel, groups_of
from lowroll.analysis.search.frontier import Frontier, Option
from lowroll.analysis.statistics import Estimate, ratio_of_sums
from lowroll.compat import plan, shapes
from lowroll.engine import Engine
from lowroll.engine.loading import is_quantized
from lowroll.errors import LowrollError
from lowroll.formats import E2M1, activations_for, format_name, scheme_for
from lowroll.planning import Plan, read_config
from lowroll.planning.plan_file import with_entries
from lowroll.rollout import Rollout, Sampling
from lowroll.utils import memory

_DEFAULT = "default"
_BISECTIONS = 6
_CURVE = (0.03, 0.15, 0.5)  # the plotted plans, as shares of the way from least to most bytes


@dataclass(frozen=True, kw_only=True)
class Budget:
    """One of these is given. `max_growth` multiplies the bytes of the format's default plan."""

    max_kl: float | None = None
    max_bytes: int | None = None
    max_growth: float | None = None


@dataclass(frozen=True)
class Point:
    """A plan's size, and its KL a token on the held-out prompts."""

    nbytes: int
    kl: Estimate

    def document(self) -> dict[str, Any]:
        return {
            "nbytes": self.nbytes,
            "kl": self.kl.document(),
        }


@dataclass(frozen=True, kw_only=True)
class Found:
    """The plan, and what it and some others measured on the held-out prompts.

    Attributes:
        plan: the result.
        chosen: its figures.
        default: those of the format's own plan.
        last_layers: those of keeping the last layers, at no fewer bytes.
        to_default: the paired ratio of the result's KL to the default's.
        to_last_layers: and to the other's.
        curve: the search's plans at other sizes.
        prompts: how many were held out.
        tokens: how many were sampled for them.
    """

    plan: Plan
    chosen: Point
    default: Point
    last_layers: Point
    to_default: Estimate | None
    to_last_layers: Estimate | None
    curve: list[Point]
    prompts: int
    tokens: int

    @property
    def prompts_needed(self) -> int | None:
        """About how many prompts in all would settle the comparisons, if these left one open."""
        ratios = filter(None, (self.to_default, self.to_last_layers))
        needs = [ratio.prompts_needed(self.prompts, 1) for ratio in ratios]
        return max((2 * held_out for held_out in needs if held_out), default=None)

    def document(self) -> dict[str, Any]:
        return {
            "chosen": self.chosen.document(),
            "default": self.default.document(),
            "last_layers": self.last_layers.document(),
            "to_default": self.to_default and self.to_default.document(),
            "to_last_layers": self.to_last_layers and self.to_last_layers.document(),
            "curve": [each.document() for each in self.curve],
            "prompts": self.prompts,
            "tokens": self.tokens,
            "prompts_needed": self.prompts_needed,
        }


class _Sample:
    """Rollouts of some prompts, `n` of each, and what each mix has measured on them."""

    def __init__(
        self,
        lab: MixedPrecisionModel,
        rollouts: list[Rollout],
        n: int,
        advance: Callable[[], object],
    ) -> None:
        self._lab, self._advance, self.trials = lab, advance, lab.trials(rollouts)
        lengths = [len(rollout.token_ids) for rollout in rollouts]
        self._prompt_of = np.repeat(np.arange(len(rollouts)) // n, lengths)
        self.tokens, self._known = np.bincount(self._prompt_of), dict[object, np.ndarray]()

    def sums(self, mix: Assignment) -> np.ndarray:
        """The KL of each prompt's tokens."""
        if (key := tuple(mix.items())) not in self._known:
            self._known[key] = np.bincount(self._prompt_of, self._lab.kl(self.trials, mix))
        self._advance()
        return self._known[key]

    def kl(self, mix: Assignment) -> Estimate:
        estimate = ratio_of_sums(self.sums(mix), self.tokens)
        assert estimate
        return estimate


def search(
    model: str,
    format: str,
    budget: Budget,
    prompts: list[list[int]],
    progress: Progress,
    *,
    n: int,
    max_tokens: int,
    seed: int,
    temperature: float = 1.0,
    activations: str | None = None,
    keep: list[str] | None = None,
    target: str | None = None,
    tensor_parallel: int = 1,
) -> Found:
    """The even prompts are searched on, and the odd ones held out."""
    if len(prompts) < 2:
        raise LowrollError("A search needs at least two prompts: half of them are held out.")
    if Sampling(temperature=temperature).temperature == 0:
        raise LowrollError("A search measures sampling, so its temperature must be above 0.")
    plans, allowed = _candidates(model, format, activations, keep, target, tensor_parallel)
    assemble, sizes = partial(_assembled, plans), _sizes(plans, allowed)
    fixed = plans[BASELINE].bytes_after - sum(own[BASELINE] for own in sizes.values())
    limit = budget.max_bytes
    if budget.max_growth is not None:
        limit = int(plans[_DEFAULT].bytes_after * budget.max_growth)
    if limit is not None and limit < (
        least := fixed + sum(min(own.values()) for own in sizes.values())
    ):
        raise LowrollError(
            f"No plan in {format} fits into {memory.format_bytes(limit)}. The smallest takes "
            f"{memory.format_bytes(least)} (--max-bytes {least})."
        )
    tokens, vocabulary = (
        len(prompts) * n * max_tokens,
        read_config(model).get_text_config().vocab_size,
    )
    memory.require(
        4 * tokens * vocabulary, f"the distributions of {tokens:,} tokens", "Lower --limit."
    )

    task = progress.add_task("sampling", total=tokens)
    ordered = [*prompts[0::2], *prompts[1::2]]
    options = {"n": n, "max_tokens": max_tokens, "seed": seed, "temperature": temperature}
    rollouts = Engine(model).generate(ordered, progress=partial(progress.advance, task), **options)  # type: ignore[arg-type]
    task, split = progress.add_task("estimating", total=None), len(prompts[0::2]) * n
    lab, advance = MixedPrecisionModel(model, plans, "bf16"), lambda: progress.advance(task)
    seen = _Sample(lab, rollouts[:split], n, advance)
    progress.update(task, total=len(seen.trials))
    costs = sensitivity.estimate(
        lab, seen.trials, [name for name in allowed if name != BASELINE], advance
    )
    frontier = Frontier(
        {
            group: [
                Option(name, size, 0.0 if name == BASELINE else costs[group][name].joint)
                for name, size in own.items()
            ]
            for group, own in sizes.items()
        }
    )
    if limit is None:
        assert budget.max_kl is not None
        task = progress.add_task("choosing", total=_BISECTIONS + 2)
        mix = _cheapest(frontier, seen, budget.max_kl)
        progress.update(task, total=1, completed=1)
    else:
        mix = frontier.within(limit - fixed)
    del seen

    task = progress.add_task("measuring", total=len(_CURVE) + 7)
    unseen = _Sample(lab, rollouts[split:], n, advance)
    result, default = assemble(mix), lab.everywhere(_DEFAULT)
    rival = frontier.last_layers(result.bytes_after - fixed)
    span = frontier.most - frontier.least
    others = [frontier.within(frontier.least + int(share * span)) for share in _CURVE]
    chosen, plain, last, *curve = (
        Point(assemble(each).bytes_after, unseen.kl(each))
        for each in (mix, default, rival, *others)
    )
    return Found(
        plan=result,
        chosen=chosen,
        default=plain,
        last_layers=last,
        to_default=ratio_of_sums(unseen.sums(mix), unseen.sums(default)),
        to_last_layers=ratio_of_sums(unseen.sums(mix), unseen.sums(rival)),
        curve=curve,
        prompts=len(unseen.tokens),
        tokens=int(unseen.tokens.sum()),
    )


def _candidates(
    model: str,
    format: str,
    activations: str | None,
    keep: list[str] | None,
    target: str | None,
    ranks: int,
) -> tuple[dict[str, Plan], dict[str, set[str]]]:
    """Each set of weights' plan; and for those to choose from, the groups that each may hold."""
    shapes.check_deployment(target, ranks)
    format, scheme, config = format_name(format), scheme_for(format), read_config(model)
    if scheme is None or activations == "static" or is_quantized(model, config):
        raise LowrollError(
            "A search needs an unquantized model, a quantized --format to start from, and "
            "activations that are not static."
        )
    make, targets = partial(plan, model, keep=keep), shapes.required_targets(target, ranks)
    plans = {_DEFAULT: make(format, activations=activations)}
    if scheme.element is E2M1:
        plans["searched"] = make(f"{scheme.name}_mse", activations=activations)
        # Servers are only known to load one quantized format beside BF16.
        if not targets:  # inputs that 4 bits leave alone stay so in 8
            inputs = activations_for(scheme, activations)
            plans["fp8"] = make("fp8_block", activations=inputs)
    plans[BASELINE], allowed = make("bf16"), {}
    for name in list(plans)[scheme.element is E2M1 :]:
        misfits = {
            m for each in shapes.misfits(plans[name], config, targets, ranks) for m in each.modules
        }
        groups = groups_of(plans[name]).items()
        fitting = (
            g for g, module in groups if g not in misfits and all(e.scheme for e in module.entries)
        )
        allowed[name] = set(dict(groups) if name == BASELINE else fitting)
    return plans, allowed


def _sizes(plans: dict[str, Plan], allowed: dict[str, set[str]]) -> dict[str, dict[str, int]]:
    """Each group's bytes in each set that it may take, the smallest first."""
    groups = {name: groups_of(plans[name]) for name in allowed}
    return {
        group: {
            name: sum(entry.bytes_after for entry in groups[name][group].entries)
            for name in allowed
            if group in allowed[name]
        }
        for group in groups[BASELINE]
    }


def _assembled(plans: dict[str, Plan], mix: Assignment) -> Plan:
    groups, exact = {name: groups_of(each) for name, each in plans.items()}, plans[BASELINE]
    chosen = {
        entry.name: replace(entry, reason=f"{entry.role.value}, by the search")
        for group, name in mix.items()
        for entry in groups[name][group].entries
    }
    return with_entries(exact, [chosen.get(entry.name, entry) for entry in exact.entries])


def _cheapest(frontier: Frontier, seen: _Sample, most: float) -> Assignment:
    """By bisection on real runs. The top of each one's interval must meet the budget."""

    def bound(nbytes: int) -> float:
        estimate = seen.kl(frontier.within(nbytes))
        return estimate.high or estimate.value

    low, high = frontier.least, frontier.most
    if bound(low) <= most:
        return frontier.within(low)
    if (floor := bound(high)) > most:
        raise LowrollError(
            f"No plan has a KL of at most {most:g}: with nothing quantized, rounding the KV cache "
            f"leaves up to {floor:.3g} (--max-kl {floor * 1.01:.3g})."
        )
    for _ in range(_BISECTIONS):
        # The first bytes gain the most, so they are cut finest.
        spent = (np.sqrt(low - frontier.least) + np.sqrt(high - frontier.least)) / 2
        middle = frontier.least + int(spent**2)
        low, high = (low, middle) if bound(middle) <= most else (middle, high)
    return frontier.within(high)
