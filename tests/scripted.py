"""Models that say what they are told to."""

import tiny


def model(script, model_type="llama", **changes):
    """After each token of the script, it says the next."""
    stock = tiny.model(model_type, **{"num_hidden_layers": 1, "attention_bias": False, **changes})
    embedding = stock.model.embed_tokens.weight.data
    for parameter in (*stock.model.layers.parameters(), stock.lm_head.weight):
        parameter.data.zero_()
    stock.lm_head.weight.data[script[1:]] = 30 * embedding[script[:-1]]
    return stock
