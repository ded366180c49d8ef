"""A tiny model in Qwen's dialect that reasons, calls `add`, and answers once it has the result.

The prompt's last token decides what it says, and the template's variable `cue` sets that token.
"""

from transformers.utils import get_json_schema

import chats
import scripted
import tiny

TOOLS = [get_json_schema(chats.add)]
TWO_CALLS = "".join(
    f'<tool_call>{{"name":"add","arguments":{{"a":{a}}}}}</tool_call>' for a in (5, 6)
)
CALLING = (
    *("<think>", "I add.", "</think>"),
    *("<tool_call>", '{"name": "add", ', '"arguments": {"a": 2}}', "</tool_call>", "<|im_end|>"),
)
_ANSWERING = ("It is ", "four.", "<|endoftext|>")
_TEMPLATE = (
    chats.TOOL_TEMPLATE.replace("<|turn|>", "<|im_start|>")
    .replace("<|end|>", "<|im_end|>")
    .replace("assistant: ", "assistant\n{{ cue or ('=' if messages[-1].role == 'tool' else '') }}")
)


def build():
    """Return the model and its tokenizer. After the cue `&` it makes two calls in one token."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = _TEMPLATE
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer.add_special_tokens(special | {"extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens([*CALLING[:-1], *_ANSWERING[:-1], TWO_CALLS])
    tokenizer.add_tokens(["<tool_response>", "</tool_response>"])
    script = ["\n", *CALLING, "=", *_ANSWERING, "&", TWO_CALLS]
    model = scripted.model(
        [token for text in script for token in tokenizer.encode(text)],
        vocab_size=len(tokenizer),
        eos_token_id=[tokenizer.eos_token_id, tokenizer.pad_token_id],
        max_position_embeddings=1024,
    )
    return model, tokenizer
