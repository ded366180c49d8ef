"""Prompts from the command line or a file, as token ids, before any weights are loaded."""

from collections.abc import Sequence

from lowroll.checkpoint import load_tokenizer
from lowroll.engine.text import Text
from lowroll.planning import Model, family_of, read_config
from lowroll.tasks.prompts import TextOrChat


def encode_prompts(
    model: Model, prompts: Sequence[TextOrChat], max_tokens: int, raw: bool
) -> list[list[int]]:
    """Text becomes a user's turn in the model's chat template, unless `raw` or it has none."""
    config = read_config(model)
    family_of(config)
    text = Text(load_tokenizer(model), config)
    as_chat = bool(text.require_tokenizer("A text prompt").chat_template) and not raw
    return [
        text.encode(
            [{"role": "user", "content": p}] if as_chat and isinstance(p, str) else p,
            max_tokens,
            f"Prompt {number} of {len(prompts)}",
        )
        for number, p in enumerate(prompts, start=1)
    ]
