"""Run two turns with verifiers' token client, and print them as JSON.

python renderers_client.py URL MODEL_FOLDER TOOLS_JSON
"""

import asyncio
import json
import sys

from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from renderers.client import generate
from renderers.qwen3 import Qwen3Renderer
from transformers import PreTrainedTokenizerFast

_KEPT = (
    "prompt_ids",
    "completion_ids",
    "completion_logprobs",
    "reasoning_content",
    "finish_reason",
)


async def main(url, folder, tools):
    http = DefaultAsyncHttpxClient(trust_env=False)
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http)
    renderer = Qwen3Renderer(PreTrainedTokenizerFast.from_pretrained(folder))
    shared = {"client": client, "renderer": renderer, "model": folder, "tools": tools}
    shared |= {"messages": [{"role": "user", "content": "2+2?"}], "cache_salt": "0", "priority": 1}
    params = {"temperature": 16.0, "seed": 1}
    params |= {"top_k": -1, "min_p": 0.0, "return_token_ids": True}  # prime-rl's defaults
    first = await generate(**shared, sampling_params=params)
    ids = first["prompt_ids"], first["completion_ids"]
    bridged = renderer.bridge_to_next_turn(*ids, [{"role": "tool", "content": "4"}], tools=tools)
    # verifiers adds this to every turn that it has bridged.
    params["routed_experts_prompt_start"] = sum(map(len, ids)) - 1
    second = await generate(**shared, sampling_params=params, prompt_ids=bridged.token_ids)
    return [
        {key: turn[key] for key in _KEPT}
        | {"calls": [[call.name, call.arguments] for call in turn["tool_calls"]]}
        for turn in (first, second)
    ]


url, folder, tools = sys.argv[1:]
print(json.dumps(asyncio.run(main(url, folder, json.loads(tools)))))
