"""Building a run's engine and policy, once it is clear that they will fit."""

import math
import re
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowroll import compat
from lowroll.checkpoint.writer.companions import download_companions
from lowroll.engine import Engine
from lowroll.engine.loading import is_quantized
from lowroll.errors import LowrollError, short_message
from lowroll.planning import Entry, Plan, Role, read_config
from lowroll.planning.keep import kept_by
from lowroll.policy import make_exact, trainer_model
from lowroll.remote import Remote, connect
from lowroll.train.config import Config
from lowroll.train.optimizer import AdamW
from lowroll.train.ranks import Ranks
from lowroll.train.task import Task
from lowroll.utils import memory
from lowroll.utils.devices import device_type, resolve_device

_CALIBRATION_PROMPTS = 64


def checked_plan(config: Config, ranks: Ranks) -> Plan:
    if config.is_exact and ranks.count > 1:
        raise LowrollError("Exact mode cannot shard the policy. Use one rank, or handling = 'tis'.")
    if config.lora.rank and not find_spec("peft"):
        raise LowrollError("LoRA needs peft: install lowroll's `lora` extra.")
    if is_quantized(config.model, read_config(config.model)):
        raise LowrollError(
            f"{config.model} is quantized. Training starts from the model that is not."
        )
    result = compat.checked_plan(config.model, config.rollout.precision)
    if "replay" in config.mismatch.handling and all(
        e.role is not Role.ROUTER for e in result.entries
    ):
        raise LowrollError(f"Replay needs an MoE model, and {config.model} has no experts.")
    _adapted(result, config.lora.targets)  # which refuses a pattern that matches nothing
    memory.require(
        needed_bytes(config, result, ranks.count),
        f"training {config.model}",
        "Lower optimizer.micro_batch_tokens, or choose a smaller model."
        if config.lora.rank
        else "Train adapters instead (lora.rank=16), lower optimizer.micro_batch_tokens, or choose "
        "a smaller model.",
        resolve_device(config.device),
    )
    return result


def needed_bytes(config: Config, plan: Plan, ranks: int = 1) -> int:
    """A rank's peak, which comes in the backward pass. LoRA's small adapters are left out."""
    text, dtype = (
        read_config(config.model).get_text_config(),
        getattr(torch, config.optimizer.dtype),
    )
    sizes = [math.prod(entry.shape) for entry in plan.entries]
    each = dtype.itemsize
    copies = 1 + bool(config.grpo.kl_coef and not config.lora.rank)
    per_parameter = copies * each + (0 if config.lora.rank else each + AdamW.state_bytes(dtype))
    # fp32 values that a token leaves in a layer, in hidden sizes; and whether widened weights stay.
    kept = 1 if config.checkpoints_activations else 10 if config.is_exact else 60
    per_parameter += 4 * (kept == 60 and each == 2)
    per_token = 4 * ((kept * text.num_hidden_layers + 60) * text.hidden_size + 2 * text.vocab_size)
    quantized = plan.bytes_after * ((not config.samples_elsewhere) + copies * config.is_exact)
    activations = per_token * config.optimizer.micro_batch_tokens + 8 * max(sizes)
    return per_parameter * sum(sizes) // ranks + quantized + activations


