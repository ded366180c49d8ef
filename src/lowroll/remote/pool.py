"""Several engines that share the load."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from lowroll.errors import LowrollError, Unreachable
from lowroll.remote.base import GenerateRequest, Remote, ServerInfo
from lowroll.rollout import Rollout
from lowroll.utils.batching import split_evenly
from lowroll.utils.isolation import warn
from lowroll.weights import Policy


class EnginePool(Remote):
    """Each member samples a run of the prompts, with the seeds that they have in the whole list.

    A member that does not answer, or that missed an update, is left out until a sync reaches it.
    """

    def __init__(self, members: Sequence[Remote]) -> None:
        self._members, self._left_out = members, set[Remote]()

    @property
    def _usable(self) -> list[Remote]:
        if usable := [member for member in self._members if member not in self._left_out]:
            return usable
        raise LowrollError("None of the servers is both reachable and up to date. Sync again.")

    @property
    def about(self) -> ServerInfo:
        first, *others = (member.about for member in self._usable)
        for other in others:
            if (other.model, other.format) != (first.model, first.format):
                raise LowrollError(
                    f"One server has {first.model} in {first.format}, and another {other.model} "
                    f"in {other.format}."
                )
        marks = sorted({f"{each.fingerprint}@{each.version}" for each in (first, *others)})
        version = max(each.version for each in (first, *others))
        return replace(first, fingerprint="+".join(marks), version=version)

    def close(self) -> None:
        for member in self._members:
            member.close()

    def _fill(self, order: GenerateRequest) -> None:
        lock, done = threading.Lock(), set[int]()

        def run(member: Remote, share: range) -> None:
            def finished(index: int, rollout: Rollout) -> None:
                with lock:  # a share that is run again repeats what had finished
                    if (index := share.start * order.n + index) not in done:
                        done.add(index)
                        order.finished(index, rollout)
                        order.progress(order.sampling.max_tokens)

            prompts = order.prompts[share.start : share.stop]
            try:
                member.generate(
                    prompts,
                    first_prompt_index=order.first + share.start,
                    finished=finished,
                    **order.settings_for(prompts),
                )
            except Unreachable as error:
                self._left_out.add(member)
                if len(self._left_out) == len(self._members):
                    raise
                warnings.warn(f"{error} The other servers take its prompts.", stacklevel=1)
                spread(share)

        def spread(prompts: range) -> None:
            members = self._usable
            runs = (prompts[s.start : s.stop] for s in split_evenly(len(prompts), len(members)))
            with ThreadPoolExecutor(len(members)) as threads:
                pairs = zip(members, runs, strict=True)
                for job in [threads.submit(run, *pair) for pair in pairs if pair[1]]:
                    job.result()

        spread(range(len(order.prompts)))

    def sync(self, policy: Policy, *, running: str = "wait", delta: bool = True) -> int:
        """Into one after the other. All are tried, and then the first refusal is raised."""
        policy = list(policy) if isinstance(policy, Iterator) else policy
        versions, failures = [], dict[Remote, LowrollError]()
        for member in self._members:
            try:
                versions.append(member.sync(policy, running=running, delta=delta))
                self._left_out.discard(member)
            except LowrollError as error:
                failures[member] = error
        if versions:  # else the update itself is at fault, and all still agree
            self._left_out |= failures.keys()
        for failure in failures.values():
            if not (versions and isinstance(failure, Unreachable)):
                raise failure
            warn(f"{failure} It is left out until the next sync.")
        return max(versions)
