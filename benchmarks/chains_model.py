"""A small Qwen3-MoE with 64 experts, of which 8 run, taught the task of chains.py in part."""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

from chains import ALLOWED, LAG, LETTERS, PREFERENCES, PROMPT_LENGTH, demonstrations
from harness import TOY

CONFIG = Qwen3MoeConfig(
    vocab_size=len(LETTERS),
    hidden_size=64,
    num_hidden_layers=1 if TOY else 4,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=32,
    num_experts=8 if TOY else 64,
    num_experts_per_tok=8,
    moe_intermediate_size=32,
    norm_topk_prob=True,
    max_position_embeddings=128,
    initializer_range=0.05,
)


def teach(folder: Path, target: float) -> None:
    """Train on the teacher's probabilities, until about `target` of the answers would be right."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.98), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 1500 / (step + 1)))
    accuracy = 0.0
    while accuracy <= target:
        ids = torch.tensor(demonstrations(rng, 8))
        output = model(ids[:, :-1], output_router_logits=True)
        earlier, last = ids[:, PROMPT_LENGTH - LAG : -LAG], ids[:, PROMPT_LENGTH - 1 : -1]
        logprobs = output.logits[:, PROMPT_LENGTH - 1 :].log_softmax(-1)
        logprobs = logprobs.gather(2, torch.tensor(ALLOWED)[earlier, last])
        loss = -(logprobs @ torch.tensor(PREFERENCES)).mean()
        (loss + 0.01 * output.aux_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        accuracy += 0.1 * (logprobs.exp().sum(2).prod(1).mean().item() - accuracy)
    model.bfloat16().save_pretrained(folder)
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(LETTERS)}, []))
    letters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
