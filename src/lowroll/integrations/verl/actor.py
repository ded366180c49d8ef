"""verl's actor workers, with a quantized export of their weights, and logprobs for the check."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from verl.experimental.separation.engine_workers import DetachActorWorker
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils import tensordict_utils
from verl.workers.engine_workers import ActorRolloutRefWorker

from lowroll.checkpoint.writer.layout import Layout
from lowroll.planning import Role
from lowroll.weights import named_tensors
from lowroll.weights.policy import NamedTensors

_ROPE_AXES = 4  # of a vision model's positions in verl: the text's, and time, height and width


def quantize_export(layout: Layout, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Turn verl's export into the layout's tensors, and pass a tower's on as they are.

    A layout leaves towers out, but a server that started on dummy weights needs them too.
    """
    towers = [entry for entry in layout.plan.entries if entry.role is Role.TOWER]
    tower_names = {entry.name for entry in towers}
    tower_names |= {tensor.name for entry in towers for tensor in entry.pieces}
    waiting: deque[tuple[str, Tensor]] = deque()

    def without_towers() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in named_tensors(tensors):
            if name in tower_names:
                waiting.append((name, tensor.clone()))
            else:
                yield name, tensor

    for pair in layout.tensors(layout.quantize(without_towers())):
        yield pair
        while waiting:
            yield waiting.popleft()
    yield from waiting


class _LowrollMethods:
    """What lowroll's trainers ask of each rank of the actor."""

    actor: Any

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def quantize_syncs(self, layout: Layout) -> None:
        """Quantize the weights from now on as they are exported, for any of verl's transports."""
        export = self.actor.engine.get_per_tensor_param

        def export_quantized(*arguments: Any, **options: Any) -> tuple[NamedTensors, None]:
            tensors, _ = export(*arguments, **options)
            return quantize_export(layout, tensors), None

        self.actor.engine.get_per_tensor_param = export_quantized

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def probe_logprobs(self, ids: list[int]) -> Tensor | None:
        """Score each of the tokens but the first. Only the ranks with outputs return them."""
        positions = torch.arange(len(ids))
        if hasattr(self.actor.model_config.processor, "get_rope_index"):
            positions = positions.expand(_ROPE_AXES, -1)
        rows = {
            "input_ids": torch.tensor(ids),
            "position_ids": positions,
            "loss_mask": torch.ones(len(ids), dtype=torch.long),
        }
        batch = tensordict_utils.get_tensordict(
            {
                key: tensordict_utils.nested_tensor_from_tensor_list([row])
                for key, row in rows.items()
            },
            {
                "temperature": 1.0,
                "compute_loss": False,
                "use_dynamic_bsz": False,
                "micro_batch_size_per_gpu": 1,
            },
        )
        output = self.actor.infer_batch(batch)
        return None if output is None else output["log_probs"].values()[:-1].float()


class ActorWorker(_LowrollMethods, ActorRolloutRefWorker):
    """The actor of the trainers whose rollouts share its GPUs."""


class SeparateActorWorker(_LowrollMethods, DetachActorWorker):
    """The actor of the trainer whose rollouts have GPUs of their own."""
