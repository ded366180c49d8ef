"""Adapters on disk, in PEFT's layout. docs/adapters.md is the manual."""

import copy
import filecmp
import json
import math
import os
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from safetensors import SafetensorError, safe_open
from torch import nn

from lowroll.checkpoint import pretrained
from lowroll.checkpoint.dialects import read_declaration
from lowroll.checkpoint.json_section import JsonSection
from lowroll.errors import LowrollError, short_list, short_message
from lowroll.planning import Model, fetch, meta_model, read_config
from lowroll.planning.source import check_tuner
from lowroll.planning.wrappers import text_name
from lowroll.utils import memory
from lowroll.weights.merging import full_tensor, merged_parameters

FORMAT_VERSION = 1
FOLDER = "adapter"
"""Where a checkpoint of `lowroll train` has its adapter."""
CONFIG, WEIGHTS, BASE = "adapter_config.json", "adapter_model.safetensors", "base_model.json"
_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Base:
    """What an adapter was trained on, as far as that is known.

    Attributes:
        dtype: the type that the model was held in, which decides how the merged weights round.
        digest: a checksum of the first and last of the tensors that the adapter changes.
    """

    dtype: torch.dtype | None = None
    digest: str | None = None

    def save(self, folder: Path) -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        document = {"format_version": FORMAT_VERSION, "dtype": dtype, "digest": self.digest}
        (folder / BASE).write_text(json.dumps(document, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Base":
        if (folder / BASE).is_file():
            document = JsonSection.read(folder / BASE)
            if document.need("format_version", int) != FORMAT_VERSION:
                raise LowrollError(f"{folder} is from a later release of lowroll. Upgrade it.")
            dtype = getattr(torch, document.choice("dtype", _DTYPES))
            return cls(dtype, document.get("digest", str))
        if (folder.parent / "trainer/state.json").is_file():  # a checkpoint of version 1
            return cls(read_config(folder.parent).dtype)
        return cls()


def base_digest(policy: nn.Module) -> str:
    """Compute `Base.digest`. With a sharded policy, every rank must call this."""
    adapted = {name: s.base for name, s in merged_parameters(policy).items() if s.adapters}
    digest = xxhash.xxh3_128()
    for name in (min(adapted), max(adapted)) if adapted else ():
        tensor = full_tensor(adapted[name].detach()).cpu().contiguous()
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def adapter_files(adapter: str | os.PathLike[str]) -> list[Path]:
    """Find an adapter's files, given its folder or a checkpoint that has one."""
    if not isinstance(adapter, str | os.PathLike) or not os.fspath(adapter):
        raise LowrollError(f"An adapter is the path of a folder, not {adapter!r:.80}.")
    given = Path(os.path.realpath(os.path.expanduser(adapter)))  # noqa: PTH111
    folder = next((f for f in (given, given / FOLDER) if os.path.isfile(f / CONFIG)), None)  # noqa: PTH113
    if folder is None:
        raise LowrollError(
            f"Found no {CONFIG} in {adapter}, or in {FOLDER}/ there. Give a folder that PEFT "
            "saved, or a checkpoint that `lowroll train` made with lora.rank."
        )
    if not (folder / WEIGHTS).is_file():
        raise LowrollError(
            f"Found no {WEIGHTS} in {folder}. An adapter must be safetensors: lowroll never "
            "unpickles a .bin or .pt file."
        )
    return [folder / name for name in (CONFIG, WEIGHTS, BASE) if (folder / name).is_file()]


def with_adapter(model: Model, adapter: str | os.PathLike[str]) -> nn.Module:
    """Load the model and its adapter on the CPU, as their trainer held them."""
    folder = adapter_files(adapter)[0].parent
    if not isinstance(model, str | os.PathLike):
        raise LowrollError(
            "An adapter goes with a model's name or folder. For a model in memory, load the "
            "adapter with PEFT, and give the result as the model."
        )
    if not find_spec("peft"):
        raise LowrollError("An adapter needs peft: install lowroll's `lora` extra.")
    hf_model, base = meta_model(read_config(model)), Base.read(folder)
    _check_is_a_base(model, folder)
    config, kind = _read_peft_config(folder), _class_for(hf_model, folder)
    dtype = base.dtype or hf_model.dtype
    memory.require(
        sum(math.prod(tensor.shape) for tensor in hf_model.parameters()) * dtype.itemsize,
        f"merging an adapter into {model}",
        "Convert the two on a larger machine, and load the result.",
    )
    policy = _attached(pretrained.load(model, dtype, kind), config, folder)
    if base.digest not in (None, base_digest(policy)):
        raise LowrollError(
            f"The adapter {folder} was trained on other weights than those of {model}. Give the "
            f"model that the run started from, {config.base_model_name_or_path}."
        )
    return policy


def _check_is_a_base(model: str | os.PathLike[str], folder: Path) -> None:
    if (declaration := read_declaration(model)) and declaration.rules:
        raise LowrollError(
            f"{model} is quantized, and an adapter is merged before quantizing. Give the "
            "unquantized model that it was trained on, and a format."
        )
    path = fetch(model, "config.json")
    assert path
    own = path.parent / FOLDER / WEIGHTS
    if own.is_file() and filecmp.cmp(own, folder / WEIGHTS, shallow=False):
        raise LowrollError(
            f"{model} has this adapter merged in already, so it would count twice. Give the model "
            "that the run started from, with this checkpoint as the adapter."
        )


def _read_peft_config(folder: Path) -> Any:
    import peft

    if (written := JsonSection.read(folder / CONFIG)).values.get("megatron_config"):
        raise written.refuse("megatron_config", "that makes PEFT import a module that it names")
    try:
        config = peft.PeftConfig.from_pretrained(os.fspath(folder))
    except Exception as error:  # PEFT reports a bad value by whatever it trips over
        raise LowrollError(f"PEFT cannot read {folder / CONFIG}: {short_message(error)}") from error
    check_tuner(config)
    config.inference_mode = True
    return config


def _class_for(hf_model: Any, folder: Path) -> Any:
    """Choose the text part of a multimodal model, if the adapter has that one's names."""
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            names = file.keys()
    except (SafetensorError, OSError) as error:
        raise LowrollError(
            f"The adapter's file {folder / WEIGHTS} is truncated or damaged "
            f"({short_message(error)}). "
            "Download or copy it again."
        ) from error
    if all(name == text_name(name) for name in names):
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(hf_model.config), type(hf_model))
    return type(hf_model)


def _attached(hf_model: Any, config: Any, folder: Path) -> nn.Module:
    import peft

    refusal = f"The adapter {folder} does not fit {hf_model.name_or_path}"
    remedy = f"Give the model that it was trained on, {config.base_model_name_or_path}."
    try:
        # PEFT draws first values for the adapter, and warns of what is refused below.
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            policy = peft.PeftModel(hf_model, copy.deepcopy(config))
            report = policy.load_adapter(os.fspath(folder), "default", torch_device="cpu")
    except Exception as error:
        raise LowrollError(f"{refusal}: {short_message(error)} {remedy}") from error
    if report.missing_keys or report.unexpected_keys:
        names = short_list([*report.missing_keys, *report.unexpected_keys], 1)
        raise LowrollError(f"{refusal}: only one of them has {names}. {remedy}")
    return policy.eval()
