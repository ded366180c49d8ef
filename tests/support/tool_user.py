"""A tiny random MoE that often calls tools. Each whole call is one token of its vocabulary."""

import json

import torch

import tiny

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|turn|>assistant: ",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|end|>", "content": "text"},
    },
}
CALLS = [
    f"<tool_call>{json.dumps({'name': 'add', 'arguments': {'a': a}})}</tool_call>" for a in (1, 7)
]


def save(folder, **changes):
    """Save the model with its tokenizer. About half of its tokens are calls or end a turn."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(CALLS)
    tokenizer.pad_token = "<|turn|>"
    tokenizer.chat_template = TEMPLATE
    tokenizer.response_template = RESPONSE_TEMPLATE
    model = tiny.model("qwen3_moe", vocab_size=len(tokenizer), **changes)
    likely = [tiny.END, *tokenizer.convert_tokens_to_ids(CALLS)]
    with torch.no_grad():  # The first hidden dimension is about constant, and acts as a bias.
        model.model.embed_tokens.weight[:, 0] = 16
        model.model.norm.weight[0] = 1
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[likely, 0] = torch.tensor([0.8, 0.78, 0.76])
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


CODE = '''
import asyncio
import json
import sqlite3


def add(a: int) -> int:
    """Add two.

    Args:
        a: a number.
    """
    return a + 2


class Counter:
    """An environment in TRL's convention, with a connection that cannot be pickled."""

    built = 0

    def __init__(self):
        Counter.built += 1
        self.database = sqlite3.connect(":memory:", check_same_thread=False)

    def reset(self, start, **row):
        self.total = start
        return f" Start at {start}."

    async def add(self, a: int) -> int:
        """Add to the total.

        Args:
            a: a number.
        """
        await asyncio.sleep(0)
        self.total += a
        return self.total

    @property
    def doubled(self):
        return 2 * self.total

    def get_reward(self):
        return self.total


def doubled(prompts, completions, environments, **columns):
    return [
        {"score": env.doubled, "seen": prompt + completion}
        for prompt, completion, env in zip(prompts, completions, environments, strict=True)
    ]


def results(messages):
    return sum(int(m["content"]) for m in messages if m["role"] == "tool")
'''
"""A user's file of tools, environments and rewards for this model."""
