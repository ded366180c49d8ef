"""Loading a whole stock model with transformers."""

import os

import torch
from transformers import PreTrainedModel

from lowroll.checkpoint.files import TensorFiles
from lowroll.errors import LowrollError, short_list, short_message
from lowroll.planning import meta_model, read_config


def load(
    model: str | os.PathLike[str], dtype: torch.dtype, kind: type[PreTrainedModel] | None = None
) -> PreTrainedModel:
    """Load every weight, or refuse. `kind` is the class, if that is not the whole model's."""
    kind = kind or type(meta_model(read_config(model)))
    TensorFiles(model)  # which names a file that is absent or cut short
    try:
        loaded, report = kind.from_pretrained(
            os.path.expanduser(model),  # noqa: PTH111 (a Hub name is no path)
            dtype=dtype,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:  # transformers reports bad files by whatever it trips over
        raise LowrollError(f"transformers cannot load {model}: {short_message(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise LowrollError(
            f"The weights of {model} are incomplete; missing: {short_list(missing)}."
        )
    return loaded
