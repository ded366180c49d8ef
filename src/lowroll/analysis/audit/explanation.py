"""Where a format's mismatch comes from: which rounding, which tensors and which tokens."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lowroll.analysis import sensitivity
from lowroll.analysis.audit.results import Bucket, Explanation, GroupCost, Settings, WorstToken
from lowroll.analysis.mixed_precision import BASELINE, MixedPrecisionModel, ReferenceBatch
from lowroll.analysis.statistics import ratio_of_sums
from lowroll.compat import plan
from lowroll.planning import Plan
from lowroll.planning.plan_file import with_entries
from lowroll.rollout import Rollout
from lowroll.weights import CalibratedScales

_WHOLE, _WEIGHTS = "quantized", "quantized without activations"
_LAYER = re.compile(r"\.(\d+)\.")
_PROBABILITIES = (0, 0.01, 0.1, 0.5, 0.9, 0.99, 1)
_ABLATIONS, _WORST, _CONTEXT = 3, 10, 24


@dataclass(frozen=True)
class Subject:
    """A variant to explain: its name, its plan and its calibrated scales."""

    name: str
    plan: Plan
    scales: CalibratedScales | None


def explain(
    settings: Settings,
    subject: Subject,
    rollouts: list[Rollout],
    prompt_of: list[int],
    tokenizer: PreTrainedTokenizerBase,
    progress: Progress,
) -> Explanation:
    task = progress.add_task(f"{subject.name}: explaining", total=None)
    plain = [replace(entry, activations="none") for entry in subject.plan.entries]
    plans = {BASELINE: plan(settings.model, "bf16"), _WHOLE: subject.plan}
    plans |= (
        {_WEIGHTS: with_entries(subject.plan, plain)}
        if tuple(plain) != subject.plan.entries
        else {}
    )
    lab = MixedPrecisionModel(settings.model, plans, settings.kv_format, subject.scales)
    trials, advance = lab.trials(rollouts), partial(progress.advance, task)
    progress.update(task, total=4 + _ABLATIONS + 5)
    stages = _stages(lab, trials, advance)
    costs = sensitivity.estimate(lab, trials, [_WHOLE], partial(advance, 5 / len(trials)))
    estimates = {group: own[_WHOLE].alone for group, own in costs.items()}
    ablated = {}
    for group in sorted(estimates, key=estimates.__getitem__)[-_ABLATIONS:]:
        ablated[group] = float(lab.kl(trials, {group: _WHOLE}, kv_format="fp32").mean())
        advance()

    kl, lengths = stages["routing"], [len(rollout.token_ids) for rollout in rollouts]
    prompts, totals = (
        np.repeat(prompt_of, lengths),
        [0.0, *(float(x.mean()) for x in stages.values())],
    )
    positions = np.concatenate([np.arange(length) for length in lengths])
    tokens = torch.tensor([token for rollout in rollouts for token in rollout.token_ids])
    logprobs = torch.cat([trial.logprobs for trial in trials]).gather(1, tokens[:, None])[:, 0]
    edges = np.unique(np.linspace(0, max(lengths), 9).round())
    mean = ratio_of_sums(np.bincount(prompts, kl), np.bincount(prompts))
    assert mean
    return Explanation(
        variant=subject.name,
        full_kl=mean,
        sources=dict(zip(stages, np.diff(totals).tolist(), strict=True)),
        groups=[
            GroupCost(g, *_layer_and_kind(g), cost, costs[g][_WHOLE].joint, ablated.get(g))
            for g, cost in estimates.items()
        ],
        by_position=_buckets(positions, edges, kl),
        by_probability=_buckets(logprobs.exp().numpy(), np.array(_PROBABILITIES), kl),
        worst=_worst(rollouts, kl, logprobs, tokenizer),
    )


def _stages(
    lab: MixedPrecisionModel, trials: list[ReferenceBatch], advance: Callable[[], object]
) -> dict[str, Tensor]:
    """Each token's KL as one source after another is switched on. The last is the whole."""
    whole, stages = lab.everywhere(_WHOLE), dict[str, Tensor]()
    rounds_inputs, routes = _WEIGHTS in lab.sets, bool(trials[0].experts.numel())
    weights = lab.everywhere(_WEIGHTS) if rounds_inputs else whole
    for name, is_new, mix, kv_format, replay in (
        ("weights", True, weights, "fp32", True),
        ("activations", rounds_inputs, whole, "fp32", True),
        ("kv_cache", lab.kv_format != "fp32", whole, None, True),
        ("routing", routes, whole, None, False),
    ):
        before = next(reversed(stages.values()), torch.empty(0))
        stages[name] = lab.kl(trials, mix, kv_format=kv_format, replay=replay) if is_new else before
        advance()
    return stages


def _layer_and_kind(group: str) -> tuple[int, str]:
    found = _LAYER.search(group)
    return (int(found[1]), group[found.end() :]) if found else (0, group)


def _buckets(keys: np.ndarray, edges: np.ndarray, kl: Tensor) -> list[Bucket]:
    index = np.digitize(keys, edges[1:-1])
    return [
        Bucket(
            float(edges[i]),
            float(edges[i + 1]),
            int((index == i).sum()),
            float(kl.numpy()[index == i].mean()),
        )
        for i in np.unique(index)
    ]


def _worst(
    rollouts: list[Rollout], kl: Tensor, logprobs: Tensor, tokenizer: PreTrainedTokenizerBase
) -> list[WorstToken]:
    places = [(rollout, i) for rollout in rollouts for i in range(len(rollout.token_ids))]
    decode, worst = partial(tokenizer.decode, clean_up_tokenization_spaces=False), []
    for index in kl.topk(min(_WORST, len(kl))).indices.tolist():
        rollout, position = places[index]
        before = [*rollout.prompt_ids, *rollout.token_ids[:position]][-_CONTEXT:]
        token, probability = (
            decode(rollout.token_ids[position : position + 1]),
            logprobs[index].exp(),
        )
        worst.append(
            WorstToken(decode(before), token, position, float(probability), float(kl[index]))
        )
    return worst
