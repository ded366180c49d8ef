"""A reward for verl, which also records what the first rollout server holds at each step.

It writes served-STEP.json: logprobs for lowroll's engine, and for vLLM its tensors' checksums.
"""

import json
import os
from pathlib import Path

import ray

IDS = [(7 * i * i + 3) % 250 for i in range(24)]


async def compute_score(solution_str, **_):
    if name := os.environ.get("OBSERVED_SERVER"):
        await observe(name, ray.get_actor(name))
    return sum(letter in "aeiou" for letter in solution_str) + len(solution_str) / 100


async def observe(name, server):
    output = await server.generate.remote(
        request_id=os.urandom(8).hex(),
        prompt_ids=IDS,
        sampling_params={"max_tokens": 1, "prompt_logprobs": 0},
    )
    path = Path(f"served-{output.extra_fields['global_steps']}.json").absolute()
    if path.exists():
        return
    path.write_text(json.dumps([row[0] for row in output.extra_fields["prompt_logprobs"][:-1]]))
    if name.startswith("vllm"):

        def save_checksums(worker):
            from vllm_checksums import checksums

            path.write_text(json.dumps(checksums(worker.get_model())))

        await server.collective_rpc.remote(save_checksums)
