"""Detecting an LM head with values of its own, though the configuration ties it."""

import json
import re
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig, PreTrainedModel

_HEAD = re.compile(r"(language_model\.)?(lm_head|embed_out)\.weight")
_EMBEDDING = re.compile(r"([a-z_]+\.)*(embed_tokens|embed_in|wte|\w*embeddings?)\.weight")

_StoredTensor = tuple[str, Path, int]
"""A tensor's name, its file, and the time at which that was last changed."""


def is_tied(config: PreTrainedConfig) -> bool:
    """Say whether the configuration, or its text part, ties the head to the embedding."""
    return any(getattr(c, "tie_word_embeddings", False) for c in (config, config.get_text_config()))


def untie(config: PreTrainedConfig) -> None:
    """Untie the head from the embedding, in place."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def differs_in_memory(hf_model: PreTrainedModel) -> bool:
    """Say whether the head differs from the embedding, or will once PEFT has trained either."""
    layers: list[Any] = [hf_model.get_input_embeddings(), hf_model.get_output_embeddings()]
    if None in layers:
        return False
    if any(hasattr(type(module), "adapter_layer_names") for module in layers):
        return True
    embedding, head = (module.weight for module in layers)
    if embedding is head or embedding.is_meta or head.is_meta:
        return False
    # Sharded tensors cannot be compared without every rank, so two of them count as different.
    return hasattr(head, "full_tensor") or not torch.equal(embedding, head.to(embedding.device))


def differs_on_disk(find: Callable[[str], Path | None]) -> bool:
    """Say whether the head and the embedding are both stored, and are unequal.

    `find` gives a file of the model by its name. Files that are absent or damaged count as equal,
    since whatever reads the weights will report them.
    """
    try:
        files = _files_by_tensor(find)
        head = next(filter(_HEAD.fullmatch, files), None)
        embeddings = sorted(filter(_EMBEDDING.fullmatch, files), key=lambda n: "tokens" not in n)
        if head is None or not embeddings:
            return False
        stored = []
        for name in (head, embeddings[0]):
            # An index must not lead out of the model's folder.
            if Path(files[name]).name != files[name] or (path := find(files[name])) is None:
                return False
            stored.append((name, path, path.stat().st_mtime_ns))
        return _differ(*stored)
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, RecursionError):
        return False


def _files_by_tensor(find: Callable[[str], Path | None]) -> dict[str, str]:
    if single := find("model.safetensors"):
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single.name)
    index = find("model.safetensors.index.json")
    return json.loads(index.read_bytes())["weight_map"] if index else {}


@lru_cache(maxsize=16)
def _differ(head: _StoredTensor, embedding: _StoredTensor) -> bool:
    """Compare two stored tensors, and warn once if they differ. Two quantized ones are equal."""
    a, b = (safe_open(path, "pt").get_tensor(name) for name, path, _ in (head, embedding))
    if a.itemsize == b.itemsize == 1 or (a.itemsize > 1 and torch.equal(a, b)):
        return False
    warnings.warn(
        f"The configuration ties {head[0]} to {embedding[0]}, but {head[1]} holds other values "
        "for it, so they are used, as in transformers. Servers may ignore them: set "
        "tie_word_embeddings to false.",
        stacklevel=1,
    )
    return True
