"""Tensors that a checkpoint may rightly hold, though transformers' model does not load them."""

import re
from typing import Any

from transformers import PreTrainedModel

from lowroll.planning.multimodal import is_tower_tensor

_LAYER = re.compile(r"\blayers\.(\d{1,9})\.")
_MTP_MODULE = re.compile(r"(^|\.)mtp(_\w+)?\.")
_OLD_BUFFER = r"\.position_ids$"  # Older releases of transformers saved it with a tower.
_MTP_COUNT = re.compile(r"(nextn|mtp).*(layers|modules)$")


def is_named_extra(model_type: str, name: str) -> bool:
    """Say whether the name alone shows an extra: a prediction module, or a text part's tower."""
    return bool(_MTP_MODULE.search(name)) or is_tower_tensor(model_type, name)


def count_mtp_layers(config: dict[str, Any]) -> int:
    """Count the multi-token prediction layers that these settings declare."""
    counts = [n for key, n in config.items() if type(n) is int and _MTP_COUNT.search(key)]
    return max([0, *counts])


class ExtraKeys:
    """The names that a model's checkpoint may hold beside its own. Test a name with `in`."""

    def __init__(self, hf_model: PreTrainedModel) -> None:
        text_config = hf_model.config.get_text_config().to_dict()
        count = max(map(count_mtp_layers, (text_config, hf_model.config.to_dict())))
        layers = text_config.get("num_hidden_layers") or 0
        self._mtp_layers = range(layers, layers + count)
        self._ignored = [*(hf_model._keys_to_ignore_on_load_unexpected or ()), _OLD_BUFFER]
        self._model_type = hf_model.config.model_type

    def is_mtp(self, name: str) -> bool:
        """Say whether a tensor is in a prediction layer: named so, or numbered on from the last."""
        layer = _LAYER.search(name)
        return bool(_MTP_MODULE.search(name) or (layer and int(layer[1]) in self._mtp_layers))

    def __contains__(self, name: object) -> bool:
        assert isinstance(name, str)
        ignored = any(re.search(pattern, name) for pattern in self._ignored)
        return ignored or self.is_mtp(name) or is_tower_tensor(self._model_type, name)
