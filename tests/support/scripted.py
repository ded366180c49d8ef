"""Models that say what they are told to, and a tokenizer for which context matters."""

from transformers import LlamaTokenizer

import tiny


def model(script, model_type="llama", **changes):
    """Build a model that follows each token of the script with the next."""
    hf_model = tiny.model(
        model_type, **{"num_hidden_layers": 1, "attention_bias": False, **changes}
    )
    embedding = hf_model.model.embed_tokens.weight.data
    for parameter in (*hf_model.model.layers.parameters(), hf_model.lm_head.weight):
        parameter.data.zero_()
    hf_model.lm_head.weight.data[script[1:]] = 30 * embedding[script[:-1]]
    return hf_model


def llama_tokenizer():
    """Build a tokenizer like Llama's, with byte fallback and a ▁ that a first word loses."""
    words = ("a", "b", "c")
    pieces = ["<unk>", "<s>", "</s>", "<x>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *words, *(f"▁{word}" for word in words)]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocabulary, [("▁", word) for word in words], add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<x>"]})
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.content }}{% endfor %}"
    return tokenizer
