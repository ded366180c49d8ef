"""Names on disk, taken from the conversions that transformers itself loads and saves with."""

import re
from collections import defaultdict

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from lowroll.errors import LowrollError
from lowroll.planning.records import Piece

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def disk_pieces(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, tuple[Piece, ...]]:
    """For each of a meta model's tensors, the tensors that a checkpoint holds it in."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    # A converter joins its sources in the order that it lists them: gate, then up.
    parts = {
        pattern: index
        for converter in converters
        if len(converter.source_patterns) > 1
        for index, pattern in enumerate(converter.source_patterns)
    }

    pieces = defaultdict(list)
    for disk_name, tensor in revert_weight_conversion(model, dict(tensors)).items():
        name, pattern = rename_source_key(disk_name, renamings, converters)
        if name not in tensors:
            name, pattern = disk_name, None
        stacked = name in tensors and tensors[name].ndim > tensor.ndim
        expert = int(_NUMBER.findall(disk_name)[-1]) if stacked and "*" in (pattern or "") else None
        pieces[name].append(Piece(disk_name, tuple(tensor.shape), expert, parts.get(pattern)))

    if unplaced := sorted(set(pieces) ^ set(tensors)):
        raise LowrollError(
            f"Unsupported architecture: {model.config.model_type} rearranges {unplaced[0]} when "
            "it loads a checkpoint, in a way that lowroll cannot follow."
        )
    return {name: tuple(found) for name, found in pieces.items()}
