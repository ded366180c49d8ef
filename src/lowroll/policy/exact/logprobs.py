"""The logprobs of sampled tokens with the engine's bits, and their gradient."""

from functools import partial

import torch
from torch import Tensor

from lowroll.engine.sampler import log_softmax
from lowroll.kernels import Backend
from lowroll.policy.exact.ste import with_gradients
from lowroll.rollout import Sampling


def candidate_logprobs(
    backend: Backend, logits: Tensor, tokens: Tensor, settings: list[Sampling]
) -> Tensor:
    """Return the logprobs of `tokens` [rows, K], under each row's temperature, top-k and top-p.

    A token that those cut off, since the weights have moved, is added to the ones that they keep.
    """
    if not settings:
        return logits.gather(1, tokens)
    temperatures = [sampling.distribution[0] for sampling in settings]
    arguments = backend, tokens, settings, logits.new_tensor(temperatures)[:, None]
    return with_gradients(partial(_values, *arguments), partial(_gradients, *arguments), logits)


def _distribution(
    backend: Backend, tokens: Tensor, settings: list[Sampling], temperatures: Tensor, logits: Tensor
) -> Tensor:
    """Compute logprobs [rows, V] by the engine's kernel, or in torch where a token is cut off."""
    logprobs = log_softmax(backend, logits, settings)
    if (lost := (logprobs.gather(1, tokens) == -torch.inf).any(1)).any():
        cut_off = (logprobs[lost] == -torch.inf).scatter_(1, tokens[lost], False)
        scaled = logits[lost] / temperatures[lost]
        logprobs[lost] = scaled.masked_fill_(cut_off, -torch.inf).log_softmax(1)
    return logprobs


def _values(
    backend: Backend, tokens: Tensor, settings: list[Sampling], temperatures: Tensor, logits: Tensor
) -> Tensor:
    return _distribution(backend, tokens, settings, temperatures, logits).gather(1, tokens)


def _gradients(
    backend: Backend,
    tokens: Tensor,
    settings: list[Sampling],
    temperatures: Tensor,
    dy: Tensor,
    logits: Tensor,
) -> list[Tensor]:
    """Compute dy × (one-hot − probabilities) / temperature, in the memory of the logprobs."""
    factors = dy / temperatures
    probabilities = _distribution(backend, tokens, settings, temperatures, logits).exp_()
    first, others = tokens[:, :1], tokens[:, 1:]
    own, rest = factors[:, :1], factors[:, 1:]
    probability = probabilities.gather(1, first)
    at_first = own * (1 - probability) - rest.sum(1, keepdim=True) * probability
    gradients = probabilities.mul_(-factors.sum(1, keepdim=True)).scatter_(1, first, at_first)
    # The first token is often among the others, so a GPU must not add both in one step.
    return [gradients.scatter_add_(1, others, rest)]
