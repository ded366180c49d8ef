"""The plugin that verl loads. It changes no behaviour until a setting names `lowroll`.

It adds a trainer `lowroll_X` for each of verl's, the rollout backend `lowroll`, and a checkpoint
engine `lowroll_X` for each of verl's. Every verl process imports this module, so all that is heavy
waits until it is needed.
"""

import importlib
from collections.abc import Sequence
from contextlib import suppress

import torch
import wrapt
from torch import Tensor
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplicaRegistry

import lowroll
from lowroll.integrations.verl.checkpoint_engine import register

__all__ = ["register", "scaled_fp8_blockwise"]

_TRANSPORTS = ("nccl", "nixl", "mooncake", "kimi_ckpt_engine")


def scaled_fp8_blockwise(
    data_hp: Tensor, weight_block_size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Quantize to E4M3 codes, and the fp32 grid of scales that multiply them.

    This can replace verl's function of the same name. It takes any shape, stacks of experts too.
    The grid has a last axis of 1, which verl's callers squeeze away.
    """
    rows, columns = weight_block_size
    quantized = lowroll.quantize(data_hp, "fp8_block", block=(rows, columns))
    return quantized.codes.view(torch.float8_e4m3fn), quantized.scale[..., None]


for _transport in _TRANSPORTS:
    with suppress(ValueError):  # its library is not installed
        register(_transport)

RolloutReplicaRegistry.register(
    "lowroll", lambda: importlib.import_module(f"{__name__}.rollout").LowrollReplica
)
# verl has no public way to add the adapter that goes with a replica.
base._ROLLOUT_REGISTRY["lowroll", "async"] = f"{__name__}.rollout.LowrollAdapter"

# verl's trainers import every training engine, which a server's process must not.
wrapt.register_post_import_hook(
    lambda _: importlib.import_module(f"{__name__}.trainers"), "verl.trainer.ppo.v1"
)
