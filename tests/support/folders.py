"""Looking into checkpoints, and spoiling them."""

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
    """Quietly, and calibrated if need be. Returns the folder."""
    if options.get("activations") == "static" or options.get("kv_format") == "fp8":
        options.setdefault("calibration", PROMPTS)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return lowroll.convert(model, out, format, **options).path


def sample(engine):
    return engine.generate([[1, 2, 3], [7]], max_tokens=6, ignore_eos=True)


def tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def declared(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))


def edit_declared(folder, **changes):
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(changes))


def edit_weights(folder, edit):
    weights = tensors(folder)
    edit(weights)
    save_file({name: t.contiguous() for name, t in weights.items()}, folder / "model.safetensors")


def matrices(folder):
    """Every matrix as lowroll reads it, in fp32, named and laid out as transformers holds it."""
    checkpoint, plan = Checkpoint(folder), lowroll.plan(folder, "bf16")
    placed, found = checkpoint.inventory(plan).placed, {}
    for entry in (entry for entry in plan.entries if entry.is_matrix):
        whole = found[entry.name] = torch.full(entry.shape, torch.nan)
        stack = whole if whole.ndim == 3 else whole[None]
        targets = split_parts(entry, stack.mT if entry.transposed else stack)
        for part in checkpoint.read(placed[entry.name]):
            values = part.values
            values = values.dequantize() if isinstance(values, QuantizedTensor) else values
            targets[part.half][part.first : part.first + len(values)] = values
    return found


def error(values, expected):
    return ((values.float() - expected.float()).norm() / expected.float().norm()).item()
