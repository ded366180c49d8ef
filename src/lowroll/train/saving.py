"""The saving of a policy as a transformers model, with any adapter both merged and on its own."""

from pathlib import Path
from typing import Any

import torch

from lowroll.checkpoint import adapters
from lowroll.checkpoint.writer.jobs import WritePlanner
from lowroll.checkpoint.writer.shard_files import ShardFiles
from lowroll.checkpoint.writer.source import open_source
from lowroll.checkpoint.writer.spec import OutputSpec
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
    """Say whether a policy is a PEFT model."""
    return hasattr(policy, "disable_adapter")


@torch.no_grad()
def save_policy(policy: Any, folder: Path, ranks: Ranks) -> None:
    """Write what `convert` would for `bf16`, which leaves each tensor in its own dtype.

    Every rank gathers every tensor, one at a time, and writes those of its own files.
    """
    hf_model = meta_model(read_config(policy))
    plan = make_plan(hf_model)
    source = open_source(policy, hf_model, plan, all_gather=True)
    planner = WritePlanner(source.checkpoint, source.checkpoint.inventory(plan), OutputSpec(plan))
    jobs = list(planner.jobs(CalibratedScales.empty()))
    files = ShardFiles(folder, (header for job in jobs for header in job.headers), SHARD_BYTES)
    if ranks.is_rank_zero:
        files.create()
    ranks.barrier()
    own_files = set(list(files.sizes)[ranks.rank :: ranks.world_size])
    chunks = (chunk for job in jobs for chunk in job.chunks)
    files.write_all(chunk for chunk in chunks if files.weight_map[chunk.name] in own_files)
    if has_adapters(policy):
        _save_adapter(policy, hf_model.config.dtype, folder / adapters.FOLDER, ranks)
    if ranks.is_rank_zero:
        source.write_metadata(folder, {})
        source.warn_of_rounding(plan, _USE_THE_ADAPTER)


def _save_adapter(policy: Any, dtype: torch.dtype, folder: Path, ranks: Ranks) -> None:
    state_dict = {name: full_tensor(p) for name, p in policy.named_parameters() if ".lora_" in name}
    digest = adapters.base_digest(policy)
    if ranks.is_rank_zero:
        policy.save_pretrained(folder, state_dict=state_dict, save_embedding_layers=False)
        adapters.save_base_info(folder, dtype, digest)
