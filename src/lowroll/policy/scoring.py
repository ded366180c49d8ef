"""Scoring rollouts with the policy (`lowroll.score`): the trainer's side of the mismatch."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from lowroll.errors import LowrollError
from lowroll.kernels import Backend
from lowroll.kernels.reference.sampling import truncation_mask
from lowroll.planning import unwrap_model
from lowroll.policy.exact import EngineForward
from lowroll.policy.exact.logprobs import candidate_logprobs
from lowroll.policy.replay import check_routes, replaying
from lowroll.rollout import Rollout, check_rollouts, suppress_tokens, suppressed_positions
from lowroll.utils.batching import token_batches

BATCH_TOKENS = 2048
"""The most padded tokens in one forward pass, unless one rollout has more."""


def score(policy: nn.Module, rollouts: Iterable[Rollout], *, replay: bool = False) -> list[Tensor]:
    """Return the policy's logprobs for each rollout's tokens: fp32 and differentiable.

    Each rollout's own temperature, top-k, top-p and `min_tokens` are applied, so these are
    comparable with `rollout.logprobs`. Both are 0 where its mask is false. The sampled token
    always stays among those kept: where the policy would just have cut it off, its logprob is
    small rather than -inf.

    With `replay`, each token goes to the experts that the rollout recorded, and the policy's own
    router weighs them.
    """
    # Each is a tensor of its own, which the caller may change in place.
    return [rows[:, 0].clone() for rows in score_candidates(policy, rollouts, replay=replay)]


def score_candidates(
    policy: nn.Module, rollouts: Iterable[Rollout], *, replay: bool = False, with_top: bool = False
) -> list[Tensor]:
    """Score as `score` does, but give each rollout's logprobs as [tokens, 1 + K].

    The first column is the sampled token's. `with_top` adds those of the rollout's
    `top_token_ids`, which then stay among the tokens kept too.
    """
    if not isinstance(policy, nn.Module):
        raise LowrollError(f"The policy must be a transformers model, not {type(policy).__name__}.")
    batches = list(rollout_batches(policy, rollouts))
    given = [rollout for batch in batches for rollout in batch]
    forwards = (module.forward for module in policy.modules())
    if exact := next((each for each in forwards if isinstance(each, EngineForward)), None):
        if replay:
            raise LowrollError("An exact policy routes as the engine does; it replays nothing.")
        batches = exact.in_step(batches)
    elif replay:
        check_routes(unwrap_model(policy), given)
    sampled: list[Tensor] = []
    for batch in batches:
        candidates = [_candidates(rollout, with_top) for rollout in batch]
        if exact:
            sampled += _exact_scores(policy, exact.backend, batch, candidates)
        else:
            sampled += map(_scores, _sampled_logits(policy, batch, replay), batch, candidates)
    return [_spread(rows, rollout.mask) for rollout, rows in zip(given, sampled, strict=True)]


def sampled_ids(rollout: Rollout) -> Tensor:
    """Return the tokens that were sampled, which are those under the rollout's mask."""
    return torch.tensor(rollout.token_ids, device="cpu")[rollout.mask]


def gather_sampled(logprobs: Tensor, rollout: Rollout) -> Tensor:
    """Pick the logprob of each sampled token out of [sampled tokens, V]."""
    return logprobs.gather(1, sampled_ids(rollout).to(logprobs.device)[:, None])[:, 0]


