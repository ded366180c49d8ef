"""A strict wrapper around transformers' `from_pretrained`."""

import os

import torch
from transformers import PreTrainedModel

from lowroll.checkpoint.files import TensorFiles, config_path
from lowroll.errors import LowrollError, short_list, short_message
from lowroll.planning import meta_model, read_config
from lowroll.planning.hf_models import parse_config


def load(
    model: str | os.PathLike[str], dtype: torch.dtype, cls: type[PreTrainedModel] | None = None
) -> PreTrainedModel:
    """Load a model with every weight, or refuse. `cls` may be the class of its text part."""
    cls = cls or type(meta_model(read_config(model)))
    config = parse_config(config_path(model))
    if cls.config_class is not type(config):
        config = config.get_text_config()
    TensorFiles(model)  # its errors name a file that is missing or truncated
    try:
        hf_model, loading_info = cls.from_pretrained(
            os.path.expanduser(model),  # noqa: PTH111 (a Hub name is no path)
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:  # transformers reports bad files by whatever it trips over
        raise LowrollError(f"transformers cannot load {model}: {short_message(error)}") from error
    if missing := sorted(loading_info["missing_keys"]):
        raise LowrollError(
            f"The weights of {model} are incomplete; missing: {short_list(missing)}."
        )
    return hf_model
