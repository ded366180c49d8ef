"""The loop that serves every thread's requests in one batch."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator

import torch
from torch import Tensor

from lowroll.engine import sampler
from lowroll.engine.processor import InputProcessor
from lowroll.engine.requests import ControlRequest, EngineRequest, SampleRequest
from lowroll.engine.runner import ModelRunner
from lowroll.engine.sampler import Sample
from lowroll.engine.scheduler import Scheduler
from lowroll.engine.sequence import Chunk
from lowroll.engine.text import TextProcessor
from lowroll.errors import LowrollError, short_message
from lowroll.kernels import PAGE_SIZE
from lowroll.model import InferenceModel, ModelWeights
from lowroll.rollout import FinishReason, Rollout
from lowroll.sync import Receiver

_POLL_SECONDS = 0.02


class EngineCore:
    """The engine without its public face: one batch that serves every thread's requests.

    It has no thread of its own. Whoever waits for a request runs the steps, for everyone's
    requests. They begin in their order of arrival, so all that follows a control request waits
    for it.

    Attributes:
        processor: turns prompts into requests.
        receiver: takes weight updates.
        drawn_tokens: how many tokens have been sampled so far.
    """

    def __init__(
        self,
        model: InferenceModel,
        weights: ModelWeights,
        scheduler: Scheduler,
        text: TextProcessor,
    ) -> None:
        kernels = weights.kernels
        cache = scheduler.memory
        self.model = model
        self.weights = weights
        self.scheduler = scheduler
        self.text = text
        uses_graphs = (kernels.name, kernels.device.type) == ("triton", "cuda")
        self.runner = ModelRunner(model, cache, uses_graphs)
        self.processor = InputProcessor(text, kernels.base, cache.page_count * PAGE_SIZE)
        self.receiver = Receiver(weights, self._commit)
        self.drawn_tokens = 0
        self._arrivals: deque[EngineRequest] = deque()
        self._requests: dict[SampleRequest, None] = {}
        self._request_of: dict[Sample, SampleRequest] = {}
        self._stepping = threading.Lock()
        self._process = os.getpid()

    @property
    def is_idle(self) -> bool:
        return not (self._arrivals or self._requests)

    def submit(self, job: EngineRequest) -> None:
        if self._process != os.getpid():
            if self._stepping.locked():
                raise LowrollError(
                    "This process was forked while the engine was in a step, which cannot be "
                    "finished here. Start it with multiprocessing's spawn method."
                )
            self._process = os.getpid()
        self._arrivals.append(job)

    def steps(self, job: EngineRequest) -> Generator[None, None, None]:
        """Submit a job, and yield after each turn until it is done. Leaving early cancels it."""
        self.submit(job)
        try:
            done = False
            while not done:
                if not self.step():
                    job.done.wait(_POLL_SECONDS)
                done = job.done.is_set()
                yield
            if job.error:
                raise job.error
        finally:
            job.cancelled = True

    def complete(self, job: EngineRequest) -> None:
        for _ in self.steps(job):
            pass

    def _commit(self, swap: Callable[[], None], running: str) -> None:
        self.complete(ControlRequest(action=swap, running=running))

    def step(self) -> bool:
        """Take up new jobs and run one step, unless another thread is doing that."""
        if not self._stepping.acquire(blocking=False):
            return False
        try:
            for request in [request for request in self._requests if request.cancelled]:
                self._abort(request)
            self._take_arrivals()
            with torch.no_grad():
                if chunks := self.scheduler.schedule():
                    self._advance(chunks, self.runner(chunks))
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._stepping.release()
        return True

    def _take_arrivals(self) -> None:
        while self._arrivals:
            job = self._arrivals[0]
            waits = isinstance(job, ControlRequest) and job.running == "wait" and self._requests
            if waits and not job.cancelled:
                return
            self._arrivals.popleft()
            if job.cancelled or (isinstance(job, SampleRequest) and not job.samples):
                job.end()
            elif isinstance(job, ControlRequest):
                self._interrupt(job)
            elif isinstance(job, SampleRequest):
                self._requests[job] = None
                self._request_of |= dict.fromkeys(job.samples, job)
                self.scheduler.add(sample for sample in job.samples if sample.index[1] == 0)

    def _interrupt(self, interlude: ControlRequest) -> None:
        for request in list(self._requests) if interlude.running == "abort" else ():
            self._abort(request)
        self.scheduler.start_over()
        try:
            interlude.action()
        except Exception as error:  # it belongs to the thread that asked
            interlude.end(error)
        except BaseException as error:  # Ctrl-C belongs to this one
            interlude.end(LowrollError(f"The engine was interrupted: {short_message(error)}"))
            raise
        else:
            interlude.end()

    def _abort(self, request: SampleRequest) -> None:
        for sample in request.samples:
            if sample.rollout is None:
                self._finish(sample, "abort")
        self._report(request)

    def _fail(self, error: BaseException) -> None:
        # An interrupted step leaves pages that are listed as cached but were not written.
        self.scheduler.clear()
        for request in self._requests:
            request.end(LowrollError(f"A step of the engine failed: {short_message(error)}"))
        self._requests, self._request_of = {}, {}

    def _advance(self, chunks: list[Chunk], logits: Tensor) -> None:
        """Give each ready sample a token. A prompt's forks draw their first from its logits."""
        samples, rows, end = list[Sample](), [], 0
        touched: dict[SampleRequest, None] = {}
        for chunk in chunks:
            sample, wanted = chunk.sequence, chunk.wanted
            assert isinstance(sample, Sample)
            start, end = end, end + len(wanted)
            ready = sample.computed == len(sample.ids)
            if sample.observe and (known := wanted[: len(wanted) - (ready and sample.draws)]):
                sample.observe(known, logits[start : start + len(known)])
                sample.logits_from = known.stop
            if ready:
                touched[self._request_of[sample]] = None
            if ready and sample.draws:
                group = [sample, *self.scheduler.fork(sample)]
                samples += [each for each in group if isinstance(each, Sample)]
                rows += [end - 1] * len(group)
            elif ready:
                self._finish(sample, "length")

        size = self.scheduler.max_sequences
        for start in range(0, len(samples), size):
            part = slice(start, start + size)
            sampler.draw(self.weights.backend, logits[rows[part]], samples[part])
        self.drawn_tokens += len(samples)
        for sample in samples:
            self._request_of[sample].settled += 1
            if not sample.versions or sample.versions[-1][1] != self.receiver.version:
                sample.versions.append((len(sample.logprobs) - 1, self.receiver.version))
            if reason := self.text.finish_reason(sample.ids, sample.prompt_length, sample.sampling):
                self._finish(sample, reason)
        for request in touched:
            self._report(request)

    def _finish(self, sample: Sample, reason: FinishReason) -> None:
        request, drawn = self._request_of.pop(sample), sample.drawn
        sample.rollout = Rollout(
            prompt_ids=sample.ids[: sample.prompt_length],
            token_ids=drawn,
            logprobs=torch.tensor(sample.logprobs, dtype=torch.float32),
            text=self.text.decode(sample.ids, sample.prompt_length, sample.sampling),
            finish_reason=reason,
            experts=None if reason == "abort" else self.scheduler.memory.experts(sample),
            version=sample.versions[0][1] if drawn else self.receiver.version,
            later_versions=tuple(sample.versions[1:]),
            sampling=sample.sampling,
        )
        self.scheduler.finish(sample)
        request.settled += sample.sampling.max_tokens - len(drawn)
        request.finished.append(sample)

    def _report(self, request: SampleRequest) -> None:
        if len(request.finished) < len(request.samples):
            request.notify()
        else:
            del self._requests[request]
            request.end()