def rollout_batches(policy: nn.Module, rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    """Check rollouts, and group them in order into forward passes of moderate size."""
    vocab_sizes = (m.num_embeddings for m in policy.modules() if isinstance(m, nn.Embedding))
    checked = check_rollouts(rollouts, max(vocab_sizes, default=2**31))
    return token_batches(checked, lambda rollout: len(rollout.fed_ids), BATCH_TOKENS, padded=True)


def full_logprobs(policy: nn.Module, batch: list[Rollout]) -> Iterator[Tensor]:
    """Run one forward pass, and yield each rollout's logprobs [sampled tokens, V]."""
    for rollout, logits in zip(batch, _sampled_logits(policy, batch, replay=False), strict=True):
        yield _log_softmax(logits, rollout, _candidates(rollout, with_top=False))


def _candidates(rollout: Rollout, with_top: bool) -> Tensor:
    """List the tokens whose logprobs are wanted at each sampled position: [positions, 1 + K]."""
    sampled = sampled_ids(rollout)[:, None]
    if not with_top:
        return sampled
    assert rollout.top_token_ids is not None
    assert rollout.top_logprobs is not None
    # Where the engine had fewer than K tokens to choose from, the sampled one fills the row.
    is_real = rollout.top_logprobs[rollout.mask] > -torch.inf
    return torch.cat([sampled, rollout.top_token_ids[rollout.mask].where(is_real, sampled)], 1)


def _too_early(rollout: Rollout) -> Tensor:
    """Mark the sampled positions at which `min_tokens` kept a turn from ending."""
    return suppressed_positions(rollout)[rollout.mask]


def _spread(rows: Tensor, mask: Tensor) -> Tensor:
    """Put the rows where a mask is true, and zeros where it is false."""
    sources = (mask.cumsum(0) * mask).to(rows.device)
    return torch.cat([rows.new_zeros(1, rows.shape[1]), rows]).index_select(0, sources)


def _padded(policy: nn.Module, batch: list[Rollout]) -> tuple[Tensor, Tensor]:
    """Pad the tokens that were fed to [B, T], and mark those from whose logits one was sampled."""
    ids = [torch.tensor(rollout.fed_ids, device="cpu") for rollout in batch]
    marks = [pad(rollout.mask, (len(rollout.prompt_ids) - 1, 0)) for rollout in batch]
    device = next(policy.parameters()).device
    return pad_sequence(ids, True).to(device), pad_sequence(marks, True).to(device)


def _sampled_logits(policy: nn.Module, batch: list[Rollout], replay: bool) -> Iterator[Tensor]:
    """Run one forward pass, and yield each rollout's logits [sampled tokens, V]."""
    ids, selected = _padded(policy, batch)
    width = ids.shape[1]
    to_keep: int | Tensor = width + 1 - min(len(rollout.prompt_ids) for rollout in batch)
    columns = slice(-to_keep, None)
    if not all(rollout.mask.all() for rollout in batch):  # Tools may have written most tokens.
        columns = to_keep = selected.any(0).nonzero()[:, 0]  # type: ignore[assignment]
    context: Any = replaying(unwrap_model(policy), batch, width) if replay else nullcontext({})
    with context as routes:
        # Padding follows each sequence, so causality already hides it from every token that counts.
        logits = policy(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            use_cache=False,
            logits_to_keep=to_keep,
            **routes,
        ).logits
    if logits.shape[1] < width:  # Some models keep them all.
        selected = selected[:, columns]
    return (row[own.to(row.device)] for row, own in zip(logits, selected, strict=True))


def _log_softmax(logits: Tensor, rollout: Rollout, candidates: Tensor) -> Tensor:
    """Apply a rollout's sampling settings in torch, but let no candidate be cut off."""
    temperature, top_k, top_p = rollout.sampling.distribution
    logits = suppress_tokens(logits, _too_early(rollout), rollout.suppressed_ids)
    logits = logits.float() / temperature
    if top_k == 0 and top_p == 1:
        return logits.log_softmax(-1)
    tensor = partial(torch.tensor, device=logits.device)
    limits = tensor([top_k]), tensor([top_p], dtype=torch.float64)
    cut_off = truncation_mask(logits.detach(), *limits)
    cut_off.scatter_(1, candidates.to(logits.device), False)
    return logits.masked_fill(cut_off, -torch.inf).log_softmax(-1)


def _scores(logits: Tensor, rollout: Rollout, candidates: Tensor) -> Tensor:
    return _log_softmax(logits, rollout, candidates).gather(1, candidates.to(logits.device))


def _exact_scores(
    policy: nn.Module, backend: Backend, batch: list[Rollout], candidates: list[Tensor]
) -> list[Tensor]:
    """Run one forward pass of an exact policy, and return the logprobs of the candidates."""
    ids, selected = _padded(policy, batch)
    lengths = torch.tensor([[len(rollout.fed_ids)] for rollout in batch], device=ids.device)
    mask = torch.arange(ids.shape[1], device=ids.device) < lengths
    tokens = torch.cat(candidates).to(ids.device)
    counts = list(map(len, candidates))
    settings = [r.sampling for r, count in zip(batch, counts, strict=True) for _ in range(count)]
    early = {
        suppressed: torch.cat([_too_early(r) & (r.suppressed_ids == suppressed) for r in batch])
        for suppressed in {rollout.suppressed_ids for rollout in batch} - {()}
    }

    def logprobs(logits: Tensor, rows: slice) -> Tensor:
        for suppressed, marks in early.items():
            logits = suppress_tokens(logits, marks[rows], suppressed)
        return candidate_logprobs(backend, logits, tokens[rows], settings[rows])

    output = policy(input_ids=ids, attention_mask=mask, logits_at=selected, per_token=logprobs)
    if (dtype := output.logits.dtype) is not torch.float32:
        raise LowrollError(
            f"A wrapper rounds this exact policy's output to {dtype}. Under FSDP, leave "
            "output_dtype out of the root's MixedPrecisionPolicy."
        )
    return list(output.logits.split(counts))
