"""Writing a release's shrunken checkpoint, and beside it the weights that it stands for."""

import json
import re
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from vendors import configs
from vendors.releases import RELEASES

_FUSED = re.compile(r"\.([qkv]_proj|gate_proj|up_proj|w1|w3|in_proj_qkv|in_proj_z)$")
_ATTENTION = re.compile(r"(?!mtp\.)(.*)\.o_proj\.weight")


class Written(NamedTuple):
    """A shrunken checkpoint.

    Attributes:
        folder: its files, as its publisher would have written them.
        twin: a folder with `right` as its weights, which declares no quantization.
        configs: its configuration files, by name.
        stored: its tensors.
        right: each weight's values; in fp32, if it is quantized.
    """

    folder: Path
    twin: Path
    configs: dict[str, dict]
    stored: dict[str, torch.Tensor]
    right: dict[str, torch.Tensor]


def _draw(weight):
    """Draw a weight's values in its own type. A matrix's blocks differ in magnitude."""
    generator = torch.Generator().manual_seed(zlib.crc32(weight.name.encode()))
    if not weight.dtype.is_floating_point:
        return torch.rand(weight.shape[0], 4, generator=generator).argsort()[:, : weight.shape[1]]
    noise = torch.randn(weight.shape, generator=generator)
    if noise.ndim == 1:
        return (0.2 * noise + ("norm" in weight.name)).to(weight.dtype)
    rows, columns = (torch.linspace(0.5, 1.5, size) for size in weight.shape[-2:])
    return (noise * rows[:, None] * columns * len(columns) ** -0.5).to(weight.dtype)


def _encodings(release, files):
    """Yield each weight with its module, and with its encoding if it is quantized."""
    for weight in release.architecture(files["config.json"]):
        module = weight.name.removesuffix(".weight")
        yield weight, module, release.encoding(files, module) if weight.is_linear else None


def _kv_scales(release, files, names):
    config = files["config.json"]
    draft = f"layers.{config.get('text_config', config)['num_hidden_layers']}."
    modules = [m[1] for name in names if (m := _ATTENTION.fullmatch(name)) and draft not in name]
    return {
        f"{module}.{side}_proj.{side}_scale": torch.tensor(scale * (1 + index))
        for index, module in enumerate(modules if release.kv_scales else [])
        for side, scale in (("k", 0.03), ("v", 0.02))
    }


def write(shared, name, out):
    """Write the release of this name into two new folders under `out`."""
    release = RELEASES[name]
    files = configs.shrink(configs.read(shared / "configs" / name), release.layers)
    weights = list(_encodings(release, files))
    right = {weight.name: _draw(weight) for weight, _, _ in weights}
    amax = {}
    for weight, module, encoding in weights:
        if encoding:
            group, largest = _FUSED.sub("", module), right[weight.name].abs().max().float()
            amax[group] = torch.maximum(amax.get(group, largest), largest)

    stored = {}
    for weight, module, encoding in weights:
        if encoding:
            values = right[weight.name].float()
            tensors, right[weight.name] = encoding(values, amax[_FUSED.sub("", module)])
            stored |= {module + suffix: tensor for suffix, tensor in tensors.items()}
        else:
            stored[weight.name] = right[weight.name]
    stored |= _kv_scales(release, files, right)

    config = json.loads(json.dumps(files["config.json"]))
    for section in (config, config.get("text_config", {})):
        section.pop("quantization_config", None)
    twin = save(out / "twin", {"config.json": config}, right)
    return Written(save(out / "published", files, stored), twin, files, stored, right)


def save(folder, files, tensors):
    """Write configuration files, and tensors in two shards that part weights from their scales."""
    folder.mkdir(parents=True)
    weight_map = {}
    for shard in range(2):
        file, names = f"model-{shard + 1:05}-of-00002.safetensors", list(tensors)[shard::2]
        copies = {name: tensors[name].contiguous().clone() for name in names}
        save_file(copies, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": weight_map}
    for name, document in (files | {"model.safetensors.index.json": index}).items():
        (folder / name).write_text(json.dumps(document, indent=2))
    return folder


@cache
def _encoded_shapes(encoding, shape):
    with torch.device("meta"):
        return encoding(torch.empty(shape), torch.empty(()))[0]


def at_full_size(shared, name):
    """Return a release's configuration files, and each of its tensors' type and shape."""
    release, files = RELEASES[name], configs.read(shared / "configs" / name)
    tensors = {}
    for weight, module, encoding in _encodings(release, files):
        stored = _encoded_shapes(encoding, weight.shape) if encoding else {}
        tensors |= {module + suffix: t for suffix, t in stored.items()} or {weight.name: weight}
    tensors |= _kv_scales(release, files, tensors)
    return files, {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in tensors.items()}
