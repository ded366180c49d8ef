"""The rollout backend `lowroll`: a replica for each of verl's workers, and its adapter."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import Tensor
from verl.plugin.platform import get_platform
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_name, get_resource_name
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica

from lowroll.integrations.verl.engine_server import EngineServer
from lowroll.integrations.verl.guards import other_weights, refuse
from lowroll.integrations.verl.settings import ROLLOUT, Settings
from lowroll.sync import OutgoingUpdate, ReceiverState, Sender, Transport


def _server_name(replica_rank: int) -> str:
    return f"lowroll_server_{replica_rank}"


def _placement(worker: object) -> tuple[str, str | None]:
    """Return the node and the GPU of the worker that runs this."""
    context = ray.get_runtime_context()
    gpus = context.get_accelerator_ids()[get_resource_name()]
    return context.get_node_id(), None if get_device_name() == "cpu" else gpus[0]


class LowrollReplica(RolloutReplica):
    """One engine, in a process beside one of verl's workers. It keeps its memory throughout."""

    async def launch_servers(self) -> None:
        refuse(
            {
                "lowroll's engine serves only the policy.": self.is_reward_model
                or self.is_teacher_model
            }
        )
        (worker,) = self.workers
        node, gpu = await worker.__ray_call__.remote(_placement)
        name = _server_name(self.replica_rank)
        variables = dict.fromkeys(get_platform().ray_noset_envvars(), "1")
        actor_class = ray.remote(EngineServer).options(
            name=name,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env={"env_vars": variables},
            max_concurrency=self.max_concurrency,
        )
        model = omega_conf_to_dataclass(self.model_config).local_path
        self._server_handle = actor_class.remote(model, self.config, self.replica_rank, gpu)
        self._server_address = name
        await self._server_handle.receiver_state.remote()  # so that a failure to load shows here

    # `self.servers` stays empty, so that sleeping, waking and profiling do nothing.

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        await self._server_handle.abort_all_requests.remote(reject_request)

    async def resume_generation(self) -> None:
        await self._server_handle.resume_generation.remote()


@dataclass
class _ActorTransport(Transport):
    """The transport to an `EngineServer`, by a call for each piece of an update."""

    replica_rank: int
    global_steps: int | None = None

    @property
    def _server(self) -> Any:
        return ray.get_actor(_server_name(self.replica_rank))

    def state(self) -> ReceiverState:
        return self._server.receiver_state.remote().future().result()

    def plan_document(self) -> dict[str, Any]:
        return json.loads(self._server.plan_document.remote().future().result())

    def send(self, update: OutgoingUpdate) -> int:
        server = self._server
        version = server.receive.remote(self.global_steps).future()
        try:
            for piece in update.buckets():
                pushed = server.push.remote(piece).future()
                if version in wait([pushed, version], return_when=FIRST_COMPLETED).done:
                    break
        except BaseException:
            server.push.remote(None)
            raise
        return version.result()


class LowrollAdapter(BaseRollout):
    """The part of a worker that quantizes each update and sends it to that worker's replica."""

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        Settings.read(self.config)
        sizes = ("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size")
        refuse(
            {
                f"lowroll's engine runs on one device. Set {ROLLOUT}.{size}=1.": config[size] > 1
                for size in sizes
            }
            | {
                "lowroll's engine gives verl no routed experts. Turn routing replay off.": (
                    self.config.enable_rollout_routing_replay
                )
            }
            | other_weights(self.config, self.model_config)
        )
        rank = torch.distributed.get_rank() if replica_rank < 0 else replica_rank
        self.replica_rank = rank
        self._transport = _ActorTransport(rank)
        self._sender = Sender(self._transport)

    async def resume(self, tags: list[str]) -> None:
        """Do nothing, as the engine keeps its memory."""

    async def release(self) -> None:
        """Do nothing, as the engine keeps its memory."""

    async def update_weights(
        self, weights: Any, global_steps: int | None = None, **options: Any
    ) -> None:
        """Send whole weights: the actor's own, or those that a checkpoint engine is receiving."""
        self._transport.global_steps = global_steps
        if isinstance(weights, AsyncIterator):
            tensors = _from_loop(weights, asyncio.get_running_loop())
            await asyncio.to_thread(self._sender.sync, tensors, delta=False)
        else:  # Each tensor is a collective, which must run on this thread.
            self._sender.sync(weights, delta=False)


def _from_loop(
    weights: AsyncIterator[tuple[str, Tensor]], loop: asyncio.AbstractEventLoop
) -> Iterator[tuple[str, Tensor]]:
    """Iterate on this thread over what an event loop on another one receives."""

    async def next_copy() -> tuple[str, Tensor] | None:
        pair = await anext(weights, None)
        return pair and (pair[0], pair[1].clone())  # verl reuses its bucket

    return iter(lambda: asyncio.run_coroutine_threadsafe(next_copy(), loop).result(), None)
