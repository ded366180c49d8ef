"""Sampling tokens, each sequence from a random stream of its own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lowroll.engine.runner import check_logits
from lowroll.engine.sequence import Sequence
from lowroll.kernels import Backend
from lowroll.rollout import Rollout, Sampling

_DRAWN_TOGETHER = 32  # starting a generator takes longer than all their random numbers

TopLogprobs = list[tuple[int, float]]
"""The likeliest tokens at one position with their logprobs, best first."""


@dataclass(eq=False, kw_only=True)
class SampleState(Sequence):
    """A sequence that is being generated, or only scored.

    Its lists only grow, `logprobs` last, so another thread may read as many tokens as that holds.

    Attributes:
        index: its prompt's index, and its own among that prompt's samples.
        sampling: its sampling parameters.
        generates: whether tokens are to follow the prompt.
        on_prompt_logits: is given the positions and the logits that are needed but not sampled.
        num_top: how many of the likeliest tokens to record at each position.
        prompt_length: how many of `ids` it began with.
        logprobs: one for each token sampled so far.
        top_logprobs: the likeliest tokens at each of those, if any are to be recorded.
        versions: the first sampled token of each version of the weights, and that version.
        rollout: the result, once it has ended.
    """

    index: tuple[int, int]
    sampling: Sampling
    generates: bool = True
    on_prompt_logits: Callable[[range, Tensor], None] | None = None
    num_top: int = 0
    prompt_length: int = field(init=False)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    versions: list[tuple[int, int]] = field(default_factory=list)
    rollout: Rollout | None = None
    _drawn: tuple[int, list[int]] = field(default=(-1, []), init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.ids)

    @property
    def result(self) -> Rollout:
        """The rollout of a sample that is known to have ended."""
        assert self.rollout
        return self.rollout

    def uniform(self) -> float:
        """Return the next token's random number, a function of seed, index and position alone."""
        run, offset = divmod(len(self.logprobs), _DRAWN_TOGETHER)
        if self._drawn[0] != run:
            counter = [run * _DRAWN_TOGETHER, *self.index, 0]
            stream = np.random.Philox(key=int(self.sampling.seed), counter=counter)
            # Each count gives four numbers, of which a position takes the first.
            self._drawn = run, stream.random_raw(4 * _DRAWN_TOGETHER)[::4].tolist()
        return (self._drawn[1][offset] >> 11) * 2.0**-53


def _send(values: Iterable[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put some numbers on a device, without waiting for the work that it has queued."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def log_softmax(backend: Backend, logits: Tensor, settings: list[Sampling]) -> Tensor:
    """Turn logits [R, V] into logprobs after temperature, top-k and top-p.

    `settings` has one item for each row, or one for all.
    """
    rows = [sampling.distribution for sampling in settings] * (len(logits) // len(settings))
    temperature, top_k, top_p = zip(*rows, strict=True)
    return backend.log_softmax(
        logits,
        _send(temperature, torch.float32, logits.device),
        _send(top_k, torch.int64, logits.device),
        _send(top_p, torch.float64, logits.device),
    )


def top_tokens(logprobs: Tensor, count: int) -> TopLogprobs:
    """List the likeliest tokens of one distribution, without any that top-k or top-p cut off."""
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    pairs = zip(tokens.tolist(), values.tolist(), strict=True)
    return [(token, logprob) for token, logprob in pairs if logprob > -torch.inf]


def sample_tokens(
    backend: Backend, logits: Tensor, rows: list[int], samples: list[SampleState]
) -> None:
    """Append a token and its logprob to each sample, from its row of a step's `logits`."""
    # The device is still running the step while the host draws these.
    uniforms = _send([sample.uniform() for sample in samples], torch.float64, logits.device)
    if rows != list(range(len(logits))):
        logits = logits.index_select(0, _send(rows, torch.int64, logits.device))
    check_logits(logits)
    logprobs = log_softmax(backend, logits, [sample.sampling for sample in samples])
    tokens = backend.sample(logprobs, uniforms)
    if any(greedy := [sample.sampling.temperature == 0 for sample in samples]):
        tokens = torch.where(_send(greedy, torch.bool, logits.device), logits.argmax(1), tokens)
    token_logprobs = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    for row, (sample, token) in enumerate(zip(samples, tokens.tolist(), strict=True)):
        if sample.num_top:
            sample.top_logprobs.append(top_tokens(logprobs[row], sample.num_top))
        sample.logits_from = len(sample.ids)
        sample.ids.append(token)
        sample.logprobs.append(token_logprobs[row])
