"""Turning prompts and rollouts into requests, and refusing those that could never run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lowroll.chat import NO_OPTIONS, ChatOptions
from lowroll.engine.requests import SampleRequest
from lowroll.engine.sampler import SampleState, TopLogprobs, log_softmax, top_tokens
from lowroll.engine.text import Prompt, PromptTooLong, TextProcessor
from lowroll.kernels import Backend
from lowroll.rollout import (
    Rollout,
    Sampling,
    check_num_samples,
    check_rollouts,
    suppress_tokens,
    suppressed_positions,
)


@dataclass
class PromptLogprobs:
    """Each prompt token but the first: its logprob, its rank from 1, and the likeliest there."""

    logprobs: list[float] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)


@dataclass
class InputProcessor:
    """Builds the requests of an engine whose KV cache holds `kv_cache_tokens`."""

    text: TextProcessor
    backend: Backend
    kv_cache_tokens: int

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt with its sample."""
        return min(self.kv_cache_tokens, self.text.context_length)

    def generation_request(
        self,
        prompts: Iterable[Prompt],
        n: int,
        sampling: Sampling,
        first_index: int = 0,
        top_logprobs: int = 0,
        chat: ChatOptions = NO_OPTIONS,
        *,
        cache_salt: str | None = None,
        priority: int = 0,
        first_sample: int = 0,
    ) -> SampleRequest:
        """Build the request for `n` samples of each prompt. Prompts count from `first_index`.

        A prompt's samples count from `first_sample`, so a group can be drawn in parts.
        `top_logprobs` has the samples record that many tokens, even if their rollouts get none.
        `Sequence` describes `cache_salt` and `priority`.
        """
        check_num_samples(n)
        self.text.check_stops(sampling)
        new_sample = partial(
            SampleState,
            sampling=sampling,
            num_top=max(top_logprobs, sampling.top_logprobs),
            suppressed_ids=self.text.suppressed_ids(sampling),
            cache_salt=cache_salt or "",
            priority=priority,
        )
        samples = []
        for index, prompt in enumerate(prompts, start=first_index):
            what = f"Prompt {index}"
            ids = self.text.encode(prompt, sampling.max_tokens, what, chat, self.kv_cache_tokens)
            self._check_fits_cache(len(ids) + sampling.max_tokens, what)
            numbers = range(first_sample, first_sample + n)
            group = [new_sample(list(ids), len(ids) - 1, index=(index, i)) for i in numbers]
            group[0].forks = list(group[1:])
            samples += group
        return SampleRequest(samples=samples)

    def score_prompt(self, sample: SampleState, num_top: int) -> PromptLogprobs:
        """Ask for a prompt's logprobs. Its prefill fills them in, and so skips the prefix cache."""
        scores = PromptLogprobs()

        def record(positions: range, logits: Tensor) -> None:
            rows = log_softmax(self.backend, logits, [Sampling()])
            scores.top_logprobs += top_tokens(rows, num_top)
            tokens = sample.ids[positions.start + 1 : positions.stop + 1]
            logprobs = rows.gather(1, torch.tensor(tokens, device=rows.device)[:, None])
            scores.ranks += (1 + (rows > logprobs).sum(1)).tolist()
            scores.logprobs += logprobs[:, 0].tolist()

        sample.on_prompt_logits = record
        sample.logits_from = 0
        return scores

    def evaluation_request(self, rollouts: Iterable[Rollout]) -> tuple[SampleRequest, list[Tensor]]:
        """Build the request that scores rollouts, and the logprobs [tokens, V] that it fills in."""
        samples = []
        logprobs = []
        for index, rollout in enumerate(check_rollouts(rollouts, self.text.vocab_size)):
            num_prompt, num_sampled = len(rollout.prompt_ids), len(rollout.token_ids)
            self.text.check_length(num_prompt, num_sampled, f"Rollout {index}")
            self._check_fits_cache(num_prompt + num_sampled, f"Rollout {index}")
            logprobs.append(torch.empty(num_sampled, self.text.vocab_size, dtype=torch.float32))
            ids = rollout.fed_ids
            sampling = rollout.sampling
            sample = SampleState(ids, num_prompt - 1, index=(index, 0), sampling=sampling)
            sample.generates = False
            early = suppressed_positions(rollout)
            sample.on_prompt_logits = partial(self._write_logprobs, logprobs[-1], rollout, early)
            samples.append(sample)
        return SampleRequest(samples=samples), logprobs

    def _write_logprobs(
        self, out: Tensor, rollout: Rollout, early: Tensor, positions: range, logits: Tensor
    ) -> None:
        """Write the logprobs at these positions of a rollout into their rows of `out`.

        `early` marks the tokens that `min_tokens` held for.
        """
        start = positions.start + 1 - len(rollout.prompt_ids)
        rows = slice(start, start + len(logits))
        logits = suppress_tokens(logits, early[rows], rollout.suppressed_ids)
        out[rows] = log_softmax(self.backend, logits, [rollout.sampling])

    def check_fits(self, request: SampleRequest) -> None:
        """Refuse a request that was built for a larger KV cache, as it could never finish."""
        for sample in request.samples:
            new_tokens = sample.sampling.max_tokens if sample.generates else 0
            self._check_fits_cache(len(sample.ids) + new_tokens, f"Prompt {sample.index[0]}")

    def _check_fits_cache(self, tokens: int, what: str) -> None:
        if tokens > (limit := self.kv_cache_tokens):
            raise PromptTooLong(
                f"{what} is too long: with its sample it takes {tokens:,} tokens, and the KV cache "
                f"holds {limit:,}. Shorten it, lower max_tokens or raise kv_cache_tokens."
            )
