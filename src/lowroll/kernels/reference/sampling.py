"""Sampling: from logits to the distribution that is sampled, and to a token."""

import torch
from torch import Tensor


def truncation_mask(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Mark the tokens of [R, V] that top-k and top-p cut off.

    Top-k comes first (0 keeps all). Top-p then keeps the fewest of the most likely tokens that
    hold that share of what is left. Ties go to the lower index.
    """
    cut = torch.zeros_like(logits, dtype=torch.bool)
    if not ((top_k > 0) | (top_p < 1)).any():
        return cut
    ranked, order = logits.double().sort(dim=-1, descending=True, stable=True)
    rank = torch.arange(logits.shape[-1], device=logits.device)
    past_k = (top_k[:, None] > 0) & (rank >= top_k[:, None])
    mass = ranked.masked_fill(past_k, -torch.inf).softmax(-1)
    past_p = (top_p[:, None] < 1) & (mass.cumsum(-1) - mass >= top_p[:, None])
    return cut.scatter(-1, order, past_k | past_p)


def log_softmax(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    tempered = (logits - logits.amax(-1, keepdim=True)) / temperature[:, None]
    kept = tempered.masked_fill(truncation_mask(tempered, top_k, top_p), -torch.inf)
    return kept.double().log_softmax(-1).float()


def sample(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = logprobs.double().exp().cumsum(-1)
    targets = uniforms[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True)[:, 0]
    return tokens.clamp(max=logprobs.shape[1] - 1)
