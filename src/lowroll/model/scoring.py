"""`lowroll.score`: the trainer's side of the mismatch, on a stock transformers model."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lowroll.errors import LowrollError
from lowroll.kernels.reference.sampling import truncation
from lowroll.rollout import Rollout, check_rollouts

_BATCH_TOKENS = 2048


def score(policy: nn.Module, rollouts: Iterable[Rollout]) -> list[Tensor]:
    """The policy's logprobs for each rollout's sampled tokens: fp32 and differentiable.

    Each rollout's own temperature, top-k and top-p are applied, so these are comparable with
    `rollout.logprobs`. The sampled token always stays among those kept: where the policy would
    just have cut it off, its logprob is small rather than -inf.
    """
    if not isinstance(policy, nn.Module):
        raise LowrollError(f"The policy must be a transformers model, not {type(policy).__name__}.")
    return [
        sampled(logprobs, rollout)
        for batch in batches(policy, rollouts)
        for rollout, logprobs in zip(batch, distributions(policy, batch), strict=True)
    ]


def sampled(logprobs: Tensor, rollout: Rollout) -> Tensor:
    """From [tokens, V], the logprob of each token that was sampled."""
    tokens = torch.tensor(rollout.token_ids, device=logprobs.device)
    return logprobs.gather(1, tokens[:, None])[:, 0]


def batches(policy: nn.Module, rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    """The rollouts in order, in groups that make a forward pass of moderate size."""
    sizes = (m.num_embeddings for m in policy.modules() if isinstance(m, nn.Embedding))
    batch: list[Rollout] = []
    longest = 0
    for rollout in check_rollouts(rollouts, max(sizes, default=2**31)):
        length = len(rollout.fed_ids)
        if batch and max(longest, length) * (len(batch) + 1) > _BATCH_TOKENS:
            yield batch
            batch, longest = [], 0
        batch.append(rollout)
        longest = max(longest, length)
    if batch:
        yield batch


def distributions(policy: nn.Module, batch: list[Rollout]) -> Iterator[Tensor]:
    """One forward pass; then for each rollout, the logprobs [tokens, V] that it was drawn from."""
    device = next(policy.parameters()).device
    rows = [torch.tensor(rollout.fed_ids, device=device) for rollout in batch]
    ids = pad_sequence(rows, batch_first=True)
    width = ids.shape[1]
    # Padding follows each sequence, so causality already hides it from every token that counts.
    logits = policy(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        use_cache=False,
        logits_to_keep=width + 1 - min(len(rollout.prompt_ids) for rollout in batch),
    ).logits
    skipped = width - logits.shape[1]
    for row, rollout in zip(logits, batch, strict=True):
        first = len(rollout.prompt_ids) - 1 - skipped
        yield _distribution(row[first : first + len(rollout.token_ids)], rollout)


def _distribution(logits: Tensor, rollout: Rollout) -> Tensor:
    temperature, top_k, top_p = rollout.sampling.distribution
    tempered, device = logits.float() / temperature, logits.device
    cut = truncation(
        tempered.detach(),
        torch.tensor([top_k], device=device),
        torch.tensor([top_p], dtype=torch.float64, device=device),
    )
    cut[torch.arange(len(cut)), rollout.token_ids] = False
    return tempered.masked_fill(cut, -torch.inf).log_softmax(-1)
