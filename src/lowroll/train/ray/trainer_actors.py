"""The trainer's ranks as Ray actors. Rank 0 starts the rollout replicas."""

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
from lowroll.train.ray.replicas import ray_get
from lowroll.train.sampling import Metrics

_POLL_SECONDS = 0.25


class _TrainerActor:
    """One trainer rank. It is also its own `RunLogger`, whose calls the driver replays."""

    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[tuple[Any, ...]]()

    def begin(self, stage: str, total: int | None = None) -> None:
        self._calls.put(("begin", stage, total))

    def advance(self, amount: int = 1) -> None:
        self._calls.put(("advance", amount))

    def log_metrics(self, metrics: Metrics) -> None:
        self._calls.put(("log_metrics", metrics))

    def log_message(self, text: str) -> None:
        self._calls.put(("log_message", text))

    def take_calls(self) -> list[tuple[Any, ...]]:
        """Return the logger's calls and the warnings since this was last called."""
        return [self._calls.get() for _ in range(self._calls.qsize())]

    def rendezvous(self) -> dict[str, str]:
        """Find a free port on this node, and return it in torch.distributed's variables."""
        address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as listener:
            return {"MASTER_ADDR": address, "MASTER_PORT": str(listener.getsockname()[1])}

    def run(self, config: Config, cwd: Path, environment: dict[str, str]) -> Metrics:
        """Train in the driver's working directory, as the rank that `environment` names."""
        os.environ.update(environment)
        if not cwd.is_dir():
            raise LowrollError(f"Every node must see {cwd}, and {socket.gethostname()} does not.")
        os.chdir(cwd)
        warnings.showwarning = lambda message, *_, **__: self._calls.put(("warn", str(message)))
        return loop.run_training(config, self)


def check_resources(config: Config, actors: int) -> None:
    """Refuse more actors than the cluster has CPUs or GPUs for, since Ray would wait for ever."""
    for option, amount in models.resources(config).items():
        name = {"num_cpus": "CPU", "num_gpus": "GPU"}[option]
        available = ray.cluster_resources().get(name, 0)
        if actors * amount > available:
            raise LowrollError(
                f"{actors} actors need {actors * amount} {name}s, and Ray has {available:g}. Lower "
                "cluster.ranks, cluster.replicas or cluster.cpus, or add nodes."
            )


def run_trainer_actors(config: Config, logger: loop.RunLogger) -> Metrics:
    """Start an actor for each rank, and relay rank 0's log until all have ended."""
    actor_class = ray.remote(_TrainerActor).options(max_concurrency=2, **models.resources(config))
    actors = [actor_class.remote() for _ in range(config.cluster.ranks)]
    try:
        environment = ray_get(actors[0].rendezvous.remote())
        environment |= {"WORLD_SIZE": str(len(actors)), "LOCAL_RANK": "0"}
        pending = runs = [
            actor.run.remote(config, Path.cwd(), environment | {"RANK": str(rank)})
            for rank, actor in enumerate(actors)
        ]
        while pending:
            ended, pending = ray.wait(pending, timeout=_POLL_SECONDS)
            with suppress(RayActorError):  # the run's own result reports that
                for name, *arguments in ray_get(actors[0].take_calls.remote()):
                    function = warnings.warn if name == "warn" else getattr(logger, name)
                    function(*arguments)
            ray_get(ended)
        return ray_get(runs[0])
    except (RayActorError, ActorUnschedulableError) as error:
        raise LowrollError(
            f"A trainer rank died ({short_message(error)}). The same command resumes the run."
        ) from error
