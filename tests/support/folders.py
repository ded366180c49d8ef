"""Helpers that convert, inspect and corrupt checkpoints."""

import json
import warnings

import torch
from safetensors.torch import load_file, save_file

import lowroll
from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.dialects import DIALECTS
from lowroll.formats import QuantizedTensor
from lowroll.weights.shards import split_parts

PROMPTS = [list(range(1, 40)), list(range(200, 100, -3))]
WRITABLE = [
    (name, format, activations)
    for name, dialect in DIALECTS.items()
    for format, choices in dialect.WRITES.items()
    for activations in choices
    if name != "mxfp4"
]
"""Each dialect, format and activations that any model can be written in."""


def convert(model, out, format, **options):
    """Convert without warnings, calibrating if need be, and return the folder."""
    if options.get("activations") == "static" or options.get("kv_format") == "fp8":
        options.setdefault("calibration", PROMPTS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return lowroll.convert(model, out, format, **options).path


def sample(engine):
    return engine.generate([[1, 2, 3], [7]], max_tokens=6, ignore_eos=True)


def tensors(folder):
    """Load every tensor of a checkpoint as it is stored."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def contents(folder):
    """Read the bytes of every file under a folder."""
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def quant_config(folder):
    """Read a checkpoint's `quantization_config`."""
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))


def edit_quant_config(folder, **changes):
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(changes))


def edit_weights(folder, edit):
    """Let `edit` change a checkpoint's dict of tensors in place, and save it as one file."""
    weights = tensors(folder)
    edit(weights)
    save_file({name: t.contiguous() for name, t in weights.items()}, folder / "model.safetensors")


def matrices(folder):
    """Read every matrix through lowroll, in fp32, named and laid out as transformers holds it."""
    checkpoint = Checkpoint(folder)
    plan = lowroll.plan(folder, "bf16")
    by_entry = checkpoint.inventory(plan).by_entry
    found = {}
    for entry in (entry for entry in plan.entries if entry.is_matrix):
        whole = found[entry.name] = torch.full(entry.shape, torch.nan)
        stack = whole if whole.ndim == 3 else whole[None]
        parts = split_parts(entry, stack.mT if entry.transposed else stack)
        for shard in checkpoint.read(by_entry[entry.name]):
            values = shard.values
            values = values.dequantize() if isinstance(values, QuantizedTensor) else values
            parts[shard.part][shard.first_expert : shard.first_expert + len(values)] = values
    return found


def error(values, expected):
    """Compute the relative error in the Frobenius norm."""
    return ((values.float() - expected.float()).norm() / expected.float().norm()).item()
