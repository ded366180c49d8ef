"""A policy as a model that transformers loads, with any adapters merged and also on their own."""

from pathlib import Path
from typing import Any

import torch

from lowroll.checkpoint import adapters
from lowroll.checkpoint.writer.jobs import WriteJobs
from lowroll.checkpoint.writer.shard_files import ShardFiles
from lowroll.checkpoint.writer.source import open_source
from lowroll.checkpoint.writer.spec import OutputSpec
from lowroll.kernels import select_backend
from lowroll.planning import make_plan, meta_model, read_config
from lowroll.train.ranks import Ranks
from lowroll.weights import CalibratedScales
from lowroll.weights.merging import full_tensor

SHARD_BYTES = 2**30
_USE_THE_ADAPTER = (
    "For the policy as it was trained, give the model that the run started from, with this "
    "checkpoint as adapter= or --adapter."
)


def has_adapters(policy: Any) -> bool:
    return hasattr(policy, "disable_adapter")


@torch.no_grad()
def save_policy(policy: Any, folder: Path, ranks: Ranks) -> None:
    """Write what `convert` would for `bf16`, which leaves each tensor in its own type.

    Every rank gathers every tensor, one at a time, and writes those of its own files.
    """
    hf_model = meta_model(read_config(policy))
    target = OutputSpec(make_plan(hf_model), None, (), "bf16")
    source = open_source(policy, hf_model, target.plan, gathers=True)
    inventory = source.checkpoint.inventory(target.plan)
    jobs = list(
        WriteJobs(source.checkpoint, inventory, target, CalibratedScales(), select_backend("cpu"))
    )
    shards = ShardFiles((header for job in jobs for header in job.headers), SHARD_BYTES)
    if ranks.is_first:
        shards.create(folder)
    ranks.wait()
    own = set(list(shards.sizes)[ranks.index :: ranks.count])
    try:
        for each in (each for job in jobs for each in job.run()):
            if shards.file_of(each.name) in own:
                shards.write(folder, *each)
    finally:
        shards.close(sync=True)
    if has_adapters(policy):
        _save_adapter(policy, hf_model.config.dtype, folder / adapters.FOLDER, ranks)
    if ranks.is_first:
        source.write_beside_weights(folder, {})
        source.warn_of_rounding(target.plan, _USE_THE_ADAPTER)


def _save_adapter(policy: Any, dtype: torch.dtype, folder: Path, ranks: Ranks) -> None:
    trained = {n: full_tensor(p) for n, p in policy.named_parameters() if ".lora_" in n}
    base = adapters.Base(dtype, adapters.base_digest(policy))
    if ranks.is_first:
        policy.save_pretrained(folder, state_dict=trained, save_embedding_layers=False)
        base.save(folder)
