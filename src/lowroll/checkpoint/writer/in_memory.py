"""A model in memory, read as if it were a checkpoint."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.files import TensorHeader, Tensors
from lowroll.checkpoint.inventory import take_inventory
from lowroll.errors import LowrollError
from lowroll.planning import Plan, Role
from lowroll.planning.wrappers import is_beside
from lowroll.weights.extra_keys import Extras
from lowroll.weights.merge_error import RoundingLoss
from lowroll.weights.merging import MergedParameter, full_tensor, merged_parameters
from lowroll.weights.policy import merged


class HeldTensors:
    """A model's tensors with any adapters merged, and those that loading it left in its files.

    A matrix with an adapter is read in fp32, whatever its header says, so that it is rounded once.

    Args:
        model: it may be wrapped.
        stock: the same model on the meta device.
        plan: any plan of it.
        origin: the folder that it was loaded from, if that is still there.
        gathers: whether every rank reads the same tensors in step, so that they may be sharded.

    Attributes:
        loss: has seen each merge.
    """

    def __init__(
        self,
        model: nn.Module,
        hf_model: PreTrainedModel,
        plan: Plan,
        origin: Path | None,
        gathers: bool,
    ) -> None:
        self._sources, self._gathers = merged_parameters(model), gathers
        self._last: tuple[str, Tensor] | None = None
        self.loss = RoundingLoss()
        odd, wide = {}, set()
        for entry in (entry for entry in plan.entries if entry.name in self._sources):
            source = self._sources[entry.name]
            for twin in entry.tied:
                if twin in self._sources and self._sources[twin].base is source.base:
                    del self._sources[twin]
            if any(piece.rearranged for piece in entry.pieces):
                odd[entry.name] = self.read(entry.name).to(source.base.dtype)
                del self._sources[entry.name]
            elif source.adapters and (entry.role is Role.ROUTER or not entry.is_matrix):
                wide.add(entry.name)  # an engine holds these in fp32
        for name, tensor in (revert_weight_conversion(hf_model, odd) if odd else {}).items():
            self._sources[name] = MergedParameter(tensor, [])
        self._last = None
        self.headers = {
            name: TensorHeader(
                name, torch.float32 if name in wide else s.base.dtype, tuple(s.base.shape)
            )
            for name, s in self._sources.items()
        }
        self._files: Tensors | None = None
        with suppress(LowrollError):  # the folder may hold a configuration alone
            if origin and (stored := Checkpoint(origin)).declaration is None:
                self._files = stored.tensors
                self.headers |= _left_behind(stored.tensors, hf_model, plan)

    def read(self, name: str) -> Tensor:
        if name not in self._sources and self._files:
            return self._files.read(name)
        if self._last is None or self._last[0] != name:  # a stack is read a slice at a time
            source, self._last = self._sources[name], None
            if source.base.is_meta or (hasattr(source.base, "full_tensor") and not self._gathers):
                raise LowrollError(
                    f"This process does not hold all of {name}: it is offloaded or sharded. Save "
                    "the model, and convert its folder."
                )
            self._last = name, full_tensor(merged(name, source, self.loss).detach()).cpu()
        return self._last[1]


def _left_behind(files: Tensors, hf_model: PreTrainedModel, plan: Plan) -> dict[str, TensorHeader]:
    """Find what transformers passes over, such as prediction layers. A text part needs no tower."""
    extras, strays = Extras(hf_model), take_inventory(plan, files.headers, None).strays
    return {
        stray.name: stray.header
        for stray in strays
        if stray.name in extras and not stray.quantized
        if not is_beside(plan.model_type, stray.name)
    }
