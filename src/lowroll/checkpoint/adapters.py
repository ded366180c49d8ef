"""LoRA and other adapters on disk, as PEFT saves them. docs/adapters.md is the manual."""

import copy
import hashlib
import json
import os
import re
import warnings
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from lowroll.checkpoint import JsonSection, pretrained
from lowroll.checkpoint.dialects import read_quant_config
from lowroll.checkpoint.files import config_path, open_safetensors
from lowroll.errors import LowrollError, short_list, short_message
from lowroll.planning import Model, fetch, meta_model, read_config
from lowroll.planning.hf_models import check_tuner
from lowroll.planning.multimodal import text_name
from lowroll.utils import memory
from lowroll.utils.documents import DocumentFormat
from lowroll.utils.runs import latest_if_run
from lowroll.weights.merging import full_tensor, merged_parameters

FOLDER = "adapter"
"""The folder in which a checkpoint of `lowroll train` keeps its adapter."""
CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"
BASE_INFO_NAME = "base_model.json"
_MERGED_NAME = "merged_adapters.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class BaseInfo:
    """The contents of base_model.json, which describes the model that an adapter was trained on.

    Attributes:
        merged: whether training merged the adapter into the weights before it quantized them.
        dtype: if so, the dtype that the model was held in, which decides how the sum rounds.
        digest: and its `base_digest`.
        model: if not, its name or folder.
        format: and the format that it was held in.
        fingerprints: and its `fingerprints`.
    """

    merged: bool = True
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    digest: str | None = None
    model: str | None = None
    format: str | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)

    @property
    def document(self) -> dict[str, Any]:
        """What the file holds."""
        fields = asdict(self).items()
        return _BASE_INFO_FORMAT.stamp({k: v for k, v in fields if v not in (None, {})})


@dataclass(frozen=True)
class _MergedAdapters:
    """The contents of merged_adapters.json: a hash of each adapter that a model has merged in."""

    digests: list[str]


_BASE_INFO_FORMAT = DocumentFormat("a description of an adapter's base model", BaseInfo)
_MERGED_FORMAT = DocumentFormat("a list of merged adapters", _MergedAdapters)


def save_base_info(folder: Path, dtype: torch.dtype, digest: str) -> None:
    """Record beside an adapter that was trained merged what it was trained on."""
    info = BaseInfo(dtype=_dtype_name(dtype), digest=digest)
    (folder / BASE_INFO_NAME).write_text(json.dumps(info.document, indent=2) + "\n")


def read_base_info(folder: Path) -> BaseInfo:
    """Return what is known of the model that an adapter was trained on."""
    if (folder / BASE_INFO_NAME).is_file():
        return _BASE_INFO_FORMAT.read(folder / BASE_INFO_NAME)
    checkpoint = folder.parent
    if all((checkpoint / name).is_file() for name in ("trainer/state.json", "config.json")):
        # Such a checkpoint is of version 1.
        return BaseInfo(dtype=_dtype_name(read_config(checkpoint).dtype))
    return BaseInfo(merged=False)


def _dtype_name(dtype: torch.dtype | None) -> Any:
    return dtype and str(dtype).removeprefix("torch.")


def base_digest(policy: nn.Module) -> str:
    """Hash the first and last base tensors that have adapters. Every rank must call this."""
    adapted = {name: p.base for name, p in merged_parameters(policy).items() if p.adapters}
    digest = xxhash.xxh3_128()
    for name in (min(adapted), max(adapted)) if adapted else ():
        tensor = full_tensor(adapted[name].detach()).cpu().contiguous()
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def adapter_folder(adapter: str | os.PathLike[str]) -> Path:
    """Find an adapter, given its folder, its name on the Hub, or a run or checkpoint with one."""
    if not isinstance(adapter, str | os.PathLike) or not os.fspath(adapter):
        raise LowrollError(f"An adapter is the path of a folder, not {adapter!r:.80}.")
    # Unlike Path, os.path never raises on a long name or an unknown user.
    path = latest_if_run(adapter) or os.path.expanduser(adapter)  # noqa: PTH111
    folder = Path(os.path.realpath(path))
    if _HUB_NAME.fullmatch(os.fspath(adapter)) and not os.path.exists(folder.parent):  # noqa: PTH110
        folder = _download(adapter) or folder
    if not os.path.isfile(folder / CONFIG_NAME):  # noqa: PTH113
        folder /= FOLDER
    if not os.path.isfile(folder / CONFIG_NAME):  # noqa: PTH113
        raise LowrollError(
            f"Found no {CONFIG_NAME} in {adapter}, or in {FOLDER}/ there. Give a folder that PEFT "
            "or save_pretrained wrote, or a run that `lowroll train` made with lora.rank."
        )
    if not (folder / WEIGHTS_NAME).is_file():
        raise LowrollError(
            f"Found no {WEIGHTS_NAME} in {folder}. An adapter must be safetensors: lowroll never "
            "unpickles a .bin or .pt file."
        )
    return folder


def _download(name: str | os.PathLike[str]) -> Path | None:
    """Fetch an adapter's files from the Hub, and return their folder if it has a config."""
    try:
        config, *_ = (fetch(name, file) for file in (CONFIG_NAME, WEIGHTS_NAME, BASE_INFO_NAME))
    except LowrollError as error:
        raise LowrollError(str(error).replace(" model ", " adapter ")) from error
    return config and config.parent


