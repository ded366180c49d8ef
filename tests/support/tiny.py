"""Tiny random models, with widths that neither a block nor a vector divides."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END = 256
MERGED = 258  # the token "ab"; "a" and "b" are tokens too
VOCABULARY = 259

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 144,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": None,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "granitemoe": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        **_MULTIPLIERS,
    },
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 136,
        "head_dim": 40,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "granite": _MULTIPLIERS,
    "llama": {"attention_bias": True, "rope_parameters": _YARN},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "num_key_value_heads": 6},
    "qwen3_5_text": LINEAR_ATTENTION,
}


GROUPED = {
    "hidden_size": 192,
    "intermediate_size": 160,
    "moe_intermediate_size": 96,
    "head_dim": 32,
}
"""Widths that the groups of the 4-bit and MX formats divide, though a block does not."""


BLOCKS = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_experts": 4,
}
"""Widths that FP8's blocks divide, as servers need."""


def config(model_type, **changes):
    return AutoConfig.for_model(model_type, **{**_COMMON, **FAMILIES[model_type], **changes})


@torch.no_grad()
def randomize(model, seed=0):
    """Draw weights large enough for every layer to matter, with no unit norm and no zero bias."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            values = noise * tensor.shape[-1] ** -0.5
        else:
            values = noise * 0.2 + ("norm" in name)
        tensor.copy_(values.bfloat16())
    return model


def model(model_type, seed=0, **changes):
    """Build a transformers model in fp32 whose weights BF16 holds exactly."""
    built = AutoModelForCausalLM.from_config(config(model_type, **changes), dtype=torch.float32)
    return randomize(built, seed).eval()


def tokenizer():
    """Build a tokenizer with a token for each byte, two special tokens and one merge."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>", "<|turn|>", "ab"]
    inner = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [("a", "b")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|end|>", "<|turn|>"])
    template = (
        "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|end|>", chat_template=template
    )


def save(hf_model, folder, **options):
    """Save a model in BF16, with the tokenizer. The model is left in BF16."""
    hf_model.bfloat16().save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder
