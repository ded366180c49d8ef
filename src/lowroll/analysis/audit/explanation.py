"""The causes of a format's mismatch: which rounding, which tensors and which tokens."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lowroll.analysis.audit.checkpoint import AuditedCheckpoint
from lowroll.analysis.audit.results import AuditSettings, Bucket, Explanation, GroupCost, WorstToken
from lowroll.analysis.audit.variant_run import CommonRollouts, VariantRun
from lowroll.analysis.mixed_precision import BASELINE, MixedPrecisionModel, ReferenceBatch
from lowroll.analysis.sensitivity import estimate_sensitivity
from lowroll.analysis.statistics import token_mean
from lowroll.compat import plan
from lowroll.planning.plan_file import with_entries
from lowroll.rollout import Rollout
from lowroll.utils.progress import Advance, Progress

# The names of the weight sets beside BASELINE.
_QUANTIZED = "quantized"
_WEIGHT_ONLY = "quantized without activations"

_LAYER_INDEX = re.compile(r"\.(\d+)\.")
_PROBABILITY_EDGES = np.array([0, 0.01, 0.1, 0.5, 0.9, 0.99, 1])
_SOURCES = 4
_ABLATIONS = 3
_WORST_TOKENS = 10
_CONTEXT_TOKENS = 24


def explain(
    settings: AuditSettings,
    run: VariantRun,
    common: CommonRollouts,
    tokenizer: PreTrainedTokenizerBase,
    progress: Progress,
    checkpoint: AuditedCheckpoint | None = None,
) -> Explanation:
    """Take a variant's KL on the common tokens apart by source, by group and by token.

    `checkpoint` is the one that the variant holds as it is stored, if it does.
    """
    progress.begin(f"{run.variant.name}: loading to explain")
    plans = {BASELINE: plan(settings.source, "bf16"), _QUANTIZED: run.plan}
    if any(entry.activations != "none" for entry in run.plan.entries):
        entries = [replace(entry, activations="none") for entry in run.plan.entries]
        plans[_WEIGHT_ONLY] = with_entries(run.plan, entries)
    scales = run.calibration.scales if run.calibration else None
    kv_format, location = settings.kv_format, None
    if checkpoint:
        kv_format, scales, location = checkpoint.kv_format, checkpoint.scales, checkpoint.location
    mixed = MixedPrecisionModel(
        settings.source, plans, kv_format, scales, settings.device, location
    )
    batches = mixed.reference_batches(common.rollouts)

    progress.begin(f"{run.variant.name}: explaining", _SOURCES + len(batches) + _ABLATIONS)
    kl, sources = _kl_by_source(mixed, batches, progress.advance)
    groups = _group_costs(mixed, batches, progress.advance)

    prompt_indices = np.repeat(common.prompt_indices, common.lengths)
    positions = np.concatenate([np.arange(length) for length in common.lengths])
    position_edges = np.unique(np.linspace(0, max(common.lengths), 9).round())
    tokens = torch.tensor([token for rollout in common.rollouts for token in rollout.token_ids])
    distributions = torch.cat([batch.logprobs for batch in batches])
    logprobs = distributions.gather(1, tokens[:, None].to(distributions.device))[:, 0].cpu()
    return Explanation(
        variant=run.variant.name,
        full_kl=token_mean(np.bincount(prompt_indices, kl), np.bincount(prompt_indices)),
        sources=sources,
        groups=groups,
        by_position=_buckets(positions, position_edges, kl),
        by_probability=_buckets(logprobs.exp().numpy(), _PROBABILITY_EDGES, kl),
        worst=_worst_tokens(common.rollouts, kl, logprobs, tokenizer),
    )


def _kl_by_source(
    mixed: MixedPrecisionModel, batches: list[ReferenceBatch], advance: Advance
) -> tuple[Tensor, dict[str, float]]:
    """Switch on one source after another. Return each token's final KL, and what each one added."""
    has_activations = _WEIGHT_ONLY in mixed.weight_sets
    quantized = mixed.uniform(_QUANTIZED)
    weight_only = mixed.uniform(_WEIGHT_ONLY) if has_activations else quantized
    kl = torch.zeros(1)
    added = {}
    for source, is_present, assignment, kv_format, replay in (
        ("weights", True, weight_only, "fp32", True),
        ("activations", has_activations, quantized, "fp32", True),
        ("kv_cache", mixed.kv_format != "fp32", quantized, None, True),
        ("routing", batches[0].experts.numel() > 0, quantized, None, False),
    ):
        before = float(kl.mean())
        if is_present:
            kl = mixed.kl(batches, assignment, kv_format=kv_format, replay=replay)
        added[source] = float(kl.mean()) - before
        advance(1)
    return kl, added


def _group_costs(
    mixed: MixedPrecisionModel, batches: list[ReferenceBatch], advance: Advance
) -> list[GroupCost]:
    """Estimate every group's KL, and measure that of the costliest by quantizing each alone."""
    estimates = estimate_sensitivity(mixed, batches, [_QUANTIZED], advance)
    costs = {group: own[_QUANTIZED] for group, own in estimates.items()}
    ablated = {}
    for group in sorted(costs, key=lambda group: costs[group].alone)[-_ABLATIONS:]:
        ablated[group] = float(mixed.kl(batches, {group: _QUANTIZED}, kv_format="fp32").mean())
        advance(1)
    return [
        GroupCost(group, *_layer_and_kind(group), cost.alone, cost.joint, ablated.get(group))
        for group, cost in costs.items()
    ]


def _layer_and_kind(group: str) -> tuple[int, str]:
    """Split a name such as `model.layers.3.mlp.experts` into 3 and `mlp.experts`."""
    match = _LAYER_INDEX.search(group)
    return (int(match[1]), group[match.end() :]) if match else (0, group)


def _buckets(keys: np.ndarray, edges: np.ndarray, kl: Tensor) -> list[Bucket]:
    """Average the KL of the tokens whose keys lie between each two edges, if there are any."""
    indices = np.digitize(keys, edges[1:-1])
    buckets = []
    for i in np.unique(indices):
        own = kl.numpy()[indices == i]
        buckets.append(Bucket(float(edges[i]), float(edges[i + 1]), len(own), float(own.mean())))
    return buckets


def _worst_tokens(
    rollouts: list[Rollout], kl: Tensor, logprobs: Tensor, tokenizer: PreTrainedTokenizerBase
) -> list[WorstToken]:
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    positions = [(rollout, i) for rollout in rollouts for i in range(len(rollout.token_ids))]
    worst = []
    for index in kl.topk(min(_WORST_TOKENS, len(kl))).indices.tolist():
        rollout, position = positions[index]
        context = decode([*rollout.prompt_ids, *rollout.token_ids[:position]][-_CONTEXT_TOKENS:])
        token = decode([rollout.token_ids[position]])
        probability = float(logprobs[index].exp())
        worst.append(WorstToken(context, token, position, probability, float(kl[index])))
    return worst
