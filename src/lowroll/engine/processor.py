"""Making requests for the loop out of what callers give, and refusing what could never run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lowroll.chat import NO_OPTIONS, ChatOptions
from lowroll.engine import sampler
from lowroll.engine.requests import SampleRequest
from lowroll.engine.sampler import Alternatives, Sample
from lowroll.engine.text import Prompt, PromptTooLong, TextProcessor
from lowroll.kernels import Backend
from lowroll.rollout import Rollout, Sampling, check_rollouts, check_samples


@dataclass
class PromptScores:
    """The model's own logprob for each token of a prompt but the first, and the alternatives."""

    logprobs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)


class InputProcessor:
    """`room` is how many tokens the KV cache holds."""

    def __init__(self, text: TextProcessor, backend: Backend, room: int) -> None:
        self.text, self._backend, self._room = text, backend, room

    @property
    def longest(self) -> int:
        """The most tokens in a prompt with its sample."""
        return min(self._room, self.text.context)

    def _check_room(self, tokens: int, what: str) -> None:
        if tokens > self._room:
            raise PromptTooLong(
                f"{what} is too long: with its sample it takes {tokens:,} tokens, and the KV cache "
                f"holds {self._room:,}. Shorten it, lower max_tokens or raise kv_cache_tokens."
            )

    def generation(
        self,
        prompts: Iterable[Prompt],
        n: int,
        sampling: Sampling,
        first: int = 0,
        top: int = 0,
        chat: ChatOptions = NO_OPTIONS,
    ) -> SampleRequest:
        """`first` is the index of the first prompt, and `top` the alternatives to note."""
        check_samples(n)
        if sampling.stop:
            self.text.require_tokenizer("A stop string")
        samples = []
        for index, prompt in enumerate(prompts, start=first):
            ids = self.text.encode(prompt, sampling.max_tokens, f"Prompt {index}", chat, self._room)
            self._check_room(len(ids) + sampling.max_tokens, f"Prompt {index}")
            leader, *forks = group = [
                Sample(list(ids), len(ids) - 1, index=(index, i), sampling=sampling, top=top)
                for i in range(n)
            ]
            leader.forks = list(forks)
            samples += group
        return SampleRequest(samples=samples)

    def score_prompt(self, leader: Sample) -> PromptScores:
        """They are filled in as the prompt is prefilled, so no cached prefix can serve it."""
        scores = PromptScores()

        def observe(positions: range, logits: Tensor) -> None:
            rows = sampler.log_softmax(self._backend, logits, [Sampling()] * len(logits))
            for position, row in zip(positions, rows, strict=True):
                scores.alternatives.append(sampler.likeliest(row, leader.top))
                scores.logprobs.append(float(row[leader.ids[position + 1]]))

        leader.observe, leader.logits_from = observe, 0
        return scores

    def evaluation(self, rollouts: Iterable[Rollout]) -> tuple[SampleRequest, list[Tensor]]:
        """The request, and for each rollout the logprobs [tokens, vocabulary] that it will fill."""
        samples, results = [], []
        for index, rollout in enumerate(check_rollouts(rollouts, self.text.vocabulary)):
            prompt, count = len(rollout.prompt_ids), len(rollout.token_ids)
            self.text.check_length(prompt, count, f"Rollout {index}")
            self._check_room(prompt + count, f"Rollout {index}")
            results.append(torch.empty(count, self.text.vocabulary, dtype=torch.float32))
            sample = Sample(
                rollout.fed_ids, prompt - 1, index=(index, 0), sampling=rollout.sampling
            )
            sample.draws, sample.observe = False, partial(self._fill, results[-1], rollout)
            samples.append(sample)
        return SampleRequest(samples=samples), results

    def _fill(self, rows: Tensor, rollout: Rollout, positions: range, logits: Tensor) -> None:
        first = positions.start + 1 - len(rollout.prompt_ids)
        settings = [rollout.sampling] * len(logits)
        rows[first : first + len(logits)] = sampler.log_softmax(self._backend, logits, settings)
