"""Getting from a Hub name, a folder or a transformers model to its config and meta model."""

import copy
import json
import os
import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from lowroll.errors import LowrollError, short_message, suggestion
from lowroll.planning import old_transformers, ties
from lowroll.planning.publishers import restate_config
from lowroll.utils.isolation import isolated
from lowroll.utils.runs import latest_if_run

Model = str | os.PathLike[str] | nn.Module
"""A Hub name, a folder, or a transformers model in any of its usual wrappers."""

MAX_LAYERS = 2048


def fetch(model: str | os.PathLike[str], filename: str) -> Path | None:
    """Find a model's file, and download it if need be. Return None if it has no such file."""
    folder = Path(model).expanduser()
    name = os.fspath(model)
    if name and os.path.isdir(folder):  # noqa: PTH112 (Path raises on long names)
        return folder / filename if (folder / filename).is_file() else None
    if os.path.isfile(folder):  # noqa: PTH113
        raise LowrollError(f"The model {name!r} is a file; give the folder that holds it.")
    try:
        return Path(hf_hub_download(name, filename))
    except hub.EntryNotFoundError:  # also when the Hub is out of reach and the file is not cached
        return None
    except hub.GatedRepoError as error:
        raise LowrollError(
            f"The model {name!r} is gated: accept its terms on the Hub and run `hf auth login`."
        ) from error
    except (hub.HFValidationError, hub.RepositoryNotFoundError) as error:
        raise LowrollError(
            f"Unknown model {name!r}: it is neither a folder nor a Hugging Face Hub model that "
            "you can read. Check the spelling; a private model needs `hf auth login`."
        ) from error
    # The base of every error of whichever HTTP client this release of the Hub library uses.
    except (hub.HTTPError, OSError) as error:  # type: ignore[attr-defined]
        raise LowrollError(
            f"Cannot download {filename} of {name!r}: {short_message(error)}"
        ) from error


def find_local(model: str | os.PathLike[str], filename: str) -> Path | None:
    """Find a model's file in its folder or in the Hub's cache, and download nothing."""
    if os.path.isdir(os.path.expanduser(model)):  # noqa: PTH111, PTH112 (Path raises on long names)
        return fetch(model, filename)
    try:
        path = try_to_load_from_cache(os.fspath(model), filename)
    except (hub.HFValidationError, OSError):
        return None
    return Path(path) if isinstance(path, str) else None


def check_mergeable(model: nn.Module) -> None:
    """Refuse a PEFT model whose tuner does something that no set of weights could."""
    for module in model.modules():
        for config in (getattr(module, "peft_config", None) or {}).values():
            check_tuner(config)
        if isinstance(module, PreTrainedModel):
            return


def check_tuner(config: Any) -> None:
    """Refuse the configuration of a PEFT adapter that cannot be merged into the weights."""
    kind = getattr(config.peft_type, "value", config.peft_type)
    if config.is_prompt_learning or kind in ("ADAPTION_PROMPT", "XLORA"):
        behaviour = "mixes adapters by token" if kind == "XLORA" else "learns a prompt"
        raise LowrollError(
            f"PEFT's {kind} {behaviour}, which cannot be merged into the weights. Use a tuner "
            "that can be, such as LoRA."
        )


