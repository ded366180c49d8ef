"""A program for one of two ranks, which trains FSDP2 policies in exact mode beside whole ones.

python exact_ranks.py RANK STORE CASE
"""

import copy
import os
import sys
from datetime import timedelta
from functools import partial

import peft
import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from lowroll import Engine, LowrollError, make_exact, score
from lowroll.policy import scoring
from lowroll.policy.exact import forward
from lowroll.policy.trainer_model import checkpoint_activations, decoder_layers
from lowroll.train.ranks import leave_process_group

import families
import tiny
from checks import assert_exact, assert_gradients_match

RANK, STORE, CASE = int(sys.argv[1]), sys.argv[2], sys.argv[3]
PROMPTS = [[5, 6, 7], [8, 9], list(range(20, 40)), [5, 6, 7, 8], [3]]
SHARES = slice(0, 1), slice(1, None)
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
LORA = peft.LoraConfig(
    r=3,
    target_modules=["q_proj", "o_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    modules_to_save=["norm"],
    init_lora_weights=False,
)

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.set_num_threads(1)
distributed.init_process_group(
    "gloo", f"file://{STORE}", rank=RANK, world_size=2, timeout=timedelta(minutes=2)
)
MESH = init_device_mesh("cpu", (2,))
# The ranks then differ in how many passes `score` would make, and in how many chunks the head runs.
scoring.BATCH_TOKENS, forward._HOST_LOGITS = 30, 5 * tiny.VOCABULARY


def shard(policy, layers=True, mesh=MESH, **options):
    for unit in (*(decoder_layers(policy) if layers else ()), policy):
        fully_shard(unit, mesh=mesh, **options)
    return policy


def sample(engine):
    return engine.generate(PROMPTS, max_tokens=4, ignore_eos=True)


def loss(policy, rollouts):
    return torch.cat(score(policy, rollouts)).exp().sum()


def backward(policy, rollouts):
    """Accumulate two micro-batches. With LoRA, a reference pass comes before each backward pass."""
    for factor in (1, 2):
        total = factor * loss(policy, rollouts)
        if isinstance(policy, peft.PeftModel):
            with policy.disable_adapter(), torch.no_grad():
                score(policy, rollouts)
        total.backward()


def check(policy, wrap=shard, shards_first=True, gives_engine=True, steps=2, tolerance=1e-5):
    """Train a sharded policy, and compare it at each step with a whole one on the joined batch."""
    whole = make_exact(copy.deepcopy(policy), "nvfp4")
    if shards_first:
        wrap(policy)
    engine = Engine(policy, "nvfp4")
    make_exact(policy, engine if gives_engine else "nvfp4")
    if not shards_first:
        wrap(policy)
    optimizer = torch.optim.SGD(policy.parameters(), lr=1.0)
    before = None
    for _ in range(steps):
        rollouts = sample(engine)
        assert before is None or not torch.equal(before, rollouts[0].logprobs)
        before = rollouts[0].logprobs
        assert_exact(policy, rollouts[SHARES[RANK]])
        for _ in range(2):  # the second mini-batch is ahead of the engine
            whole.load_state_dict({k: gathered(v) for k, v in policy.state_dict().items()})
            whole.zero_grad()
            backward(whole, rollouts)
            backward(policy, rollouts[SHARES[RANK]])
            trained = {name: p for name, p in policy.named_parameters() if p.grad is not None}
            assert all(p.grad.placements == p.placements for p in trained.values())
            assert_gradients_match(
                {name: 2 * p.grad.full_tensor() for name, p in trained.items()},
                {name: p.grad for name, p in whole.named_parameters() if p.grad is not None},
                tolerance,
            )
            optimizer.step()
            optimizer.zero_grad()
        engine.sync(policy)
    return engine


def gathered(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class WholeTensors(TorchDispatchMode):
    """Finds the most tensors of one shape that have memory at a time."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.storages, self.most = shape, set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_real = type(result) is torch.Tensor and result.is_cpu and all(result.stride())
        if is_real and result.shape == self.shape:
            self.storages.add(StorageWeakRef(result.untyped_storage()))
            self.most = max(self.most, sum(not each.expired() for each in self.storages))
        return result


def check_memory_and_refusals():
    policy = shard(tiny.model("granitemoe", num_hidden_layers=6))
    engine = Engine(policy, "fp8")
    rollouts = sample(engine)[SHARES[RANK]]
    experts = policy.model.layers[0].block_sparse_moe.experts.gate_up_proj
    with WholeTensors(experts.shape) as whole:
        make_exact(policy, engine)
        loss(policy, rollouts).backward()
        experts.data.mul_(2)
        loss(policy, rollouts).backward()
    assert 1 <= whole.most <= 3, whole.most

    # One rank's engine gets other weights before a forward pass, and all do before a backward pass.
    engine.sync(policy)
    rollouts, other = sample(engine)[SHARES[RANK]], tiny.model("granitemoe", num_hidden_layers=6)
    if RANK:
        engine.sync(other)
    assert_exact(policy, rollouts)
    engine.sync(policy)
    total = loss(policy, rollouts)
    engine.sync(other)
    with pytest.raises(LowrollError, match="replaced or moved between this forward pass"):
        total.backward()
    with pytest.raises(LowrollError, match="Every rank of a sharded policy must score"):
        score(policy, rollouts * RANK)

    rounding = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    with pytest.raises(LowrollError, match="leave output_dtype out"):
        score(make_exact(shard(tiny.model("llama"), mp_policy=rounding)), rollouts)


def with_lora(config=LORA):
    torch.manual_seed(0)
    return peft.get_peft_model(checkpointed(families.model("granitemoe")), config)


def checkpointed(model):
    checkpoint_activations(model)
    return model


def layers_and_root():
    tied = families.model("granitemoe", tie_word_embeddings=True)
    check(checkpointed(tied), partial(shard, mp_policy=BF16))
    check_memory_and_refusals()


def wrappers():
    check(families.model("deepseek_v3"), shards_first=False, steps=3)
    replicated = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    check(families.model("llama"), partial(shard, mesh=replicated), gives_engine=False, steps=1)
    check(with_lora(), partial(shard, mp_policy=BF16))
    dora = peft.LoraConfig(r=3, target_modules=["o_proj"], use_dora=True, init_lora_weights=False)
    check(with_lora(dora), partial(shard, layers=False, mp_policy=BF16), steps=1)


def every_family():
    for name in families.SETTINGS:
        check(checkpointed(families.model(name)), steps=1, tolerance=1e-3)


globals()[CASE]()
leave_process_group()
