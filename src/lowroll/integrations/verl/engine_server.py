"""The Ray actor that holds a lowroll engine, with the methods that verl calls on a server."""

import asyncio
import itertools
import os
import threading
from contextlib import suppress
from typing import Any

from verl.workers.rollout.replica import TokenOutput

from lowroll.engine import Engine
from lowroll.engine.engine import core_of
from lowroll.engine.requests import ControlRequest, EngineRequest
from lowroll.errors import LowrollError
from lowroll.integrations.verl.settings import Settings, log_plan
from lowroll.rollout import Sampling, make_sampling
from lowroll.sync import ReceiverState, frames

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "stop", "ignore_eos")
_NEUTRAL = {"repetition_penalty": 1.0}


class EngineServer:
    """An engine that samples on a thread of its own, and takes updates in pieces.

    Args:
        model: the checkpoint that training starts from.
        config: verl's `RolloutConfig`.
        replica_rank: its number among the replicas.
        gpu: the GPU that it shares with one of verl's workers, or None for the CPU.
    """

    def __init__(self, model: str, config: Any, replica_rank: int, gpu: str | None) -> None:
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        settings = Settings.read(config)
        options = {"device": "cpu" if gpu is None else "cuda", "max_sequences": config.max_num_seqs}
        options |= {"keep": settings.keep, "activations": settings.activations}
        engine = Engine(model, settings.format, **options | settings.engine)
        if replica_rank == 0:
            log_plan(engine.plan, "lowroll")
        self._core = core_of(engine)
        self._core.share_device()  # a GPU looks idle while verl's actor is offloaded
        self._config = config
        self._seed = (config.seed << 32) + replica_rank
        self._request_numbers = itertools.count()
        self._global_steps: int | None = None
        self._pieces: asyncio.Queue[bytes | None] = asyncio.Queue(2)
        self._is_admitting = asyncio.Event()
        self._is_admitting.set()
        self._is_rejecting = False
        self._has_work = threading.Event()
        threading.Thread(target=self._run_steps, daemon=True).start()

    def _run_steps(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while not self._core.is_idle:
                with suppress(Exception):  # which the step has handed to its requests
                    self._core.step()

    async def _run(self, request: EngineRequest) -> None:
        """Have the engine's thread serve a request, and wait for its end."""
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def notify() -> None:
            if request.done.is_set():
                loop.call_soon_threadsafe(ended.set)

        request.notify = notify
        self._core.submit(request)
        self._has_work.set()
        try:
            await ended.wait()
        finally:
            request.cancelled = True
        if request.error:
            raise request.error

    # Sampling.

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], **media: Any
    ) -> TokenOutput:
        """Sample one continuation. One that is aborted has the tokens that it had so far."""
        if given := [name for name, value in media.items() if value]:
            raise LowrollError(f"lowroll's engine takes only text, and was given {given[0]}.")
        params = dict(sampling_params)
        gives_logprobs = params.pop("logprobs", False)
        scores_prompt = params.pop("prompt_logprobs", None) is not None
        sampling = self._sampling(len(prompt_ids), params)
        while not (self._is_admitting.is_set() or self._is_rejecting):
            await self._is_admitting.wait()
        extra_fields: dict[str, Any] = {"global_steps": self._global_steps}
        if self._is_rejecting:
            return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=extra_fields)

        processor = self._core.processor
        request = processor.generation_request(
            [list(prompt_ids)], 1, sampling, next(self._request_numbers)
        )
        (sample,) = request.samples
        scores = processor.score_prompt(sample, sample.num_top) if scores_prompt else None
        await self._run(request)
        if scores:  # as verl's own servers give them, with a last row for no token
            extra_fields["prompt_logprobs"] = [[each] for each in (*scores.logprobs, 0.0)]
        rollout = sample.result
        return TokenOutput(
            token_ids=rollout.token_ids,
            log_probs=rollout.logprobs.tolist() if gives_logprobs else None,
            stop_reason="aborted" if rollout.finish_reason == "abort" else "completed",
            extra_fields=extra_fields,
        )

    def _sampling(self, prompt_length: int, params: dict[str, Any]) -> Sampling:
        """Translate verl's sampling parameters, and refuse those that the engine cannot follow."""
        config = self._config
        budget = config.prompt_length + config.response_length - prompt_length
        max_tokens = params.pop("max_new_tokens", min(config.response_length, budget))
        max_tokens = params.pop("max_tokens", max_tokens)
        room = min(self._core.processor.max_model_len, config.max_model_len or 2**31)
        for key, value in params.items():
            if key not in _SAMPLING_KEYS and value != _NEUTRAL.get(key):
                raise LowrollError(f"lowroll's engine cannot sample with {key}={value!r}.")
        settings = {"stop": None, "ignore_eos": config.ignore_eos}
        settings |= {key: params[key] for key in _SAMPLING_KEYS if key in params}
        settings["top_k"] = max(params.get("top_k", 0), 0)  # verl's -1 means all tokens
        max_tokens = max(1, min(max_tokens, room - prompt_length))
        return make_sampling(max_tokens=max_tokens, seed=self._seed, **settings)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """End the running requests, and hold new ones back or reject them until resumed."""
        self._is_admitting.clear()
        self._is_rejecting = reject_request
        await self._run(ControlRequest(action=lambda: None, running="abort"))

    async def resume_generation(self) -> None:
        self._is_rejecting = False
        self._is_admitting.set()

    # Updates.

    async def receiver_state(self) -> ReceiverState:
        return self._core.receiver.state

    async def plan_document(self) -> bytes:
        return self._core.receiver.plan_document

    async def receive(self, global_steps: int | None) -> int:
        """Take an update from the pieces that `push` brings, and return the new version."""
        loop = asyncio.get_running_loop()
        pieces = self._pieces

        def next_piece() -> bytes | None:
            return asyncio.run_coroutine_threadsafe(pieces.get(), loop).result()

        read = frames.read_from(iter(next_piece, None))
        try:
            version = await asyncio.to_thread(self._core.receiver.receive, read)
        finally:
            self._pieces = asyncio.Queue(2)
        self._core.receiver.trim()  # frees the replaced weights, as the actor needs that memory
        self._global_steps = global_steps
        return version

    async def push(self, piece: bytes | None) -> None:
        """Add a piece to the update that is being received. None says that it broke off."""
        await self._pieces.put(piece)
