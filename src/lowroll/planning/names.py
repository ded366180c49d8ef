"""Names on disk, found by following each tensor through the conversions that saving applies."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lowroll.errors import LowrollError, short_message
from lowroll.planning.flow import DataFlow, aten, tensors_in
from lowroll.planning.plans import CheckpointTensor, Role
from lowroll.planning.roles import Use

_SAME_VALUES = (aten.alias, aten.clone, aten.detach, aten.squeeze)


class _Cut(NamedTuple):
    """Slice number `at` of `of`, along an axis counted from the end."""

    axis: int
    at: int
    of: int


class _Cuts(DataFlow):
    """`cuts` says how a tensor was cut from a named one. It lacks those made in any other way."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.cuts: dict[Tensor, tuple[_Cut, ...]] = dict.fromkeys(tensors.values(), ())

    def after(self, op: Any, args: Any, result: Any) -> None:
        whole = next(tensors_in(args), None)
        if whole is None or whole not in self.cuts:
            return
        if op in _SAME_VALUES:
            self.cuts[result] = self.cuts[whole]
        elif op is aten.split:
            axis = (args[2] if len(args) > 2 else 0) % whole.ndim - whole.ndim
            for at, piece in enumerate(result):
                self.cuts[piece] = (*self.cuts[whole], _Cut(axis, at, len(result)))


def _piece(
    name: str, shape: tuple[int, ...], cuts: tuple[_Cut, ...] | None, use: Use
) -> CheckpointTensor:
    if cuts is None:
        return CheckpointTensor(name, shape, rearranged=True)
    expert = part = None
    rows = -1 if use.layout.transposed else -2
    halves = use.role is Role.LINEAR or (use.layout.parts == 2 and not use.layout.interleaved)
    for cut in cuts:
        if use.role is Role.EXPERTS and cut.axis == -3 and len(shape) == 2 and expert is None:
            expert = cut.at
        elif halves and (cut.axis, cut.of) == (rows, 2) and part is None:
            part = cut.at
        else:
            return CheckpointTensor(name, shape, rearranged=True)
    return CheckpointTensor(name, shape, expert, part)


def disk_pieces(
    model: PreTrainedModel, tensors: dict[str, Tensor], uses: Mapping[Tensor, Use]
) -> dict[str, tuple[CheckpointTensor, ...]]:
    """For each of a meta model's tensors, the tensors that a checkpoint holds it in."""
    model_type = model.config.model_type
    try:
        with _Cuts(tensors) as flow:
            saved = revert_weight_conversion(model, dict(tensors))
    except Exception as error:  # a conversion may need real values, or have no reverse
        raise LowrollError(
            f"Unsupported architecture: transformers cannot give the names that a {model_type} "
            f"model has on disk: {short_message(error)}"
        ) from error

    pieces = defaultdict(list)
    lost = []
    for disk_name, tensor in saved.items():
        if not (sources := flow.sources(tensor)):
            lost.append(disk_name)
        for name in sources:
            cuts = flow.cuts.get(tensor)
            pieces[name].append(_piece(disk_name, tuple(tensor.shape), cuts, uses[tensors[name]]))
    if lost := lost or [name for name in tensors if name not in pieces]:
        raise LowrollError(
            f"Unsupported architecture: {model_type} rearranges {lost[0]} when it loads a "
            "checkpoint, in a way that lowroll cannot follow."
        )
    return {name: tuple(found) for name, found in pieces.items()}
