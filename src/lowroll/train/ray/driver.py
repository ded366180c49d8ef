"""Joining a Ray cluster for a run, or starting a private one."""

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
from lowroll.train import models
from lowroll.train.config import Config
from lowroll.train.loop import Display
from lowroll.train.sampling import Metrics

_TOKEN = secrets.token_hex()  # Ray reads it once in a process
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": "error"}


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextmanager
def private(cpus: int) -> Iterator[None]:
    """A Ray on the loopback address, which contacts no other host.

    Even with usage reports off, Ray asks the clouds' metadata services where it is, unless it finds
    its cluster's description in HOME. So its daemons get a HOME that has one.
    """
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        workers = {"env_vars": {"HOME": str(Path.home())}}
        with _variables(
            HOME=home,
            PYTHONUSERBASE=site.getuserbase(),
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # loopback only, on any system
            GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
        ):
            import ray  # which reads some of these

            ray.init("local", num_cpus=cpus, include_dashboard=False, runtime_env=workers, **_QUIET)
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    with ray.init(address, **_QUIET):
        yield


def _check_room(config: Config, actors: int) -> None:
    import ray

    for option, amount in models.resources(config).items():
        name = option.removeprefix("num_").removesuffix("s").upper()
        if actors * amount > (held := ray.cluster_resources().get(name, 0)):
            raise LowrollError(
                f"{actors} actors need {actors * amount} {name}s, and Ray has {held:g}. Lower "
                "cluster.ranks, cluster.replicas or cluster.cpus, or add nodes."
            )


def train(config: Config, display: Display) -> Metrics:
    """As `loop.train`."""
    if "WORLD_SIZE" in os.environ:
        raise LowrollError("Ray starts the ranks itself, so do not use torchrun with it.")
    if not find_spec("ray"):
        raise LowrollError("--ray needs Ray: install lowroll's `ray` extra.")
    address, ranks = config.cluster.ray, config.cluster.ranks
    actors = ranks + config.cluster.replicas * (not config.rollout.url)
    assert address
    display.begin("Starting Ray")
    with ExitStack() as stack:
        try:
            cpus = actors * config.cluster.cpus
            stack.enter_context(private(cpus) if address == "local" else _joined(address))
        except (OSError, ValueError, RuntimeError) as error:
            raise LowrollError(f"Cannot use Ray at {address}: {short_message(error)}") from error
        _check_room(config, actors)
        from lowroll.train.ray import trainers

        return trainers.train(config, display)