def adapter_files(adapter: str | os.PathLike[str]) -> list[Path]:
    """List the files of whatever `adapter_folder` takes."""
    folder = adapter_folder(adapter)
    files = (folder / name for name in (CONFIG_NAME, WEIGHTS_NAME, BASE_INFO_NAME))
    return [path for path in files if path.is_file()]


def load_with_adapter(model: Model, adapter: str | os.PathLike[str]) -> nn.Module:
    """Load a model and its adapter on the CPU, as their trainer held them."""
    folder = adapter_folder(adapter)
    if not isinstance(model, str | os.PathLike):
        raise LowrollError(
            "An adapter goes with a model's name or folder. For a model in memory, load the "
            "adapter with PEFT, and give the result as the model."
        )
    if not find_spec("peft"):
        raise LowrollError("An adapter needs peft: install lowroll's `lora` extra.")
    hf_model = meta_model(read_config(model))
    info = read_base_info(folder)
    dtype = getattr(torch, info.dtype) if info.dtype else hf_model.dtype
    _check_base_model(model, folder)
    config = _read_peft_config(folder)
    model_class = _model_class(hf_model, folder)
    memory.require(
        sum(parameter.numel() for parameter in hf_model.parameters()) * dtype.itemsize,
        f"merging an adapter into {model}",
        "Convert the two on a larger machine, and load the result.",
    )
    policy = _attach_adapter(pretrained.load(model, dtype, model_class), config, folder)
    if info.digest not in (None, base_digest(policy)):
        raise LowrollError(
            f"The adapter {folder} was trained on other weights than those of {model}. Give the "
            f"model that the run started from, {config.base_model_name_or_path}."
        )
    return policy


def _check_base_model(model: str | os.PathLike[str], folder: Path) -> None:
    """Refuse a model that is quantized, or that has the adapter merged in already."""
    if (quant_config := read_quant_config(model)) and quant_config.rules:
        raise LowrollError(
            f"{model} is quantized, and this adapter is merged before quantizing. Give the "
            "unquantized model that it was trained on, and a format."
        )
    check_not_merged_in(model, folder)


def check_not_merged_in(model: Model, folder: Path) -> None:
    """Refuse a model that `lowroll train` or `convert` wrote with this adapter merged in."""
    if not isinstance(model, str | os.PathLike):
        return
    own = config_path(model).parent / FOLDER / WEIGHTS_NAME
    merged = [_digest(own)] if own.is_file() else []
    if record := fetch(model, _MERGED_NAME):
        merged += _MERGED_FORMAT.read(record).digests
    if merged and _digest(folder / WEIGHTS_NAME) in merged:
        raise LowrollError(
            f"{model} has this adapter merged in already, so it would count twice. Give it alone, "
            "or give the adapter with the model that it was trained on."
        )


def record_merge(model: Path, folder: Path) -> None:
    """Add an adapter to the list of those that a new checkpoint has merged in."""
    path = model / _MERGED_NAME
    digests = _MERGED_FORMAT.read(path).digests if path.is_file() else []
    document = _MERGED_FORMAT.stamp({"digests": [*digests, _digest(folder / WEIGHTS_NAME)]})
    path.write_text(json.dumps(document, indent=2) + "\n")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _read_peft_config(folder: Path) -> Any:
    import peft

    raw = JsonSection.read(folder / CONFIG_NAME)
    if raw.values.get("megatron_config"):
        raise raw.error("megatron_config", "that makes PEFT import a module that it names")
    try:
        config = peft.PeftConfig.from_pretrained(os.fspath(folder))
    except Exception as error:  # PEFT reports a bad value by whatever it trips over
        raise LowrollError(f"PEFT cannot read {raw.path}: {short_message(error)}") from error
    check_tuner(config)
    config.inference_mode = True
    return config


def _model_class(hf_model: PreTrainedModel, folder: Path) -> type[PreTrainedModel]:
    """Choose the text part of a multimodal model, if the adapter has that one's names."""
    with open_safetensors(folder / WEIGHTS_NAME, "adapter's file") as file:
        names = file.keys()
    if all(name == text_name(name) for name in names):
        return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(hf_model.config), type(hf_model))
    return type(hf_model)


def _attach_adapter(hf_model: PreTrainedModel, config: Any, folder: Path) -> nn.Module:
    import peft

    refusal = f"The adapter {folder} does not fit {hf_model.name_or_path}"
    remedy = f"Give the model that it was trained on, {config.base_model_name_or_path}."
    try:
        # PEFT draws initial values for the adapter, and warns of what is refused below.
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            policy = peft.PeftModel(hf_model, copy.deepcopy(config))
            result = policy.load_adapter(os.fspath(folder), "default", torch_device="cpu")
    except Exception as error:
        raise LowrollError(f"{refusal}: {short_message(error)} {remedy}") from error
    if unmatched := [*result.missing_keys, *result.unexpected_keys]:
        raise LowrollError(f"{refusal}: only one of them has {short_list(unmatched, 1)}. {remedy}")
    return policy.eval()
