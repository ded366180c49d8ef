"""Qwen3-30B-A3B with random weights: a twelfth of it in BF16, or all of it in NVFP4.

The twelfth has 4 of its 48 layers, at their real widths. The vocabulary is a twelfth too, so that
the LM head has its real share of a token's work.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

import lowroll

from gpu_engine import QWEN
from harness import GRANITE, TOY, peers, report
from workloads import Work

LAYERS, VOCABULARY = (1, 512) if TOY else (4, 12_672)


def _random_model(config: PreTrainedConfig) -> PreTrainedModel:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Tokens then differ enough in every layer to be spread over all experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=10)
    return model


def qwen_folder() -> Path:
    """Return the twelfth's folder, writing its 5 GB at the first call."""
    config = copy.deepcopy(QWEN)
    config.num_hidden_layers = LAYERS
    config.vocab_size = VOCABULARY
    folder = peers.peer_folder("Qwen3's shape", config.to_json_string())
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _random_model(config).save_pretrained(draft := Path(scratch, "model"))
            draft.rename(folder)
    return folder


def write_whole(folder: Path) -> None:
    """Write all 48 layers in NVFP4, which takes 18 GB, with Granite's tokenizer.

    One layer is converted, and stored under each layer's names.
    """
    config = copy.deepcopy(QWEN)
    layers, config.num_hidden_layers = 2 if TOY else 48, 1
    config.vocab_size = VOCABULARY if TOY else config.vocab_size
    lowroll.convert(_random_model(config), folder, "nvfp4")
    AutoTokenizer.from_pretrained(GRANITE).save_pretrained(folder)
    tensors = {}
    for path in list(folder.glob("*.safetensors")):
        tensors |= load_file(path, backend="pread")
        path.unlink()
    own = {name: tensors.pop(name) for name in list(tensors) if ".layers.0." in name}
    weight_map = {}
    for layer in range(layers):
        tensors |= {name.replace(".0.", f".{layer}.", 1): each for name, each in own.items()}
        save_file(tensors, folder / (file := f"model-{layer}.safetensors"))
        weight_map |= dict.fromkeys(tensors, file)
        tensors = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    stored = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": layers}
    ignored = stored["quantization_config"]["ignore"]
    ignored += [
        n.replace(".0.", f".{i}.", 1) for i in range(1, layers) for n in ignored if ".0." in n
    ]
    (folder / "config.json").write_text(json.dumps(stored))


def within_vocabulary(work: Work) -> Work:
    """Adapt a workload that another model's tokenizer made."""
    prompts, n, tokens = work
    return [[token % VOCABULARY for token in prompt] for prompt in prompts], n, tokens


if __name__ == "__main__":
    write_whole(Path(sys.argv[1]))
    report()
