"""Several engines that share the load."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

from lowroll.chat import is_chat
from lowroll.errors import LowrollError, Unreachable
from lowroll.remote.base import GenerateRequest, RemoteEngine, ServerInfo
from lowroll.rollout import Rollout
from lowroll.utils.batching import split_evenly
from lowroll.utils.isolation import warn
from lowroll.weights import Policy
from lowroll.weights.lora import lora_of


class PoolMember(Protocol):
    """What a pool needs of a member in order to sample."""

    @property
    def max_model_len(self) -> int | None:
        """As `RemoteEngine.max_model_len`."""

    @property
    def max_open_episodes(self) -> int | None:
        """As `RemoteEngine.max_open_episodes`."""

    def generate(self, *arguments: Any, **options: Any) -> object:
        """Sample as `Engine.generate` does, passing each rollout to `finished`."""

    def close(self) -> None:
        """Release the member."""


Member = TypeVar("Member", bound=PoolMember)


class EnginePool(RemoteEngine, Generic[Member]):
    """A pool whose members each sample a slice of the prompts. A subclass says how to sync them.

    Each prompt keeps the seed that it has in the whole list. A prompt that comes alone goes to the
    member that its index picks, so an episode's turns find their cache and episodes are spread. A
    member that does not answer, or that missed an update, is left out until a sync reaches it.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._left_out: set[Member] = set()

    def _usable_members(self) -> list[Member]:
        if usable := [member for member in self._members if member not in self._left_out]:
            return usable
        raise LowrollError("None of the servers is both reachable and up to date. Sync again.")

    @property
    def max_model_len(self) -> int | None:
        lengths = (member.max_model_len for member in self._usable_members())
        return min(filter(None, lengths), default=None)

    @property
    def max_open_episodes(self) -> int | None:
        counts = [member.max_open_episodes for member in self._usable_members()]
        return len(counts) * min(filter(None, counts), default=0) or None

    def close(self) -> None:
        for member in self._members:
            member.close()

    def _generate(self, request: GenerateRequest) -> None:
        lock = threading.Lock()
        done: set[int] = set()

        def sample(member: Member, indices: range) -> None:
            """Have one member sample some prompts, or hand them on if it does not answer."""

            def finished(index: int, rollout: Rollout) -> None:
                with lock:  # a slice that is sampled again repeats the rollouts that had finished
                    if (index := indices.start * request.n + index) not in done:
                        done.add(index)
                        request.finished(index, rollout)
                        request.progress(request.sampling.max_tokens)

            prompts = request.prompts[indices.start : indices.stop]
            options = request.sampling.document() | {"n": request.n}
            options["first_prompt_index"] = request.first_index + indices.start
            if any(map(is_chat, prompts)):  # otherwise the member would warn of unused options
                options |= request.chat.document()
            try:
                member.generate(prompts, finished=finished, **options)
            except Unreachable as error:
                self._left_out.add(member)
                if len(self._left_out) == len(self._members):
                    raise
                warnings.warn(f"{error} The other servers take its prompts.", stacklevel=1)
                distribute(indices)

        def distribute(indices: range) -> None:
            members = self._usable_members()
            if len(indices) == 1:
                sample(members[(request.first_index + indices.start) % len(members)], indices)
                return
            shares = split_evenly(len(indices), len(members))
            with ThreadPoolExecutor(len(members)) as threads:
                jobs = [
                    threads.submit(sample, member, indices[share.start : share.stop])
                    for member, share in zip(members, shares, strict=True)
                    if share
                ]
                for job in jobs:
                    job.result()

        distribute(range(len(request.prompts)))


class ServerPool(EnginePool[RemoteEngine]):
    """A pool of servers, as `lowroll.connect` returns it for several URLs."""

    def __init__(self, members: Sequence[RemoteEngine]) -> None:
        super().__init__(members)
        self._lack_the_base: set[RemoteEngine] = set()  # They missed the last whole model.

    @property
    def about(self) -> ServerInfo:
        infos = [member.about for member in self._usable_members()]
        first = infos[0]
        for other in infos:
            if (other.model, other.format) != (first.model, first.format):
                raise LowrollError(
                    f"One server has {first.model} in {first.format}, and another {other.model} "
                    f"in {other.format}."
                )
        fingerprint = "+".join(sorted({f"{info.fingerprint}@{info.version}" for info in infos}))
        return replace(first, fingerprint=fingerprint, version=max(info.version for info in infos))

    def sleep(self) -> None:
        for member in self._usable_members():
            member.sleep()

    def wake(self) -> None:
        for member in self._usable_members():
            member.wake()

    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """Sync one server after the other. All are tried, and then the first refusal is raised.

        Adapters pass over a server that missed the last whole model, which so stays left out.
        """
        is_whole = lora_of(policy) is None
        policy = list(policy) if isinstance(policy, Iterator) else policy
        versions = []
        failures: dict[RemoteEngine, LowrollError] = {}
        for member in self._members:
            if not is_whole and member in self._lack_the_base:
                continue
            try:
                versions.append(member.sync(policy, running=running, delta=delta))
                self._left_out.discard(member)
            except LowrollError as error:
                failures[member] = error
        if versions:  # otherwise the update itself is at fault, and all servers still agree
            self._left_out |= failures.keys()
            if is_whole:
                self._lack_the_base = set(failures)
        for failure in failures.values():
            if not (versions and isinstance(failure, Unreachable)):
                raise failure
            warn(f"{failure} It is left out until the next sync.")
        return max(versions)
