"""A model in memory, read as if it were a checkpoint."""

import copy
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.files import TensorHeader, TensorStore
from lowroll.checkpoint.inventory import take_inventory
from lowroll.checkpoint.writer.merge import Unmerged
from lowroll.errors import LowrollError
from lowroll.planning import Plan, Role
from lowroll.planning.multimodal import is_tower_tensor
from lowroll.weights.extra_keys import ExtraKeys
from lowroll.weights.merge_error import RoundingLoss
from lowroll.weights.merging import MergedParameter, full_tensor, merged_parameters
from lowroll.weights.policy import merge_adapters


class InMemoryTensors:
    """The `TensorStore` of a model with any adapters merged, plus the keys that loading skipped.

    A matrix with an adapter is read in fp32, whatever its header says, so that it is rounded once.

    Args:
        model: the model, which may be wrapped.
        hf_model: the same model on the meta device.
        plan: any plan of it.
        origin: the folder that it was loaded from, if that is still there.
        all_gather: whether every rank reads the same tensors in step, so that they may be sharded.

    Attributes:
        merge_loss: what rounding would lose of the adapters that have been merged so far.
    """

    def __init__(
        self,
        model: nn.Module,
        hf_model: PreTrainedModel,
        plan: Plan,
        origin: Path | None,
        all_gather: bool,
    ) -> None:
        self.merge_loss = RoundingLoss()
        self._params = params = merged_parameters(model)
        self._all_gather = all_gather
        self._last_read: dict[str, Tensor] = {}
        dtypes = {name: param.base.dtype for name, param in params.items()}
        rearranged = {}
        for entry in plan.entries:
            if (param := params.get(entry.name)) is None:
                continue
            for name in entry.tied:
                if name in params and params[name].base is param.base:
                    del params[name]
            if any(piece.rearranged for piece in entry.pieces):
                rearranged[entry.name] = self.read(entry.name).to(param.base.dtype)
                del params[entry.name]
            elif param.adapters and (entry.role is Role.ROUTER or not entry.is_matrix):
                dtypes[entry.name] = torch.float32  # as an engine holds these
        if rearranged:  # only transformers knows how to undo that
            for name, tensor in revert_weight_conversion(hf_model, rearranged).items():
                params[name] = MergedParameter(tensor, [])
                dtypes[name] = tensor.dtype
        self._last_read.clear()
        self.headers = {
            name: TensorHeader(name, dtypes[name], tuple(param.base.shape))
            for name, param in params.items()
        }
        self._files: TensorStore | None = None
        with suppress(LowrollError):  # the folder may hold a config alone
            if origin and (checkpoint := Checkpoint(origin)).quant_config is None:
                self._files = checkpoint.tensors
                self.headers |= _skipped_keys(checkpoint.tensors, hf_model, plan)

    @property
    def unmerged(self) -> Unmerged | None:
        """The same tensors without their adapters, if they have any."""
        base = copy.copy(self)
        base._params = {name: MergedParameter(p.base, []) for name, p in self._params.items()}
        base._last_read = {}
        adapted = {name for name, param in self._params.items() if param.adapters}
        return Unmerged(Checkpoint(base), adapted) if adapted else None

    def read(self, name: str) -> Tensor:
        """Return a tensor on the CPU. The last is cached, as a stack is read in several shards."""
        if name not in self._params and self._files:
            return self._files.read(name)
        if name not in self._last_read:
            self._last_read.clear()
            param = self._params[name]
            if param.base.is_meta or (hasattr(param.base, "full_tensor") and not self._all_gather):
                raise LowrollError(
                    f"This process does not hold all of {name}: it is offloaded or sharded. Save "
                    "the model, and convert its folder."
                )
            self._last_read[name] = full_tensor(
                merge_adapters(name, param, self.merge_loss).detach()
            ).cpu()
        return self._last_read[name]


def _skipped_keys(
    files: TensorStore, hf_model: PreTrainedModel, plan: Plan
) -> dict[str, TensorHeader]:
    """Find what transformers did not load, such as MTP layers. A text part needs no tower."""
    extras = ExtraKeys(hf_model)
    return {
        weight.name: weight.header
        for weight in take_inventory(plan, files.headers, None).unexpected
        if weight.name in extras and not weight.quantized
        if not is_tower_tensor(plan.model_type, weight.name)
    }
