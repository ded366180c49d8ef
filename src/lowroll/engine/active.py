"""The requests that are under way: from a step's logits to their tokens, and to their rollouts."""

import torch
from torch import Tensor

from lowroll.engine.requests import SampleRequest
from lowroll.engine.runner import check_logits
from lowroll.engine.sampler import SampleState, sample_tokens
from lowroll.engine.scheduler import Scheduler
from lowroll.engine.sequence import Chunk
from lowroll.engine.text import TextProcessor
from lowroll.errors import LowrollError, short_message
from lowroll.kernels import Backend
from lowroll.rollout import FinishReason, Rollout
from lowroll.sync import Receiver


class ActiveRequests:
    """The requests whose samples are with a scheduler. Only the thread in a step changes them.

    Attributes:
        requests: all of them, as an ordered set.
    """

    def __init__(
        self, scheduler: Scheduler, backend: Backend, text: TextProcessor, receiver: Receiver
    ) -> None:
        self.requests: dict[SampleRequest, None] = {}
        self._request_of: dict[SampleState, SampleRequest] = {}
        self._scheduler = scheduler
        self._backend = backend
        self._text = text
        self._receiver = receiver

    def add(self, request: SampleRequest) -> None:
        """Hand a request's samples to the scheduler."""
        self.requests[request] = None
        self._request_of |= dict.fromkeys(request.samples, request)
        # A prompt's other samples are forked from its first, after the prefill.
        forks = {fork for sample in request.samples for fork in sample.forks}
        self._scheduler.add(sample for sample in request.samples if sample not in forks)

    def abort(self, request: SampleRequest) -> None:
        """End a request, with the tokens that its unfinished samples have so far."""
        for sample in request.samples:
            if sample.rollout is None:
                self._finish(sample, "abort")
        self._notify(request)

    def fail_all(self, error: BaseException) -> None:
        """End every running request with the error of a step."""
        # An interrupted step leaves pages that are listed as cached but were not written.
        self._scheduler.clear()
        for request in self.requests:
            request.end(LowrollError(f"A step of the engine failed: {short_message(error)}"))
        self.requests.clear()
        self._request_of.clear()

    def process_logits(self, chunks: list[Chunk], logits: Tensor) -> int:
        """Hand out a step's logits: those within a prompt to be scored, and its last to be sampled.

        A prompt's forks start here, and sample their first token from the same row. Returns the
        number of tokens that were sampled.
        """
        samples: list[SampleState] = []
        rows = []
        updated: dict[SampleRequest, None] = {}
        end = 0
        for chunk in chunks:
            sample = chunk.sequence
            positions = chunk.logits_positions
            assert isinstance(sample, SampleState)
            start, end = end, end + len(positions)
            is_computed = sample.num_computed_tokens == len(sample.ids)
            needs_token = is_computed and sample.generates
            if sample.on_prompt_logits:
                scored = positions[:-1] if needs_token else positions
                if scored:
                    check_logits(logits[start : start + len(scored)])
                    sample.on_prompt_logits(scored, logits[start : start + len(scored)])
                    sample.logits_from = scored.stop
            if is_computed:
                updated[self._request_of[sample]] = None
            if needs_token:
                group = [sample, *self._scheduler.fork(sample)]
                samples += [each for each in group if isinstance(each, SampleState)]
                rows += [end - 1] * len(group)
            elif is_computed:
                self._finish(sample, "length")
        self._sample(samples, logits, rows)
        for request in updated:
            self._notify(request)
        return len(samples)

    def _sample(self, samples: list[SampleState], logits: Tensor, rows: list[int]) -> None:
        """Give each sample a token from its row of the logits, and finish those that stop."""
        # Forks may outnumber a step's sequences, so they are sampled in batches of that size.
        for start in range(0, len(samples), self._scheduler.max_sequences):
            batch = slice(start, start + self._scheduler.max_sequences)
            sample_tokens(self._backend, logits, rows[batch], samples[batch])
        for sample in samples:
            self._request_of[sample].num_tokens_done += 1
            if not sample.versions or sample.versions[-1][1] != self._receiver.version:
                sample.versions.append((len(sample.logprobs) - 1, self._receiver.version))
            if reason := self._text.finish_reason(
                sample.ids, sample.prompt_length, sample.sampling
            ):
                self._finish(sample, reason)

    def _finish(self, sample: SampleState, reason: FinishReason) -> None:
        """Turn a sample into its rollout, and release its pages."""
        request = self._request_of.pop(sample)
        top_token_ids, top_logprobs = sample.top_tensors()
        sample.rollout = Rollout(
            prompt_ids=sample.ids[: sample.prompt_length],
            token_ids=sample.ids[sample.prompt_length :],
            logprobs=torch.tensor(sample.logprobs, dtype=torch.float32),
            text=self._text.decode(sample.ids, sample.prompt_length, sample.sampling),
            finish_reason=reason,
            experts=None if reason == "abort" else self._scheduler.kv_cache.routed_experts(sample),
            version=sample.versions[0][1] if sample.versions else self._receiver.version,
            later_versions=tuple(sample.versions[1:]),
            sampling=sample.sampling,
            top_token_ids=top_token_ids,
            top_logprobs=top_logprobs,
            suppressed_ids=sample.suppressed_ids,
        )
        self._scheduler.finish(sample)
        request.num_tokens_done += sample.sampling.max_tokens - len(sample.logprobs)
        request.finished.append(sample)

    def _notify(self, request: SampleRequest) -> None:
        """Tell a request of new output, and end it if all its samples have finished."""
        if len(request.finished) < len(request.samples):
            request.notify()
        else:
            del self.requests[request]
            request.end()
