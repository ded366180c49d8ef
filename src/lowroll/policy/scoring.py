"""Scoring rollouts with the policy (`lowroll.score`): the trainer's side of the mismatch."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lowroll.errors import LowrollError
from lowroll.kernels import Backend
from lowroll.kernels.reference.sampling import truncation_mask
from lowroll.planning import unwrap_model
from lowroll.policy.exact import EngineForward
from lowroll.policy.exact.logprobs import sampled_logprobs
from lowroll.policy.replay import check_routes, replaying
from lowroll.rollout import Rollout, check_rollouts
from lowroll.utils.batching import token_batches

BATCH_TOKENS = 2048
"""The most padded tokens in one forward pass, unless one rollout has more."""


def score(policy: nn.Module, rollouts: Iterable[Rollout], *, replay: bool = False) -> list[Tensor]:
    """Return the policy's logprobs for each rollout's sampled tokens: fp32 and differentiable.

    Each rollout's own temperature, top-k and top-p are applied, so these are comparable with
    `rollout.logprobs`. The sampled token always stays among those kept: where the policy would
    just have cut it off, its logprob is small rather than -inf.

    With `replay`, each token goes to the experts that the rollout recorded, and the policy's own
    router weighs them.
    """
    if not isinstance(policy, nn.Module):
        raise LowrollError(f"The policy must be a transformers model, not {type(policy).__name__}.")
    all_batches = list(rollout_batches(policy, rollouts))
    forwards = (module.forward for module in policy.modules())
    if exact := next((each for each in forwards if isinstance(each, EngineForward)), None):
        if replay:
            raise LowrollError("An exact policy routes as the engine does; it replays nothing.")
        batches = exact.in_step(all_batches)
        return [row for batch in batches for row in _exact_scores(policy, exact.backend, batch)]
    if replay:
        check_routes(unwrap_model(policy), [rollout for batch in all_batches for rollout in batch])
    return [
        gather_sampled(logprobs, rollout)
        for batch in all_batches
        for rollout, logprobs in zip(batch, full_logprobs(policy, batch, replay), strict=True)
    ]


def gather_sampled(logprobs: Tensor, rollout: Rollout) -> Tensor:
    """Pick the logprob of each sampled token out of [tokens, V]."""
    tokens = torch.tensor(rollout.token_ids, device=logprobs.device)
    return logprobs.gather(1, tokens[:, None])[:, 0]


def rollout_batches(policy: nn.Module, rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    """Check rollouts, and group them in order into forward passes of moderate size."""
    vocab_sizes = (m.num_embeddings for m in policy.modules() if isinstance(m, nn.Embedding))
    checked = check_rollouts(rollouts, max(vocab_sizes, default=2**31))
    return token_batches(checked, lambda rollout: len(rollout.fed_ids), BATCH_TOKENS, padded=True)


def _padded_ids(policy: nn.Module, batch: list[Rollout]) -> Tensor:
    rows = [torch.tensor(rollout.fed_ids, device="cpu") for rollout in batch]
    return pad_sequence(rows, batch_first=True).to(next(policy.parameters()).device)


def full_logprobs(
    policy: nn.Module, batch: list[Rollout], replay: bool = False
) -> Iterator[Tensor]:
    """Run one forward pass, and yield each rollout's logprobs [sampled tokens, V]."""
    ids = _padded_ids(policy, batch)
    width = ids.shape[1]
    context: Any = replaying(unwrap_model(policy), batch, width) if replay else nullcontext({})
    with context as routes:
        # Padding follows each sequence, so causality already hides it from every token that counts.
        logits = policy(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            use_cache=False,
            logits_to_keep=width + 1 - min(len(rollout.prompt_ids) for rollout in batch),
            **routes,
        ).logits
    skipped = width - logits.shape[1]
    for row, rollout in zip(logits, batch, strict=True):
        start = len(rollout.prompt_ids) - 1 - skipped
        yield _log_softmax(row[start : start + len(rollout.token_ids)], rollout)


def _log_softmax(logits: Tensor, rollout: Rollout) -> Tensor:
    """Apply a rollout's temperature, top-k and top-p in torch, but keep every sampled token."""
    temperature, top_k, top_p = rollout.sampling.distribution
    logits = logits.float() / temperature
    if top_k == 0 and top_p == 1:
        return logits.log_softmax(-1)
    tensor = partial(torch.tensor, device=logits.device)
    limits = tensor([top_k]), tensor([top_p], dtype=torch.float64)
    cut_off = truncation_mask(logits.detach(), *limits)
    cut_off.scatter_(1, tensor(rollout.token_ids)[:, None], False)
    return logits.masked_fill(cut_off, -torch.inf).log_softmax(-1)


def _exact_scores(policy: nn.Module, backend: Backend, batch: list[Rollout]) -> Iterator[Tensor]:
    """Run one forward pass of an exact policy, and yield each rollout's sampled logprobs."""
    ids = _padded_ids(policy, batch)
    spans = [(len(rollout.prompt_ids) - 1, len(rollout.fed_ids)) for rollout in batch]
    starts, ends = torch.tensor(spans, device=ids.device).T[..., None]
    columns = torch.arange(ids.shape[1], device=ids.device)
    tokens = torch.tensor([token for r in batch for token in r.token_ids], device=ids.device)
    settings = [rollout.sampling for rollout in batch for _ in rollout.token_ids]

    def logprobs(logits: Tensor, rows: slice) -> Tensor:
        return sampled_logprobs(backend, logits, tokens[rows], settings[rows])

    mask, selected = columns < ends, columns >= starts
    output = policy(input_ids=ids, attention_mask=mask, logits_at=selected, per_token=logprobs)
    if (dtype := output.logits.dtype) is not torch.float32:
        raise LowrollError(
            f"A wrapper rounds this exact policy's output to {dtype}. Under FSDP, leave "
            "output_dtype out of the root's MixedPrecisionPolicy."
        )
    # Each is a tensor of its own, which the caller may change in place.
    return (row.clone() for row in output.logits.split([len(r.token_ids) for r in batch]))
