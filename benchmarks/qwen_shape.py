"""A twelfth of Qwen3-30B-A3B, with random weights: 4 of its 48 layers, at their real widths.

The vocabulary is a twelfth too, so that the LM head has its real share of a token's work.
"""

import copy
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from gpu_engine import QWEN
from harness import TOY, peers
from workloads import Work

LAYERS, VOCABULARY = (1, 512) if TOY else (4, 12_672)


def qwen_folder() -> Path:
    """Return the model's folder, writing its 5 GB at the first call."""
    config = copy.deepcopy(QWEN)
    config.num_hidden_layers = LAYERS
    config.vocab_size = VOCABULARY
    folder = peers.peer_folder("Qwen3's shape", config.to_json_string())
    if not folder.exists():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # Tokens then differ enough in every layer to be spread over all experts.
        torch.nn.init.normal_(model.get_input_embeddings().weight, std=10)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            model.save_pretrained(draft := Path(scratch, "model"))
            draft.rename(folder)
    return folder


def within_vocabulary(work: Work) -> Work:
    """Adapt a workload that another model's tokenizer made."""
    prompts, n, tokens = work
    return [[token % VOCABULARY for token in prompt] for prompt in prompts], n, tokens
