"""The course of each episode, and the loop that advances them all."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from lowroll.conversation import Conversation
from lowroll.episodes.admission import Admission
from lowroll.episodes.environments import Message
from lowroll.episodes.limits import Limits
from lowroll.episodes.openings import Opener, Opening
from lowroll.episodes.samplers import TurnSampler
from lowroll.episodes.tasks import Task, TaskGroup, Worker, wait
from lowroll.episodes.transcript import Transcript
from lowroll.errors import LowrollError
from lowroll.rollout import FinishReason, Rollout, Sampling
from lowroll.utils.progress import Advance


def turn_seed(seed: int, sample_index: int, turn: int) -> int:
    """Derive the seed of a turn that is sampled alone. The engine adds the prompt's index."""
    sequence = np.random.SeedSequence(int(seed), spawn_key=(sample_index, turn))
    return int(sequence.generate_state(1, np.uint64)[0]) >> 1


@dataclass(kw_only=True)
class EpisodeRunner:
    """One call of `run_episodes`, whose arguments these are.

    Attributes:
        rollouts: the episodes that have ended, by their index in the result.
        failures: why each that ended with `error` did so.
    """

    sampler: TurnSampler
    opener: Opener
    n: int
    sampling: Sampling
    limits: Limits
    first_prompt_index: int
    progress: Advance
    finished: Callable[[int, Rollout], object] | None
    rollouts: dict[int, Rollout] = field(default_factory=dict, init=False)
    failures: dict[int, str] = field(default_factory=dict, init=False)
    _tasks: TaskGroup = field(default_factory=TaskGroup, init=False)

    def __post_init__(self) -> None:
        def capacity(tokens_each: int) -> int:
            return self.sampler.capacity(min(tokens_each, self.opener.max_length))

        self._admission = Admission(capacity, self.sampling.max_tokens, self.limits)

    def run(self, prompts: Sequence[Opening]) -> None:
        """Play `n` episodes of each prompt."""
        waiting = deque(enumerate(prompts))
        with closing(self._admission), closing(self.sampler):
            while waiting or self._tasks:
                self._admission.fill_seats()
                while waiting and self._admission.has_room(self.n):
                    self._tasks.run(self._start_group(*waiting.popleft()))
                self._tasks.advance(block=not self.sampler.step())

    def _start_group(self, number: int, prompt: Opening) -> Task[None]:
        """Set up a prompt's episodes, and start their first turns: as one request, if they can.

        A group that is larger than the engine can keep starts in waves, with the same samples.
        """
        indices = range(number * self.n, (number + 1) * self.n)
        workers = {i: self._admission.open(i, len(prompt.ids) // self.n) for i in indices}
        openings = yield from self.opener.open(prompt, workers)
        ids = openings[0].ids
        is_shared = all(opening.ids == ids for opening in openings)
        for start in range(0, self.n, self.sampler.max_group):
            samples = range(self.n)[start : start + self.sampler.max_group]
            wave = {indices[i]: openings[i] for i in samples}
            if start:
                yield from wait(self._admission.seat(max(wave), together=len(wave)))
            if is_shared:
                sampling = self._fitted(self.sampling, ids)
                prompt_index = self.first_prompt_index + number
                turns = self.sampler.sample(ids, samples, sampling, prompt_index, after=None)
            else:
                turns = [self._sample(index, opening.ids, None) for index, opening in wave.items()]
            for (index, opening), turn in zip(wave.items(), turns, strict=True):
                self._tasks.run(self._play(index, opening, workers[index], turn))

    def _sample(self, index: int, ids: list[int], earlier: Transcript | None) -> Future[Rollout]:
        """Start the turn of one episode that follows its `earlier` ones."""
        number, sample_index = divmod(index, self.n)
        seed = turn_seed(self.sampling.seed, sample_index, len(earlier or ()))
        sampling = self._fitted(replace(self.sampling, seed=seed), ids)
        prompt_index = self.first_prompt_index + number
        after = earlier.last if earlier else None
        return self.sampler.sample(ids, range(1), sampling, prompt_index, after)[0]

    def _fitted(self, sampling: Sampling, ids: list[int]) -> Sampling:
        """Shorten a turn to the room that its prompt leaves."""
        most = min(sampling.max_tokens, self.opener.max_length - len(ids))
        return replace(sampling, max_tokens=most, min_tokens=min(sampling.min_tokens, most))

    def _play(
        self, index: int, opening: Opening, worker: Worker, first_turn: Future[Rollout]
    ) -> Task[None]:
        """Alternate between the model and the environment, until either or a limit ends it."""
        conversation = self.opener.conversation(opening)
        transcript = Transcript((yield from wait(first_turn)))
        while True:
            self.progress(self.sampling.max_tokens)
            try:
                outcome = yield from self._answer(opening, worker, conversation, transcript)
            except LowrollError as error:
                self.failures[index], outcome = str(error), "error"
            if isinstance(outcome, str):
                break
            messages, bridge = outcome
            ids = conversation.ids + bridge
            self._admission.record(index, len(transcript), len(ids) - len(opening.ids))
            yield from wait(self._admission.seat(index))
            turn = yield from wait(self._sample(index, ids, transcript))
            if not turn.token_ids:  # a sync aborted it before its first token
                outcome = "abort"
                break
            conversation.add_messages(messages, bridge)
            transcript.add(turn)
        if opening.finish and outcome not in ("error", "abort"):
            try:
                yield from wait(worker.call("Ending the environment", opening.finish))
            except LowrollError as error:
                self.failures[index], outcome = str(error), "error"
        self._finish(index, transcript, conversation.messages, outcome)

    def _answer(
        self, opening: Opening, worker: Worker, conversation: Conversation, transcript: Transcript
    ) -> Task[FinishReason | tuple[list[Message], list[int]]]:
        """Return the messages that follow the last turn with their tokens, or why none do."""
        turn = transcript.last
        response = conversation.add_turn(turn.token_ids)
        if turn.finish_reason == "abort":
            return "abort"
        if isinstance(opening.responder, LowrollError):
            raise opening.responder
        messages = yield from opening.responder.answer(response, conversation, worker)
        if not messages:
            return turn.finish_reason
        room = self.opener.max_length - len(conversation.ids)
        if room > 0 and len(transcript) == self.limits.max_turns:
            return "max_turns"
        if room == 0 or self.opener.is_far_too_long(messages, room):
            return "length"
        bridge = conversation.bridge(messages)
        return (messages, bridge) if len(bridge) < room else "length"

    def _finish(
        self, index: int, transcript: Transcript, messages: list[Message], reason: FinishReason
    ) -> None:
        rollout = transcript.join(finish_reason=reason, messages=messages, sampling=self.sampling)
        self.rollouts[index] = rollout
        self._admission.record(index, len(transcript), len(rollout.token_ids))
        self._admission.end(index)
        self.sampler.release(transcript.last)
        self.progress((self.limits.max_turns - len(transcript)) * self.sampling.max_tokens)
        if self.finished:
            self.finished(index, rollout)
