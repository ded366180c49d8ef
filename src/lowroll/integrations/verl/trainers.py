"""verl's three trainers as `lowroll_X`, which quantize by lowroll's plan and verify each sync."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, ClassVar

import ray
import torch
from torch import Tensor
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.trainer_base import PPOTrainer, register_trainer
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_separate_async import HybridEngineMode, PPOTrainerSeparateAsync
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils.fs import copy_to_local

from lowroll.compat import checked_plan
from lowroll.compat.shapes import SERVERS
from lowroll.errors import LowrollError
from lowroll.integrations.verl.actor import ActorWorker, SeparateActorWorker
from lowroll.integrations.verl.guards import refuse
from lowroll.integrations.verl.servers import configure_servers
from lowroll.integrations.verl.settings import ROLLOUT, Settings
from lowroll.remote.external import sync_check

_ACTOR_ROLES = (Role.Actor, Role.ActorRollout, Role.ActorRolloutRef)


class _LowrollTrainer(PPOTrainer):
    """A mixin for one of verl's trainers, whose name is `mode`."""

    mode: ClassVar[str]
    actor_class: ClassVar[type] = ActorWorker

    def __init__(self, config: Any) -> None:
        config.trainer.v1.trainer_mode = self.mode  # verl looks its other settings up by this
        rollout = config.actor_rollout_ref.rollout
        backend = rollout.checkpoint_engine.backend
        refuse(
            {
                f"{ROLLOUT}.name must be vllm, sglang or lowroll, not {rollout.name}.": (
                    rollout.name not in (*SERVERS, "lowroll")
                ),
                f"The checkpoint engine {backend} would quantize a second time. Use "
                f"{backend.removeprefix('lowroll_')}.": backend.startswith("lowroll_"),
            }
        )
        self._settings = Settings.read(rollout)
        # lowroll's own engine has its adapter quantize, by the plan that it reports.
        self._layout = (
            configure_servers(config, self._settings) if rollout.name in SERVERS else None
        )
        if self._layout:
            self._plan = self._layout.plan
        else:
            path = copy_to_local(config.actor_rollout_ref.model.path)
            self._plan = checked_plan(path, self._settings.precision)
        self._checks: dict[int, sync_check.SyncCheck] = {}
        super().__init__(config)

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        for role in self.role_worker_mapping.keys() & _ACTOR_ROLES:
            self.role_worker_mapping[role] = ray.remote(self.actor_class)

    def on_init_end(self) -> None:
        if self._layout:
            self.actor_rollout_wg.quantize_syncs(self._layout)
        with self._verified():
            super().on_init_end()

    def on_step_end(self) -> None:
        with self._verified():
            super().on_step_end()

    def _serving_replicas(self) -> list[Any]:
        """List the replicas that are awake after a sync."""
        return self.llm_server_manager.get_replicas()

    @contextmanager
    def _verified(self) -> Iterator[None]:
        """Compare each replica with the actor, after the syncs that happen within.

        The actor runs first, while servers on its GPUs are still asleep.
        """
        outputs = self.actor_rollout_wg.probe_logprobs(self._probe_ids)
        expected = next(output for output in outputs if output is not None)
        yield
        gaps = []
        for replica in self._serving_replicas():
            rank = replica.replica_rank
            fetch = partial(self._served_logprobs, replica.server_handle)
            check = sync_check.SyncCheck(f"Replica {rank}", fetch, self._settings.tolerance)
            check = self._checks.setdefault(rank, check)
            check.verify(expected, self._plan)
            gaps.append(check.last_gap)
        pending = getattr(self, "_pending_sync_metrics", None) or {}
        self._pending_sync_metrics = pending | {"lowroll/sync_logprob_gap": max(gaps)}

    @cached_property
    def _probe_ids(self) -> list[int]:
        rollout = self.config.actor_rollout_ref.rollout
        max_tokens = min(sync_check.MAX_TOKENS, rollout.prompt_length + rollout.response_length - 2)
        return self.tokenizer.encode(sync_check.TEXT, add_special_tokens=False)[:max_tokens]

    def _served_logprobs(self, server: Any) -> Tensor:
        """Ask a server for the logprob of each of the probe's tokens but the first."""
        settings = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "top_k": -1}
        output = ray.get(
            server.generate.remote(
                request_id=uuid.uuid4().hex,
                prompt_ids=self._probe_ids,
                sampling_params=settings | {"prompt_logprobs": 0},
            )
        )
        if not (rows := output.extra_fields.get("prompt_logprobs")):
            raise LowrollError("A rollout server gave no logprobs, so its sync is not verified.")
        return torch.tensor([logprob for (logprob,) in rows[:-1]])  # verl pads the last row


@register_trainer("lowroll_sync")
class SyncTrainer(_LowrollTrainer, PPOTrainerSync):
    """verl's default trainer."""

    mode = "sync"


@register_trainer("lowroll_colocate_async")
class ColocateAsyncTrainer(_LowrollTrainer, PPOTrainerColocateAsync):
    """verl's asynchronous trainer whose rollouts share its GPUs."""

    mode = "colocate_async"


@register_trainer("lowroll_separate_async")
class SeparateAsyncTrainer(_LowrollTrainer, PPOTrainerSeparateAsync):
    """verl's asynchronous trainer whose rollouts have GPUs of their own, and may borrow its."""

    mode = "separate_async"
    actor_class = SeparateActorWorker

    def on_validate_begin(self) -> None:
        lends_gpus = self._enable_hybrid_replicas and self.current_mode == HybridEngineMode.TRAINER
        with self._verified() if lends_gpus else nullcontext():
            super().on_validate_begin()

    def _serving_replicas(self) -> list[Any]:
        is_lent = self.current_mode == HybridEngineMode.ROLLOUT
        borrowed = super()._serving_replicas() if is_lent else []
        return [*self.standalone_server_manager.get_replicas(), *borrowed]
