"""Tensors that transformers' model has no place for. Servers may, so they are carried over."""

import re

from transformers import PreTrainedModel

from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.inventory import Inventory
from lowroll.errors import LowrollError, short_list
from lowroll.utils.isolation import warn
from lowroll.weights.extra_keys import Extras

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def check_strays(checkpoint: Checkpoint, inventory: Inventory, hf_model: PreTrainedModel) -> None:
    """Refuse those that show the configuration to be wrong, and warn of the others."""
    if not inventory.strays:
        return
    placed = [stored for weights in inventory.placed.values() for stored in weights]
    matrices = {s.module: s.name for s in placed if s.place and s.place.entry.is_matrix}
    kinds = {_INDEX.sub("*", stored.name) for stored in placed}
    extras = Extras(hf_model)
    for stray in inventory.strays:
        checkpoint.check_layout(stray)
        if (owner := stray.name.rpartition(".")[0]) in matrices:
            raise LowrollError(
                f"The tensor {stray.name} belongs with {matrices[owner]}, but neither the model's "
                "configuration nor its dialect says what it is."
            )
        if _INDEX.sub("*", stray.name) in kinds and stray.name not in extras:
            raise LowrollError(
                f"The tensor {stray.name} lies beyond the layers or experts that config.json gives "
                "the model."
            )
    warn(
        "These tensors are not part of transformers' model, and are carried over unquantized: "
        f"{short_list([stray.name for stray in inventory.strays])}."
    )
