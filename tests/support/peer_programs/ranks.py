"""A program for one of two ranks, which halves the weights and syncs from DDP and from FSDP2.

python ranks.py RANK URL MODEL STORE
"""

import os
import sys

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import lowroll
from lowroll.train.ranks import leave_process_group

rank, url, folder, store = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
policy = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
engine = lowroll.Engine(folder, "fp8")
remote = lowroll.connect(url)


def logprobs():
    return engine.generate([[1, 2, 3]], max_tokens=4)[0].logprobs.tolist()


before = logprobs()
for parameter in policy.parameters():
    parameter.data.mul_(0.5)
engine.sync(torch.nn.parallel.DistributedDataParallel(policy))
halved = logprobs()
fully_shard(policy, mesh=distributed.device_mesh.init_device_mesh("cpu", (2,)))
engine.sync(policy)
assert logprobs() == halved != before

# Rank 0 fails early, and must not leave the other waiting.
first, *rest = policy.state_dict().items()
with pytest.raises(lowroll.LowrollError, match="Unknown tensor" if rank == "0" else "first rank"):
    remote.sync([("nothing", first[1]), *rest])
assert remote.sync(policy) == 1
leave_process_group()
