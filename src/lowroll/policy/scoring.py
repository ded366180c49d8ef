"""`lowroll.score`: the trainer's side of the mismatch."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lowroll.engine.sampler import log_softmax
from lowroll.errors import LowrollError
from lowroll.kernels import Backend
from lowroll.kernels.reference.sampling import truncation
from lowroll.planning import unwrap_model
from lowroll.policy.exact import ExactForward
from lowroll.policy.exact.ste import straight_through
from lowroll.policy.replay import check_routes, replaying
from lowroll.rollout import Rollout, check_rollouts
from lowroll.utils.batching import token_batches

BATCH_TOKENS = 2048
"""The most padded tokens in one forward pass, unless one rollout has more."""


def score(policy: nn.Module, rollouts: Iterable[Rollout], *, replay: bool = False) -> list[Tensor]:
    """The policy's logprobs for each rollout's sampled tokens: fp32 and differentiable.

    Each rollout's own temperature, top-k and top-p are applied, so these are comparable with
    `rollout.logprobs`. The sampled token always stays among those kept: where the policy would
    just have cut it off, its logprob is small rather than -inf.

    With `replay`, each token goes to the experts that the rollout recorded, and the policy's own
    router weighs them.
    """
    if not isinstance(policy, nn.Module):
        raise LowrollError(f"The policy must be a transformers model, not {type(policy).__name__}.")
    groups = list(batches(policy, rollouts))
    if exact := _exact_forward(policy):
        if replay:
            raise LowrollError("An exact policy routes as the engine does; it replays nothing.")
        return [each for batch in groups for each in _exactly(policy, exact.backend, batch)]
    if replay:
        check_routes(unwrap_model(policy), [rollout for batch in groups for rollout in batch])
    return [
        sampled(logprobs, rollout)
        for batch in groups
        for rollout, logprobs in zip(batch, distributions(policy, batch, replay), strict=True)
    ]


def _exact_forward(policy: nn.Module) -> ExactForward | None:
    forwards = (module.forward for module in policy.modules())
    return next((forward for forward in forwards if isinstance(forward, ExactForward)), None)


def sampled(logprobs: Tensor, rollout: Rollout) -> Tensor:
    """From [tokens, V], the logprob of each token that was sampled."""
    tokens = torch.tensor(rollout.token_ids, device=logprobs.device)
    return logprobs.gather(1, tokens[:, None])[:, 0]


def batches(policy: nn.Module, rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    """The rollouts in order, in groups that make a forward pass of moderate size."""
    sizes = (m.num_embeddings for m in policy.modules() if isinstance(m, nn.Embedding))
    checked = check_rollouts(rollouts, max(sizes, default=2**31))
    return token_batches(checked, lambda rollout: len(rollout.fed_ids), BATCH_TOKENS, padded=True)


def _padded_ids(policy: nn.Module, batch: list[Rollout]) -> Tensor:
    ids = pad_sequence(
        [torch.tensor(rollout.fed_ids, device="cpu") for rollout in batch], batch_first=True
    )
    return ids.to(next(policy.parameters()).device)


def distributions(
    policy: nn.Module, batch: list[Rollout], replay: bool = False
) -> Iterator[Tensor]:
    """One forward pass; then for each rollout, the logprobs [tokens, V] that it was drawn from."""
    ids = _padded_ids(policy, batch)
    width = ids.shape[1]
    with ExitStack() as stack:
        routes = (
            stack.enter_context(replaying(unwrap_model(policy), batch, width)) if replay else {}
        )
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
        first = len(rollout.prompt_ids) - 1 - skipped
        yield _distribution(row[first : first + len(rollout.token_ids)], rollout)


def _distribution(logits: Tensor, rollout: Rollout, cut: Tensor | None = None) -> Tensor:
    temperature, top_k, top_p = rollout.sampling.distribution
    tempered, device = logits.float() / temperature, logits.device
    if (top_k, top_p) == (0, 1):
        return tempered.log_softmax(-1)
    if cut is None:
        cut = truncation(
            tempered.detach(),
            torch.tensor([top_k], device=device),
            torch.tensor([top_p], dtype=torch.float64, device=device),
        )
    cut[torch.arange(len(cut), device=device), torch.tensor(rollout.token_ids, device=device)] = (
        False
    )
    return tempered.masked_fill(cut, -torch.inf).log_softmax(-1)


def _exactly(policy: nn.Module, backend: Backend, batch: list[Rollout]) -> Iterator[Tensor]:
    ids = _padded_ids(policy, batch)
    spans = [(len(rollout.prompt_ids) - 1, len(rollout.fed_ids)) for rollout in batch]
    starts, ends = torch.tensor(spans, device=ids.device).T[..., None]
    columns = torch.arange(ids.shape[1], device=ids.device)
    logits = policy(
        input_ids=ids, attention_mask=columns < ends, logits_at=columns >= starts
    ).logits
    for rows, rollout in zip(logits.split([len(r.token_ids) for r in batch]), batch, strict=True):
        twin = partial(_plainly, backend, rollout)
        yield straight_through(partial(_as_the_engine, backend, rollout), twin, rows)


def _as_the_engine(backend: Backend, rollout: Rollout, logits: Tensor) -> Tensor:
    chosen = sampled(log_softmax(backend, logits, [rollout.sampling] * len(logits)), rollout)
    if (cut_off := chosen == -torch.inf).any():  # the weights have moved since it was sampled
        return torch.where(cut_off, _plainly(backend, rollout, logits), chosen)
    return chosen


def _plainly(backend: Backend, rollout: Rollout, logits: Tensor) -> Tensor:
    """The same in torch, over the tokens that the engine's kernel keeps."""
    cut = log_softmax(backend, logits.detach(), [rollout.sampling] * len(logits)) == -torch.inf
    return sampled(_distribution(logits, rollout, cut), rollout)
