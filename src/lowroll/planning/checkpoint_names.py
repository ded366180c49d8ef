"""Finding each parameter's checkpoint tensors, by tracing the conversions that saving applies."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lowroll.errors import LowrollError, short_message
from lowroll.planning.data_flow import DataFlow, aten, tensors_in
from lowroll.planning.plans import CheckpointTensor, Role
from lowroll.planning.publishers import TRANSPOSED_EXPERTS, published_name
from lowroll.planning.roles import TensorUse

_IDENTITY_OPS = (aten.alias, aten.clone, aten.detach, aten.squeeze)

_latest: dict[object, dict[str, list[CheckpointTensor]]] = {}
"""The result for the model that was planned last."""


class _Slice(NamedTuple):
    """One of the `total` results of a split, along a dimension that is counted from the end."""

    dim: int
    position: int
    total: int


class _SplitTracer(DataFlow):
    """A tracer that records the splits that lead from a named tensor to each of its views.

    `slices` lacks the tensors that were made in any other way.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.slices: dict[Tensor, tuple[_Slice, ...]] = dict.fromkeys(tensors.values(), ())

    def after(self, op: Any, args: Any, result: Any) -> None:
        parent = next(tensors_in(args), None)
        if parent is None or parent not in self.slices:
            return
        if op in _IDENTITY_OPS:
            self.slices[result] = self.slices[parent]
        elif op is aten.split:
            dim = (args[2] if len(args) > 2 else 0) % parent.ndim - parent.ndim
            for position, view in enumerate(result):
                self.slices[view] = (*self.slices[parent], _Slice(dim, position, len(result)))


def checkpoint_tensors(
    hf_model: PreTrainedModel, tensors: dict[str, Tensor], uses: Mapping[Tensor, TensorUse]
) -> dict[str, list[CheckpointTensor]]:
    """Find, for each of a meta model's tensors, those that a checkpoint holds it in.

    A large model takes seconds, and a command may plan it several times, so the result is kept.
    """
    layout = tuple((name, tensor.shape, uses[tensor]) for name, tensor in tensors.items())
    key = type(hf_model), hf_model.config.model_type, layout
    if (found := _latest.get(key)) is None:
        found = _trace_saving(hf_model, tensors, uses)
        _latest.clear()
        _latest[key] = found
    return found


def _trace_saving(
    hf_model: PreTrainedModel, tensors: dict[str, Tensor], uses: Mapping[Tensor, TensorUse]
) -> dict[str, list[CheckpointTensor]]:
    model_type = hf_model.config.model_type
    try:
        with _SplitTracer(tensors) as tracer:
            saved = revert_weight_conversion(hf_model, dict(tensors))
    except Exception as error:  # a conversion may need real values, or have no reverse
        raise LowrollError(
            f"Unsupported architecture: transformers cannot give the names that a {model_type} "
            f"model has on disk: {short_message(error)}"
        ) from error

    found = defaultdict(list)
    for saved_name, tensor in saved.items():
        published = published_name(model_type, saved_name)
        slices = tracer.slices.get(tensor)
        for name in tracer.sources(tensor):
            use = uses[tensors[name]]
            is_swapped = use.role is Role.EXPERTS and model_type in TRANSPOSED_EXPERTS
            shape = tensor.mT.shape if is_swapped else tensor.shape
            found[name].append(_locate(published, tuple(shape), slices, use))
    lost = [name for name, tensor in saved.items() if not tracer.sources(tensor)]
    lost += [name for name in tensors if name not in found]
    if lost:
        raise LowrollError(
            f"Unsupported architecture: {model_type} rearranges {lost[0]} when it loads a "
            "checkpoint, in a way that lowroll cannot follow."
        )
    return found


def _locate(
    name: str, shape: tuple[int, ...], slices: tuple[_Slice, ...] | None, use: TensorUse
) -> CheckpointTensor:
    """Read a saved tensor's slices as an expert and a part. Anything else is a rearrangement."""
    if slices is None:
        return CheckpointTensor(name, shape, rearranged=True)
    expert = part = None
    row_dim = -1 if use.layout.transposed else -2
    has_parts = use.role is Role.LINEAR or (use.layout.parts == 2 and not use.layout.interleaved)
    for dim, position, total in slices:
        if use.role is Role.EXPERTS and dim == -3 and len(shape) == 2 and expert is None:
            expert = position
        elif has_parts and dim == row_dim and total == 2 and part is None:
            part = position
        else:
            return CheckpointTensor(name, shape, rearranged=True)
    return CheckpointTensor(name, shape, expert, part)
