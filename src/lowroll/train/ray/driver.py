"""Connecting to a Ray cluster for a run, or starting a private one. Ray is imported late."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lowroll.errors import LowrollError, short_message
from lowroll.train.config import Config
from lowroll.train.loop import RunLogger
from lowroll.train.sampling import Metrics

_TOKEN = secrets.token_hex()  # Ray reads it once in a process
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": "error"}


def train_on_ray(config: Config, logger: RunLogger) -> Metrics:
    """Connect to Ray, and run `run_training` in an actor for each rank. Return the last metrics."""
    if "WORLD_SIZE" in os.environ:
        raise LowrollError("Ray starts the ranks itself, so do not use torchrun with it.")
    if not find_spec("ray"):
        raise LowrollError("--ray needs Ray: install lowroll's `ray` extra.")
    cluster = config.cluster
    actors = cluster.ranks + (0 if config.rollout.url else cluster.replicas)
    logger.begin("Starting Ray")
    with ExitStack() as stack:
        try:
            if cluster.ray == "local":
                stack.enter_context(private_cluster(cpus=actors * cluster.cpus))
            else:
                import ray

                stack.enter_context(ray.init(cluster.ray, **_QUIET))
        except (OSError, ValueError, RuntimeError) as error:
            cause = short_message(error)
            raise LowrollError(f"Cannot use Ray at {cluster.ray}: {cause}") from error
        from lowroll.train.ray.trainer_actors import check_resources, run_trainer_actors

        check_resources(config, actors)
        return run_trainer_actors(config, logger)


@contextmanager
def private_cluster(cpus: int) -> Iterator[None]:
    """Start a Ray cluster on the loopback address, which contacts no other host.

    Even with usage reports off, Ray asks the clouds' metadata services where it is, unless it finds
    its cluster's description in HOME. So its daemons get a HOME that has one, and its workers the
    real one.
    """
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        options = _QUIET | {"runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
        with _environment(
            HOME=home,
            PYTHONUSERBASE=site.getuserbase(),
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # loopback only, on any system
            GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
        ):
            import ray  # which reads some of these

            cluster = ray.init("local", num_cpus=cpus, include_dashboard=False, **options)
        with cluster:
            yield


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """Set environment variables for as long as the block runs."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
