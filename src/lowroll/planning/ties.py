"""Whether an LM head that the configuration ties to the embedding has values of its own."""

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


def is_tied(config: PreTrainedConfig) -> bool:
    return any(getattr(c, "tie_word_embeddings", False) for c in (config, config.get_text_config()))


def untie(config: PreTrainedConfig) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def differs_in_memory(model: PreTrainedModel) -> bool:
    """Say whether the head differs from the embedding, or will once PEFT has trained either."""
    both: list[Any] = [model.get_input_embeddings(), model.get_output_embeddings()]
    if None in both:
        return False
    if any(hasattr(type(module), "adapter_layer_names") for module in both):
        return True
    embedding, head = (module.weight for module in both)
    if embedding is head or embedding.is_meta or head.is_meta:
        return False
    return hasattr(head, "full_tensor") or not torch.equal(embedding, head.to(embedding.device))


def differs_on_disk(find: Callable[[str], Path | None]) -> bool:
    """Say whether both are stored, and are unequal. `find` gives a file of the model by its name.

    Files that are absent or damaged count as equal: whatever reads the weights will name them.
    """
    try:
        files = _files_by_tensor(find)
        head = next(filter(_HEAD.fullmatch, files), None)
        embeddings = sorted(filter(_EMBEDDING.fullmatch, files), key=lambda n: "tokens" not in n)
        if head is None or not embeddings:
            return False
        stored = []
        for name in (head, embeddings[0]):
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
def _differ(head: tuple[str, Path, int], embedding: tuple[str, Path, int]) -> bool:
    """Compare two tensors, each given by its name, its file and when that was last changed."""
    ours, theirs = (safe_open(path, "pt").get_tensor(name) for name, path, _ in (head, embedding))
    if ours.itemsize == theirs.itemsize == 1 or (ours.itemsize > 1 and torch.equal(ours, theirs)):
        return False
    warnings.warn(
        f"The configuration ties {head[0]} to {embedding[0]}, but {head[1]} holds other values "
        "for it, so they are used, as in transformers. Servers may ignore them: set "
        "tie_word_embeddings to false.",
        stacklevel=1,
    )
    return True
