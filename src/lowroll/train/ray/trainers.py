"""A run on Ray: each trainer rank is an actor, and the first starts the rollout replicas."""

import os
import queue
import socket
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, RayActorError

from lowroll.errors import LowrollError, short_message
from lowroll.train import loop, models
from lowroll.train.config import Config
from lowroll.train.ray.replicas import result
from lowroll.train.sampling import Metrics

_POLL_SECONDS = 0.25


class _Rank:
    """Also its own `Display`, whose calls the driver fetches and repeats."""

    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[tuple[Any, ...]]()

    def begin(self, activity: str, total: int | None = None) -> None:
        self._calls.put(("begin", activity, total))

    def advance(self, amount: int) -> None:
        self._calls.put(("advance", amount))

    def report(self, metrics: Metrics) -> None:
        self._calls.put(("report", metrics))

    def tell(self, text: str) -> None:
        self._calls.put(("tell", text))

    def calls(self) -> list[tuple[Any, ...]]:
        return [self._calls.get() for _ in range(self._calls.qsize())]

    def meeting_place(self) -> dict[str, str]:
        address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as free:
            return {"MASTER_ADDR": address, "MASTER_PORT": str(free.getsockname()[1])}

    def train(self, config: Config, folder: Path, variables: dict[str, str]) -> Metrics:
        os.environ.update(variables)
        if not folder.is_dir():
            raise LowrollError(
                f"Every node must see {folder}, and {socket.gethostname()} does not."
            )
        os.chdir(folder)
        warnings.showwarning = lambda message, *_, **__: self._calls.put(("warn", str(message)))
        return loop.train(config, self)


def train(config: Config, display: loop.Display) -> Metrics:
    """As `loop.train`, once Ray is running."""
    kind = ray.remote(_Rank).options(max_concurrency=2, **models.resources(config))
    first, *_ = ranks = [kind.remote() for _ in range(config.cluster.ranks)]

    def show() -> None:
        for name, *arguments in result(first.calls.remote()):
            (warnings.warn if name == "warn" else getattr(display, name))(*arguments)

    try:
        shared = result(first.meeting_place.remote())
        shared |= {"WORLD_SIZE": str(len(ranks)), "LOCAL_RANK": "0"}
        running = runs = [
            rank.train.remote(config, Path.cwd(), shared | {"RANK": str(index)})
            for index, rank in enumerate(ranks)
        ]
        while running:
            ended, running = ray.wait(running, timeout=_POLL_SECONDS)
            with suppress(RayActorError):  # the run's own result tells
                show()
            result(ended)
        return result(runs[0])
    except (RayActorError, ActorUnschedulableError) as error:
        raise LowrollError(
            f"A trainer rank died ({short_message(error)}). The same command resumes the run."
        ) from error
