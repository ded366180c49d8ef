"""Drawing tokens, each sequence from a random stream of its own."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lowroll.engine.sequence import Sequence
from lowroll.kernels import Backend
from lowroll.rollout import Sampling


@dataclass(eq=False, kw_only=True)
class Sample(Sequence):
    """A sequence that is being generated.

    Attributes:
        index: its prompt's index, and its own among that prompt's samples.
        sampling: its settings.
        logprobs: one for each token drawn so far.
    """

    index: tuple[int, int]
    sampling: Sampling
    logprobs: list[float] = field(default_factory=list)

    @property
    def drawn(self) -> list[int]:
        return self.ids[len(self.ids) - len(self.logprobs) :]

    def uniform(self) -> float:
        """The random number for its next token: a function of seed, index and position alone."""
        counter = [len(self.logprobs), *self.index, 0]
        bits = np.random.Philox(key=int(self.sampling.seed), counter=counter).random_raw()
        return (int(bits) >> 11) * 2.0**-53


def log_softmax(backend: Backend, logits: Tensor, settings: list[Sampling]) -> Tensor:
    temperature, top_k, top_p = zip(*(sampling.distribution for sampling in settings), strict=True)
    return backend.log_softmax(
        logits,
        torch.tensor(temperature, dtype=torch.float32),
        torch.tensor(top_k, dtype=torch.int64),
        torch.tensor(top_p, dtype=torch.float64),
    )


def draw(backend: Backend, logits: Tensor, samples: list[Sample]) -> None:
    """Add a token and its logprob to each sample, from its row of `logits`."""
    logprobs = log_softmax(backend, logits, [sample.sampling for sample in samples])
    uniforms = torch.tensor([sample.uniform() for sample in samples], dtype=torch.float64)
    tokens = backend.sample(logprobs, uniforms).tolist()
    for row, (sample, token) in enumerate(zip(samples, tokens, strict=True)):
        if sample.sampling.temperature == 0:
            token = int(logits[row].argmax())
        sample.logits_from = len(sample.ids)
        sample.ids.append(token)
        sample.logprobs.append(float(logprobs[row, token]))
