"""The engine's loop, which takes up requests and runs steps, and its pauses and its sleep."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from functools import partial

import torch

from lowroll.engine.active import ActiveRequests
from lowroll.engine.budget import MemoryBudget
from lowroll.engine.cache import KVCache
from lowroll.engine.processor import InputProcessor
from lowroll.engine.requests import ControlRequest, EngineRequest, SampleRequest
from lowroll.engine.runner import ModelRunner
from lowroll.engine.sampler import SampleState
from lowroll.engine.scheduler import Scheduler
from lowroll.engine.text import TextProcessor
from lowroll.errors import LowrollError, check_choice, short_message
from lowroll.kernels import PAGE_SIZE
from lowroll.model import InferenceModel, ModelWeights
from lowroll.rollout import RUNNING_MODES
from lowroll.sync import Receiver
from lowroll.utils import memory

_POLL_SECONDS = 0.02
# On the CPU a recurrent state takes memory once used. So until some prompt extends an ending, only
# this many are kept beside those of running sequences.
_SINGLE_TURN_STATES = 8
_STEP_REMEDY = "Lower max_batch_tokens, max_sequences or kv_cache_tokens."
_WAKE_REMEDY = "The engine is still asleep. Free memory on its device, or lower kv_cache_tokens."

ASLEEP = "The engine is asleep. Call engine.wake() first."


class EngineCore:
    """The engine's step loop, which serves every thread's requests in one continuous batch.

    It has no thread of its own. Whoever waits for a request runs the steps, for everyone's
    requests. They begin in their order of arrival, so all that follows a control request waits
    for it.

    Attributes:
        processor: turns prompts into requests.
        receiver: takes weight updates.
        num_sampled_tokens: how many tokens have been sampled so far.
        is_asleep: whether it has given up its device's memory, and so refuses to sample.
        is_paused: whether it holds every sample back until `resume`.
    """

    def __init__(
        self,
        model: InferenceModel,
        weights: ModelWeights,
        budget: MemoryBudget,
        kv_cache: KVCache,
        text: TextProcessor,
    ) -> None:
        self.model = model
        self.weights = weights
        self.text = text
        self._budget = budget
        self.is_asleep = False
        self.is_paused = False
        self.receiver = Receiver(weights, self._commit)
        self._use_cache(kv_cache)
        weights.on_move = self.clear_graphs
        self.num_sampled_tokens = 0
        self._input_queue: deque[EngineRequest] = deque()
        self._held: deque[SampleRequest] = deque()  # what has come in during a pause
        self._dropped: deque[SampleState] = deque()
        self._step_lock = threading.Lock()
        self._pid = os.getpid()

    def _use_cache(self, kv_cache: KVCache) -> None:
        """Build all that depends on the KV cache's size or on its addresses."""
        model, budget = self.model, self._budget
        use_graphs = self.weights.kernels.name == "triton" and model.device.type != "cpu"
        self.runner = ModelRunner(model, kv_cache, use_graphs)
        self.scheduler = Scheduler(kv_cache, budget.max_batch_tokens, budget.max_sequences)
        if kv_cache.device == memory.HOST:
            self.scheduler.state_pool.max_evictable = _SINGLE_TURN_STATES
        self.processor = InputProcessor(self.text, model.backend, kv_cache.num_pages * PAGE_SIZE)
        self._active = ActiveRequests(self.scheduler, model.backend, self.text, self.receiver)

    @property
    def is_idle(self) -> bool:
        """Whether a step would find nothing to do. In a pause, requests may still be waiting."""
        if self._step_lock.locked():  # a request may be on its way from one queue to the next
            return False
        if self.is_paused:
            frozen = list(self._active.requests) + list(self._held)
            return not (self._input_queue or any(request.cancelled for request in frozen))
        return not (self._input_queue or self._active.requests or self._held)

    def submit(self, request: EngineRequest) -> None:
        """Queue a request for the next step. Any thread may call this."""
        if self._pid != os.getpid() and self._step_lock.locked():
            raise LowrollError(
                "This process was forked while the engine was in a step, which cannot be "
                "finished here. Start it with multiprocessing's spawn method."
            )
        self._pid = os.getpid()
        self._input_queue.append(request)

    def max_open_episodes(self, tokens_each: int) -> int:
        """Count the episodes of this length that can be under way with none computed again.

        That holds if `drop_ending` is told of each episode that has ended.
        """
        return self.scheduler.max_open_episodes(tokens_each)

    @property
    def max_remote_episodes(self) -> int | None:
        """The most episodes for a client that cannot call `drop_ending`, or None for any number.

        Half of a recurrent model's states are left to episodes that have ended, as the states of
        those are evicted no sooner than any other.
        """
        return self.scheduler.kv_cache.num_states // 2 or None

    def drop_ending(self, sample: SampleState) -> None:
        """Say that no prompt will extend a finished sample, so that it is evicted first.

        Any thread may call this.
        """
        self._dropped.append(sample)

    def steps(self, request: EngineRequest) -> Generator[None, None, None]:
        """Submit a request, and yield after each step until it is done. Closing this cancels it."""
        self.submit(request)
        try:
            done = False
            while not done:
                if not self.step():
                    request.done.wait(_POLL_SECONDS)
                done = request.done.is_set()
                yield
            if request.error:
                raise request.error
        finally:
            request.cancelled = True

    def run(self, request: EngineRequest) -> None:
        """Submit a request, and step until it is done."""
        for _ in self.steps(request):
            pass

    def _commit(self, swap: Callable[[], None], running: str) -> None:
        """Swap in staged weights between two steps."""
        self.run(ControlRequest(action=swap, running=running))
        if self.is_asleep:
            memory.release(self.model.device)  # what quantizing took

    def pause(self, mode: str = "abort", clear_cache: bool = True) -> None:
        """Stop sampling until `resume`. New requests wait, and updates of the weights still land.

        Args:
            mode: what becomes of earlier requests: `wait` lets them finish first, `abort` ends
                them, and `keep` freezes them.
            clear_cache: whether to drop all that is cached, so that frozen samples are recomputed.
        """
        check_choice("mode", mode, RUNNING_MODES)
        action = partial(setattr, self, "is_paused", True)
        self.run(ControlRequest(action=action, running=mode, clears_cache=clear_cache))

    def resume(self) -> None:
        """End a pause. A loop that went to rest as the engine was idle has to be woken."""
        action = partial(setattr, self, "is_paused", False)
        self.run(ControlRequest(action=action, running="keep", clears_cache=False))

    def sleep(self) -> None:
        """Give up the device's memory, once any update and the earlier requests have ended."""
        with self.receiver.weights_lock:
            if not self.is_asleep:
                self.run(ControlRequest(action=self._fall_asleep))

    def wake(self) -> None:
        """Take the device's memory again, once any update has ended."""
        with self.receiver.weights_lock:
            if self.is_asleep:
                self.run(ControlRequest(action=self._wake_up))

    def _fall_asleep(self) -> None:
        """Offload the weights first, so that the engine goes on serving if that fails."""
        if self._active.requests:
            raise LowrollError("The engine cannot sleep while a pause keeps samples. Resume first.")
        self.clear_graphs()
        with memory.translate_out_of_memory("moving the weights to the host", "Free some of it."):
            self.weights.offload()
        self.is_asleep = True
        self.weights.trim()
        self.scheduler.kv_cache.free()
        memory.release(self.model.device)

    def _wake_up(self) -> None:
        """Allocate a KV cache for what is free now, and restore the weights; or do neither."""
        memory.release(self.model.device)
        stats = self.scheduler.stats
        offloaded = self.weights.nbytes if self.weights.location != self.weights.device else 0
        try:
            with memory.translate_out_of_memory("waking", _WAKE_REMEDY):
                self._use_cache(self._budget.allocate_cache(offloaded, remedy=_WAKE_REMEDY))
                self.weights.restore()
            self.is_asleep = False
        finally:
            self.scheduler.stats = stats
            if self.is_asleep:
                self.scheduler.kv_cache.free()
                memory.release(self.model.device)

    def share_device(self) -> None:
        """Shrink a default KV cache to leave room for a trainer. No request may be running."""
        self.clear_graphs()
        self.scheduler.kv_cache.free()
        memory.release(self.model.device)
        self._use_cache(self._budget.allocate_cache(shared=True))

    def clear_graphs(self) -> None:
        """Drop any CUDA graphs. Call this between steps."""
        if self.runner.graphs:
            self.runner.graphs.clear()

    def step(self) -> bool:
        """Take up new requests and run one step.

        Return False if the caller should rest before the next: another thread is running a step,
        or the engine is paused.
        """
        if not self._step_lock.acquire(blocking=False):
            return False
        try:
            for request in [request for request in self._active.requests if request.cancelled]:
                self._active.abort(request)
            while self._dropped:
                self.scheduler.prefix_cache.drop_ending(self._dropped.popleft())
            self._process_input_queue()
            if self.is_paused:
                return False
            with torch.no_grad(), memory.translate_out_of_memory("running a step", _STEP_REMEDY):
                if chunks := self.scheduler.schedule():
                    logits = self.runner.run(chunks)
                    self.num_sampled_tokens += self._active.process_logits(chunks, logits)
        except BaseException as error:
            self._active.fail_all(error)
            raise
        finally:
            self._step_lock.release()
        return True

    def _process_input_queue(self) -> None:
        """Start queued requests in order, up to a control request that has to wait."""
        for held in [held for held in self._held if held.cancelled]:
            self._held.remove(held)
            held.end()
        while self._input_queue:
            request = self._input_queue[0]
            waits = isinstance(request, ControlRequest) and request.running == "wait"
            if waits and self._active.requests and not (request.cancelled or self.is_paused):
                return
            self._input_queue.popleft()
            if request.cancelled or (isinstance(request, SampleRequest) and not request.samples):
                request.end()
            elif isinstance(request, ControlRequest):
                self._run_control(request)
            elif isinstance(request, SampleRequest):
                self._held.append(request)
            while self._held and not self.is_paused:
                self._start(self._held.popleft())

    def _start(self, request: SampleRequest) -> None:
        """Hand a request's samples to the scheduler, or end it with why they cannot run."""
        try:
            if self.is_asleep:
                raise LowrollError(ASLEEP)
            self.processor.check_fits(request)
        except LowrollError as error:
            request.end(error)
        else:
            self._active.add(request)

    def _run_control(self, control: ControlRequest) -> None:
        """Run a control request's action, and hand any error to its caller."""
        if control.running == "abort":
            for request in list(self._active.requests):
                self._active.abort(request)
        if control.clears_cache:
            self.scheduler.preempt_all()
        try:
            control.action()
        except Exception as error:  # it belongs to the thread that asked
            control.end(error)
        except BaseException as error:  # Ctrl-C belongs to this one
            control.end(LowrollError(f"The engine was interrupted: {short_message(error)}"))
            raise
        else:
            control.end()