def _cached_tokens(config: Config, longest_prompt: int) -> int:
    """Enough for as many samples as an engine runs at once. Memory beyond that is the trainer's."""
    rollout = config.rollout
    samples = min(128, rollout.prompts * rollout.n)
    return max(
        4096, (samples // rollout.n + 1) * longest_prompt + samples * (rollout.max_tokens + 32)
    )


def resources(config: Config) -> dict[str, int]:
    """What each actor asks of Ray."""
    return {"num_cpus": config.cluster.cpus, "num_gpus": int(device_type(config.device) == "cuda")}


def build_engine(config: Config, task: Task, plan: Plan, ranks: Ranks) -> Engine | Remote:
    """From the first model even on resuming, so that calibration finds the same scales again."""
    rollout = config.rollout
    if rollout.url:
        server = connect(
            ",".join(rollout.url),
            model=rollout.served_model,
            folder=rollout.sync_folder,
            tolerance=rollout.tolerance,
        )
        if config.is_exact and server.about.format != plan.format:
            raise LowrollError(f"Exact mode needs `lowroll serve` with the format {plan.format}.")
        return server
    is_static = rollout.activations == "static" or rollout.kv_format == "fp8"
    longest = max(len(problem.ids) for problem in (*task.problems, *task.held_out))
    build = partial(
        Engine,
        config.model,
        **rollout.precision.keywords,
        device=config.device,
        calibration=[p.ids for p in task.problems[:_CALIBRATION_PROMPTS]] if is_static else None,
        kv_cache_tokens=_cached_tokens(config, longest),
    )
    if not config.cluster.ray:
        return build()
    from lowroll.train.ray.replicas import Replicas

    # The other ranks only help to gather each update.
    return Replicas(config.cluster.replicas * ranks.is_first, build, resources(config))


def build_policy(
    config: Config,
    engine: Engine | Remote,
    plan: Plan,
    ranks: Ranks,
    source: str | Path,
    trained: bool,
) -> nn.Module:
    device, dtype = resolve_device(config.device), getattr(torch, config.optimizer.dtype)
    model = trainer_model.load(source, dtype).requires_grad_(trained)
    if trained:
        _remember_origin(model, config.model)
    if trained and config.checkpoints_activations:
        trainer_model.checkpoint_activations(model)
    policy = _with_adapters(model, config, plan) if trained and config.lora.rank else model
    widens = dtype is torch.bfloat16 and not trainer_model.multiplies_bf16(device)
    if ranks.count > 1:
        ranks.shard(policy, device, torch.float32 if widens else dtype)
        return policy
    policy.to(device)
    if config.is_exact and isinstance(engine, Engine):
        make_exact(model, engine)
    elif config.is_exact:
        make_exact(model, **config.rollout.precision.keywords)
    elif widens:
        trainer_model.compute_in_fp32(model)
    return policy


def _remember_origin(model: Any, origin: str) -> None:
    """Saving takes prediction layers and companion files from the first model, even on resuming."""
    model.name_or_path = origin
    try:
        download_companions(origin)
    except LowrollError as error:
        warnings.warn(f"{error} Checkpoints will have only those that are cached.", stacklevel=1)


def _with_adapters(model: nn.Module, config: Config, plan: Plan) -> nn.Module:
    import peft

    entries = _adapted(plan, config.lora.targets)
    modules = [e.name.removesuffix(".weight") for e in entries if e.role is Role.LINEAR]
    adapters = peft.LoraConfig(
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,
        target_modules="|".join(map(re.escape, modules)) or [],
        target_parameters=[e.name for e in entries if e.role is Role.EXPERTS] or None,
    )
    layers = {layer: layer.training for layer in trainer_model.layers_of(model)}
    torch.manual_seed(config.seed)
    try:
        policy = peft.get_peft_model(model, adapters).eval()
    except ValueError as error:
        raise LowrollError(
            f"peft cannot adapt this model: {short_message(error)} Set lora.targets."
        ) from error
    for layer, training in layers.items():
        layer.training = training
    return policy


def _adapted(plan: Plan, patterns: list[str]) -> list[Entry]:
    """By default every linear layer outside the experts."""
    if not patterns:
        return [entry for entry in plan.entries if entry.role is Role.LINEAR]
    entries = [entry for entry in plan.entries if entry.role in (Role.LINEAR, Role.EXPERTS)]
    try:
        matched = kept_by(patterns, entries)
    except LowrollError as error:
        raise LowrollError(str(error).replace("keep pattern", "lora.targets pattern")) from None
    return [entry for entry in entries if entry.name in matched]
