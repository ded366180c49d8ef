"""What episodes are tested with: environments, and an engine that says what it is told to."""

import json
import zlib

import torch

from lowroll import Rollout

import tiny

TOOL_TEMPLATE = (
    "{% if tools %}<|turn|>system: {{ tools | map(attribute='function.name') | join(' ') }}<|end|>"
    "{% endif %}{{ mood }}{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)


def tool_tokenizer():
    """Build the tiny tokenizer, with a template whose calls are in Hermes' format."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    return tokenizer


def chats(*texts):
    return [[{"role": "user", "content": text}] for text in texts]


def call(name, /, **arguments):
    """Write a tool call as the model would."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Echo:
    """An environment that never ends, and whose answer depends on all of the turn."""

    def __init__(self, prompt):
        self.prompt = prompt

    def step(self, message):
        digest = zlib.crc32(message["content"].encode())
        return [{"role": "user", "content": str(digest)[: 1 + digest % 7]}]


class Parrot:
    """A remote engine whose script is the prompt: the turns of its first message, split at `|`.

    Once they are used up it says "Done."
    """

    def __init__(self, max_model_len=10**5):
        self.max_model_len = max_model_len
        self.tokenizer = tool_tokenizer()

    def generate(self, prompts, *, n, max_tokens, finished, **settings):
        (ids,) = prompts
        text = self.tokenizer.decode(ids)
        script = text.split("<|turn|>user: ")[1].split("<|end|>")[0].split("|")
        turn = text.count("<|turn|>assistant: ") - 1
        said = self.tokenizer.encode([*script[turn:], "Done."][0] + "<|end|>")
        for index in range(n):
            rollout = Rollout(
                prompt_ids=list(ids),
                token_ids=said[:max_tokens],
                logprobs=-torch.ones(len(said[:max_tokens])),
                finish_reason="stop" if len(said) <= max_tokens else "length",
            )
            finished(index, rollout)


def same_episodes(these, those):
    """Tell whether two lists of episodes have the same tokens, bits, experts and messages."""

    def fields(rollout):
        tensors = rollout.logprobs, rollout.mask, rollout.experts, rollout.top_logprobs
        lists = [None if tensor is None else tensor.tolist() for tensor in tensors]
        ending = rollout.finish_reason, rollout.text, rollout.sampling
        return rollout.prompt_ids, rollout.token_ids, rollout.messages, *lists, *ending

    return list(map(fields, these)) == list(map(fields, those))