def unwrap_model(model: object) -> PreTrainedModel:
    """Find the transformers model inside PEFT's, DDP's or `torch.compile`'s wrappers."""
    if isinstance(model, nn.Module):
        check_mergeable(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return module
            if hasattr(type(module), "lora"):
                raise LowrollError(
                    "A LoRA policy holds only adapters, and this needs a whole model. Save them "
                    "with save_pretrained, and give the base model with adapter= or --adapter."
                )
    raise LowrollError(f"The model must be a transformers model, not {type(model).__name__}.")


def read_config(model: Model, download: bool = False) -> PreTrainedConfig:
    """Return a private copy of the model's configuration. Remote code is never run.

    As in transformers, an LM head that differs from the embedding is not tied to it. Of a Hub
    model, the weights that show this are compared if they are cached, or else with `download`.
    """
    if isinstance(model, nn.Module):
        hf_model = unwrap_model(model)
        config = copy.deepcopy(hf_model.config)
        config.dtype = hf_model.dtype
        if ties.is_tied(config) and ties.differs_in_memory(hf_model):
            ties.untie(config)
        return config
    if not isinstance(model, str | os.PathLike):
        raise LowrollError(
            f"A model is a Hub name, a folder or a transformers model, not {type(model).__name__}."
        )
    path = fetch(model, "config.json")
    if path is None:
        _refuse_adapter_or_run(model)
        raise LowrollError(
            f"Found no config.json for the model {os.fspath(model)!r}. Give a folder that holds "
            "one, or check the name and that the Hugging Face Hub can be reached."
        )
    try:
        config = parse_config(path)
        config.name_or_path = os.fspath(model)
        find = partial(fetch if download else find_local, model)
        if _has_tied_head(config) and ties.differs_on_disk(find):
            ties.untie(config)
        return config
    except LowrollError:
        raise
    except Exception as error:  # transformers reports a bad value by whatever it trips over
        raise LowrollError(f"Cannot read {path}: {short_message(error)}") from error


def _refuse_adapter_or_run(model: str | os.PathLike[str]) -> None:
    """Say what to give in place of an adapter or a training run, if that is what a model is."""
    checkpoint = latest_if_run(model)
    if checkpoint and (checkpoint / "config.json").is_file():
        raise LowrollError(f"{model} is a training run. Give its latest checkpoint, {checkpoint}.")
    found = (find_local(checkpoint or model, f"{at}adapter_config.json") for at in ("", "adapter/"))
    if config := next(filter(None, found), None):
        base = _recorded(config, "base_model_name_or_path") or "MODEL"
        format = _recorded(config.with_name("base_model.json"), "format")
        flags = shlex.join(["--adapter", os.fspath(model)])
        held = f" --format {format}" if format.isidentifier() else ""
        raise LowrollError(
            f"{model} holds an adapter, not a model. Give it as adapter= beside the model that it "
            f"was trained on, as in `lowroll serve {shlex.quote(base)}{held} {flags}`, or merge "
            f"the two with `lowroll convert {shlex.quote(base)} OUT {flags}`."
        )


def _recorded(path: Path, key: str) -> str:
    """Read a string from a JSON file for a message, which does without it if that fails."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(path.read_bytes())[key] or "")[:500]
    return ""


def _has_tied_head(config: PreTrainedConfig) -> bool:
    """Say whether transformers ties the head. Only some models heed their text part's setting."""
    if getattr(config, "tie_word_embeddings", False):
        return True
    return ties.is_tied(config) and bool(meta_model(config).all_tied_weights_keys)


def parse_config(path: Path) -> PreTrainedConfig:
    """Parse a config.json as it stands, whatever the weights beside it hold."""
    values, _ = PreTrainedConfig.get_config_dict(path.parent)
    restated = restate_config(values)
    _check_model_type(restated.get("model_type"), path)
    if restated is values:
        return AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    return transformers.CONFIG_MAPPING[restated["model_type"]].from_dict(restated)


def _check_model_type(model_type: object, path: Path) -> None:
    known = transformers.CONFIG_MAPPING
    if not isinstance(model_type, str) or model_type not in known:
        raise LowrollError(
            f"Unsupported architecture: {path} has the model_type {model_type!r}, which "
            f"transformers {transformers.__version__} does not define, and lowroll runs no "
            f"remote code.{suggestion(model_type, known.keys())}"
        )


@isolated()
def meta_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Build transformers' model on the meta device: every module and shape, and no memory."""
    old_transformers.check_model_type(config.model_type)
    causal_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # As a causal LM, a multimodal model may be just its text part; a checkpoint holds all of it.
    if causal_class and not (is_multimodal and causal_class.config_class is not type(config)):
        factory = transformers.AutoModelForCausalLM
    elif is_multimodal:
        factory = transformers.AutoModelForImageTextToText
    else:
        raise LowrollError(
            f"Unsupported architecture: {config.model_type} is not a causal language model."
        )
    layers = getattr(config.get_text_config(), "num_hidden_layers", None) or 0
    if layers > MAX_LAYERS:
        raise LowrollError(f"The model has {layers:,} layers; the limit is {MAX_LAYERS:,}.")
    try:
        with torch.device("meta"):
            dtype = config.dtype or torch.bfloat16
            hf_model = factory.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:
        raise LowrollError(
            f"transformers cannot build a {config.model_type} model from this configuration: "
            f"{short_message(error)}"
        ) from error
    old_transformers.widen_routers(hf_model)
    return hf_model.eval()
