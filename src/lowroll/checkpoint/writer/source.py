"""The source of a conversion: a folder, a Hub model or a transformers model in memory."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from lowroll.checkpoint import Checkpoint, Inventory, JsonSection, load_tokenizer
from lowroll.checkpoint.dialects import CONFIG_KEYS, fp8, modelopt
from lowroll.checkpoint.writer.companions import companions_in, copy_companions, download_companions
from lowroll.checkpoint.writer.in_memory import InMemoryTensors
from lowroll.checkpoint.writer.merge import MergedCheckpoint, Unmerged
from lowroll.errors import short_list
from lowroll.planning import Model, Plan, unwrap_model
from lowroll.planning.hf_models import find_local, parse_config
from lowroll.planning.ties import is_tied
from lowroll.utils.isolation import warn
from lowroll.weights.lora import Lora
from lowroll.weights.merge_error import RoundingLoss


@dataclass(frozen=True)
class ConversionSource:
    """A model that is opened for converting.

    Attributes:
        checkpoint: the weights.
        config: the contents of config.json, without any quantization config.
        files: all that is read, and so must never be written to; none for a model in memory.
        copy_companions: puts the tokenizer and the like into a folder.
        merge_loss: what rounding loses of any adapter's update; None for a model on disk.
        unmerged: the same weights without their adapter, if one is merged into them.
    """

    checkpoint: Checkpoint
    config: dict[str, Any]
    files: list[Path]
    copy_companions: Callable[[Path], None]
    merge_loss: RoundingLoss | None = None
    unmerged: Unmerged | None = None

    def merged_with(self, lora: Lora, plan: Plan) -> "ConversionSource":
        """Merge adapters into the weights as they stream. Another model's are refused."""
        if lora.base:
            lora.check_base(self.checkpoint.fingerprints(plan))
        unmerged = Unmerged(self.checkpoint, lora.factors.keys())
        return replace(self, checkpoint=MergedCheckpoint(self.checkpoint, lora), unmerged=unmerged)

    def write_metadata(self, folder: Path, quantization_config: dict[str, Any]) -> None:
        """Write the configs and the companion files. `quantization_config` is empty for BF16."""
        self.copy_companions(folder)
        documents = {"config.json": self.config}
        if quantization_config:
            documents["config.json"] = self.config | {"quantization_config": quantization_config}
        is_v4 = self.config.get("model_type") == "deepseek_v4"
        if is_v4 and quantization_config.get("quant_method") == fp8.NAME:
            documents["config.json"][fp8.EXPERT_DTYPE] = "fp8"  # Servers would assume FP4.
        if quantization_config.get("quant_method") == modelopt.NAME:
            documents[modelopt.FILE] = modelopt.sidecar_config(quantization_config)
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document, indent=2) + "\n")

    def warn_of_rounding(self, plan: Plan, remedy: str) -> None:
        """Say how much of an adapter's update BF16 has lost, after the weights are written."""
        if self.merge_loss:
            headers = self.checkpoint.tensors.headers.values()
            bf16_names = {header.name for header in headers if header.dtype is torch.bfloat16}
            self.merge_loss.warn(plan, remedy, bf16_names.__contains__)

    def check_unexpected_keys(
        self, plan: Plan, inventory: Inventory, hf_model: PreTrainedModel
    ) -> None:
        """Refuse the tensors that no reader knows, and warn of those that only servers load."""
        self.checkpoint.refuse_unknown_keys(plan, inventory, hf_model)
        if not inventory.unexpected:
            return
        for weight in inventory.unexpected:
            self.checkpoint.check_headers(weight)
        warn(
            "These tensors are not part of transformers' model, and are carried over unquantized: "
            f"{short_list([weight.name for weight in inventory.unexpected])}."
        )


def open_source(
    model: Model, hf_model: PreTrainedModel, plan: Plan, all_gather: bool = False
) -> ConversionSource:
    """Open a model for converting. `InMemoryTensors` describes the other arguments."""
    if isinstance(model, nn.Module):
        return _open_in_memory(model, hf_model, plan, all_gather)
    checkpoint = Checkpoint(model)
    folder = download_companions(model)
    config = _without_quant_config(JsonSection.read(folder / "config.json").values)
    # `read_config` unties a head that differs from the embedding, and the output must say so.
    if not is_tied(hf_model.config) and is_tied(parse_config(folder / "config.json")):
        for section in (config, config.get("text_config") or {}):
            section["tie_word_embeddings"] = False
    files = {folder / "config.json", *companions_in(folder), *checkpoint.weight_files}
    if checkpoint.quant_config:
        files.add(checkpoint.quant_config.path)
    return ConversionSource(checkpoint, config, sorted(files), partial(copy_companions, folder))


def _open_in_memory(
    model: nn.Module, hf_model: PreTrainedModel, plan: Plan, all_gather: bool
) -> ConversionSource:
    inner = unwrap_model(model)
    config_path = find_local(inner.name_or_path, "config.json") if inner.name_or_path else None
    origin = config_path.parent if config_path else None
    config = copy.deepcopy(hf_model.config)
    config.architectures = [type(hf_model).__name__]

    def write_companions(out: Path) -> None:
        if origin:
            copy_companions(origin, out)
        tokenizer = None if (out / "tokenizer_config.json").exists() else load_tokenizer(inner)
        for companion in (tokenizer, getattr(inner, "generation_config", None)):
            if companion is not None:
                companion.save_pretrained(out)

    values = _without_quant_config(json.loads(config.to_json_string()))
    tensors = InMemoryTensors(model, hf_model, plan, origin, all_gather)
    merging = tensors.merge_loss, tensors.unmerged
    return ConversionSource(Checkpoint(tensors), values, [], write_companions, *merging)


def _without_quant_config(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quant_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*CONFIG_KEYS, fp8.EXPERT_DTYPE)
    }
