"""A policy as a model that transformers loads, with any adapters merged and also on their own."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from lowroll.checkpoint.files import INDEX
from lowroll.files import flush
from lowroll.policy.stock import unwrapped
from lowroll.sync.policy import effective_tensors, whole
from lowroll.train.ranks import Ranks

SHARD_BYTES = 2**30


def has_adapters(policy: Any) -> bool:
    return hasattr(policy, "disable_adapter")


@torch.no_grad()
def save_policy(policy: Any, folder: Path, ranks: Ranks) -> None:
    """The ranks write the files in turn, and none holds more than one."""
    model, files, size = unwrapped(policy), dict[str, str](), 0
    for number, tensors in enumerate(_in_files(policy)):
        name = f"model-{number + 1:05}.safetensors"
        if number % ranks.count == ranks.index:
            saved = revert_weight_conversion(model, tensors)
            save_file(
                {k: v.contiguous() for k, v in saved.items()}, folder / name, {"format": "pt"}
            )
            flush(folder / name)
            files |= dict.fromkeys(saved, name)
            size += sum(tensor.nbytes for tensor in saved.values())
    written = ranks.gather([(files, size)])
    trained = {n: whole(p) for n, p in policy.named_parameters() if ".lora_" in n}
    if ranks.is_first:
        index = {
            "metadata": {"total_size": sum(size for _, size in written)},
            "weight_map": {key: name for files, _ in written for key, name in files.items()},
        }
        (folder / INDEX).write_text(json.dumps(index, indent=2))
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)
        if has_adapters(policy):
            policy.save_pretrained(
                folder / "adapter", state_dict=trained, save_embedding_layers=False
            )


def _in_files(policy: Any) -> Iterator[dict[str, Tensor]]:
    """Of tensors that are tied, only the first."""
    tensors, size, seen = dict[str, Tensor](), 0, set[int]()
    for name, source in effective_tensors(policy).items():
        if id(source.base) not in seen:
            seen.add(id(source.base))
            tensors[name] = tensor = whole(source()).to("cpu", source.base.dtype)
            if (size := size + tensor.nbytes) >= SHARD_BYTES:
                yield tensors
                tensors, size = {}, 0
    if tensors:
        yield tensors
