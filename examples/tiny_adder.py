"""Make a tiny MoE that can add in part, as a model to try RL on in seconds.

python examples/tiny_adder.py FOLDER [ACCURACY]

It is taught sums of terms up to 19 until it samples the right answer that share of the time, by
default about half, and never sees those that the arithmetic task holds out.
"""

import sys

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

from lowroll.tasks import arithmetic

LARGEST = 19
SYMBOLS = "0123456789+=."


def tokenizer() -> PreTrainedTokenizerFast:
    inner = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(SYMBOLS)}, []))
    inner.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=".")


def teach(folder: str, target: float = 0.45) -> None:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        vocab_size=len(SYMBOLS),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        max_position_embeddings=32,
        eos_token_id=SYMBOLS.index("."),
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    pairs, _ = arithmetic.problems(LARGEST)
    ids = torch.tensor([[SYMBOLS.index(s) for s in f"{q}{a}".ljust(9, ".")] for q, a in pairs])
    answers = torch.tensor([[len(q) <= i <= len(q + a) for i in range(1, 9)] for q, a in pairs])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=1.0, betas=(0.9, 0.98))
    accuracy = 0.0
    while accuracy < target:
        rows = torch.randint(len(ids), (64,))
        logprobs = model(ids[rows, :-1]).logits.log_softmax(-1).gather(2, ids[rows, 1:, None])
        logprobs = (logprobs[..., 0] * answers[rows]).sum(1)
        (-logprobs.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        accuracy += 0.1 * (logprobs.exp().mean().item() - accuracy)
    model.bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)


if __name__ == "__main__":
    teach(sys.argv[1], *map(float, sys.argv[2:]))
