"""Send an update through verl's own classes and the plugin that it finds, and save what arrives.

python verl_engine.py MODEL LAYOUT OUT
"""

import asyncio
import sys

import pytest
import torch
import transformers
import verl  # noqa: F401
from safetensors.torch import save_file

assert "lowroll.integrations.verl" in sys.modules

from verl.checkpoint_engine import CheckpointEngineRegistry  # noqa: E402
from verl.utils import fp8_utils  # noqa: E402

import lowroll  # noqa: E402
from lowroll.integrations.verl import register, scaled_fp8_blockwise  # noqa: E402

folder, layout, out = sys.argv[1:]
policy = transformers.AutoModelForCausalLM.from_pretrained(folder)

register("naive")  # the only one of verl's transports that needs no GPU
options = {"is_master": True, "bucket_size": 2**20, "layout": layout}
with pytest.raises(lowroll.LowrollError, match="codes for weights"):
    CheckpointEngineRegistry.new("lowroll_naive", rollout="vllm", **options)
engine = CheckpointEngineRegistry.new("lowroll_naive", rollout="sglang", **options)
engine.send_weights(iter(policy.state_dict().items()), global_steps=1)
save_file(arrived := dict(engine.receive_weights(global_steps=1)), out)


async def by_verls_helper(weights):
    helper = fp8_utils.FP8QuantizerHelper({"weight_block_size": [128, 128]})
    return {name: tensor async for name, tensor in helper.quant_weights_by_name(weights)}


torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
weights = [(n, p.data) for n, p in policy.named_parameters() if "self_attn" in n and "proj" in n]
theirs = asyncio.run(by_verls_helper(weights))
fp8_utils.scaled_fp8_blockwise = scaled_fp8_blockwise
ours = asyncio.run(by_verls_helper(weights))
assert {n: (t.shape, t.dtype) for n, t in ours.items()} == {
    n: (t.shape, t.dtype) for n, t in theirs.items()
}
for name, weight in weights:
    assert torch.equal(ours[name].view(torch.uint8), lowroll.quantize(weight, "fp8").codes)
    torch.testing.assert_close(ours[f"{name}_scale_inv"], theirs[f"{name}_scale_inv"])
