"""Sampling tokens, each sequence from a random stream of its own."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lowroll.engine.runner import check_logits
from lowroll.engine.sequence import Sequence
from lowroll.kernels import Backend
from lowroll.rollout import Rollout, Sampling, suppress_tokens

_DRAWN_TOGETHER = 32  # starting a generator takes longer than all their random numbers


@dataclass(frozen=True, slots=True)
class TopLogprobs:
    """The likeliest tokens at one position (int32) and their logprobs (fp32), best first.

    Where too few tokens can be sampled, both end in padding: token 0 at -inf. Iterating gives each
    token with its logprob, without the padding.
    """

    token_ids: np.ndarray
    logprobs: np.ndarray

    def __iter__(self) -> Iterator[tuple[int, float]]:
        possible = self.logprobs > -np.inf
        return zip(self.token_ids[possible].tolist(), self.logprobs[possible].tolist(), strict=True)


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
        suppressed_ids: the tokens that cannot be among its first `min_tokens`.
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
    suppressed_ids: tuple[int, ...] = ()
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

    def top_tensors(self) -> tuple[Tensor | None, Tensor | None]:
        """Return its rollout's `top_token_ids` and `top_logprobs`."""
        if not (count := self.sampling.top_logprobs):
            return None, None
        token_ids = np.array([top.token_ids[:count] for top in self.top_logprobs], np.int32)
        values = np.array([top.logprobs[:count] for top in self.top_logprobs], np.float32)
        return torch.from_numpy(token_ids).view(-1, count), torch.from_numpy(values).view(-1, count)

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


def top_tokens(logprobs: Tensor, count: int) -> list[TopLogprobs]:
    """Find the `count` likeliest tokens in each row of logprobs [R, V]."""
    values, tokens = (each.cpu().numpy() for each in logprobs.topk(min(count, logprobs.shape[1])))
    padding = (0, 0), (0, count - values.shape[1])
    tokens = np.pad(np.where(values > -np.inf, tokens, 0).astype(np.int32), padding)
    return list(map(TopLogprobs, tokens, np.pad(values, padding, constant_values=-np.inf)))


def _suppress_stops(logits: Tensor, samples: list[SampleState]) -> Tensor:
    """Rule out the tokens that would end a sample before its `min_tokens`, in that sample's row."""
    ruled_out = [
        sample.suppressed_ids if len(sample.logprobs) < sample.sampling.min_tokens else ()
        for sample in samples
    ]
    for token_ids in filter(None, set(ruled_out)):
        rows = torch.tensor([each == token_ids for each in ruled_out], device="cpu")
        logits = suppress_tokens(logits, rows, token_ids)
    return logits


def _record_top_tokens(logprobs: Tensor, samples: list[SampleState]) -> None:
    """Give the likeliest tokens of its row to each sample that asks for them."""
    # Ties may fall otherwise for another count, so each count is found apart.
    for count in {sample.num_top for sample in samples} - {0}:
        for sample, top in zip(samples, top_tokens(logprobs, count), strict=True):
            if sample.num_top == count:
                sample.top_logprobs.append(top)


def sample_tokens(
    backend: Backend, logits: Tensor, rows: list[int], samples: list[SampleState]
) -> None:
    """Append a token and its logprob to each sample, from its row of a step's `logits`."""
    # The device is still running the step while the host draws these.
    uniforms = _send([sample.uniform() for sample in samples], torch.float64, logits.device)
    if rows != list(range(len(logits))):
        logits = logits.index_select(0, _send(rows, torch.int64, logits.device))
    check_logits(logits)
    logits = _suppress_stops(logits, samples)
    logprobs = log_softmax(backend, logits, [sample.sampling for sample in samples])
    tokens = backend.sample(logprobs, uniforms)
    if any(greedy := [sample.sampling.temperature == 0 for sample in samples]):
        tokens = torch.where(_send(greedy, torch.bool, logits.device), logits.argmax(1), tokens)
    token_logprobs = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    _record_top_tokens(logprobs, samples)
    for row, (sample, token) in enumerate(zip(samples, tokens.tolist(), strict=True)):
        sample.logits_from = len(sample.ids)
        sample.ids.append(token)
        sample.logprobs.append(token_logprobs[row])
