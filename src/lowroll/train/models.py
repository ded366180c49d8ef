"""Building a run's engine and policy, once it is clear that they will fit."""

import math
import re
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from lowroll import compat
from lowroll.checkpoint.writer.companions import download_companions
from lowroll.engine import Engine
from lowroll.engine.loading import is_quantized
from lowroll.errors import LowrollError, short_message
from lowroll.planning import Entry, Plan, Role, needs_calibration, read_config
from lowroll.planning.keep import match_keep
from lowroll.policy import make_exact, trainer_model
from lowroll.remote import connect
from lowroll.sync import RolloutEngine
from lowroll.train.config import Config
from lowroll.train.optimizer import AdamW
from lowroll.train.ranks import Ranks
from lowroll.train.task import Task
from lowroll.utils import memory
from lowroll.utils.devices import device_type, resolve_device

_CALIBRATION_PROMPTS = 64
_LAYER_ACTIVATIONS = 60  # the fp32 values that a token leaves in a layer, in hidden sizes


def checked_plan(config: Config, ranks: Ranks) -> Plan:
    """Plan the rollouts' precision, and refuse a run that cannot work before anything is loaded."""
    if config.is_exact and ranks.world_size > 1:
        raise LowrollError("Exact mode cannot shard the policy. Use one rank, or handling = 'tis'.")
    if config.lora.rank and not find_spec("peft"):
        raise LowrollError("LoRA needs peft: install lowroll's `lora` extra.")
    if is_quantized(config.model, read_config(config.model)):
        message = f"{config.model} is quantized. Training starts from the model that is not."
        raise LowrollError(message)
    plan = compat.checked_plan(config.model, config.rollout.precision)
    has_router = any(entry.role is Role.ROUTER for entry in plan.entries)
    if "replay" in config.mismatch.handling and not has_router:
        raise LowrollError(f"Replay needs an MoE model, and {config.model} has no experts.")
    _lora_targets(plan, config.lora.targets)  # refuses a pattern that matches nothing
    first_remedy = "Lower" if config.lora.rank else "Train adapters instead (lora.rank=16), lower"
    remedy = f"{first_remedy} optimizer.micro_batch_tokens, or choose a smaller model."
    needed = _peak_bytes(config, plan, ranks.world_size)
    memory.require(needed, f"training {config.model}", remedy, resolve_device(config.device))
    return plan


def _peak_bytes(config: Config, plan: Plan, world_size: int) -> int:
    """Estimate a rank's peak memory, in the backward pass. LoRA's small adapters are left out."""
    text = read_config(config.model).get_text_config()
    dtype = getattr(torch, config.optimizer.dtype)
    sizes = [math.prod(entry.shape) for entry in plan.entries]

    # Without LoRA, the KL term needs a reference model, and every parameter has a gradient.
    models = 2 if config.grpo.kl_coef and not config.lora.rank else 1
    per_parameter = models * dtype.itemsize
    if not config.lora.rank:
        per_parameter += dtype.itemsize + AdamW.state_bytes(dtype)

    # The backward pass keeps this many hidden sizes for each token and layer.
    if config.checkpoints_activations:
        saved = 1
    elif config.is_exact:
        saved = 10
    else:
        saved = _LAYER_ACTIVATIONS
        per_parameter += 4 if dtype.itemsize == 2 else 0  # the weights' fp32 copies are kept too
    # To those come one whole layer and two rows of logits, all in fp32.
    hidden_sizes = saved * text.num_hidden_layers + _LAYER_ACTIVATIONS
    per_token = 4 * (hidden_sizes * text.hidden_size + 2 * text.vocab_size)
    activations = per_token * config.optimizer.micro_batch_tokens + 8 * max(sizes)

    # A local engine holds a quantized copy, and so does each model in exact mode.
    copies = (0 if config.samples_elsewhere else 1) + (models if config.is_exact else 0)
    return per_parameter * sum(sizes) // world_size + copies * plan.bytes_after + activations


def _kv_cache_tokens(config: Config, task: Task) -> int:
    """Size the KV cache for the samples that run at once. Memory beyond that is the trainer's."""
    longest_prompt = max(len(problem.ids) for problem in (*task.problems, *task.held_out))
    samples = min(128, config.rollout.prompts * config.rollout.n)  # the engine's max_sequences
    prompts = samples // config.rollout.n + 1
    return max(4096, prompts * longest_prompt + samples * (config.rollout.max_tokens + 32))


def resources(config: Config) -> dict[str, int]:
    """Return the resources that each actor asks of Ray."""
    return {"num_cpus": config.cluster.cpus, "num_gpus": int(device_type(config.device) == "cuda")}


def build_engine(config: Config, task: Task, plan: Plan, ranks: Ranks) -> RolloutEngine:
    """Connect to the run's servers, or build its engine, in this process or on Ray.

    A resumed run also builds on the base model, so that calibration finds the same scales again.
    """
    rollout = config.rollout
    if rollout.url:
        shares_memory = rollout.colocate and not rollout.sync_folder
        server = connect(
            ",".join(rollout.url),
            model=rollout.served_model,
            folder=rollout.sync_folder,
            tolerance=rollout.tolerance,
            transport=rollout.transport or ("ipc" if shares_memory else None),
        )
        if config.is_exact and server.about.format != plan.format:
            raise LowrollError(f"Exact mode needs `lowroll serve` with the format {plan.format}.")
        if rollout.colocate and ranks.is_rank_zero:
            server.sleep()  # until the first sync
        return server
    calibrates = needs_calibration(rollout.activations, rollout.kv_format)
    build = partial(
        Engine,
        config.model,
        **rollout.precision.keywords,
        device=config.device,
        calibration=[p.ids for p in task.problems[:_CALIBRATION_PROMPTS]] if calibrates else None,
        kv_cache_tokens=_kv_cache_tokens(config, task),
    )
    if not config.cluster.ray:
        return build()
    from lowroll.train.ray.replicas import Replicas

    # The first rank holds the replicas. The others only help to gather each update.
    return Replicas(config.cluster.replicas if ranks.is_rank_zero else 0, build, resources(config))


def build_policy(
    config: Config,
    engine: RolloutEngine,
    plan: Plan,
    ranks: Ranks,
    source: str | Path,
    trained: bool,
) -> nn.Module:
    """Load the policy from `source`, or if it is not `trained`, the frozen reference model."""
    device = resolve_device(config.device)
    dtype = getattr(torch, config.optimizer.dtype)
    model = trainer_model.load(source, dtype).requires_grad_(trained)
    if trained:
        # Saving copies prediction layers and companion files from the base model, also on resuming.
        model.name_or_path = config.model
        try:
            download_companions(config.model)
        except LowrollError as error:
            message = f"{error} Checkpoints will have only those that are cached."
            warnings.warn(message, stacklevel=1)
    if trained and config.checkpoints_activations:
        trainer_model.checkpoint_activations(model)
    policy = _with_lora(model, config, plan) if trained and config.lora.rank else model
    computes_in_fp32 = dtype is torch.bfloat16 and not trainer_model.has_bf16_matmul(device)
    if ranks.world_size > 1:
        ranks.shard(policy, device, torch.float32 if computes_in_fp32 else dtype)
        return policy
    policy.to(device)
    if config.is_exact and isinstance(engine, Engine):
        make_exact(model, engine)  # which also takes its backend and its calibrated scales
    elif config.is_exact:
        make_exact(model, **config.rollout.precision.keywords)
    elif computes_in_fp32:
        trainer_model.compute_in_fp32(model)
    return policy


def _with_lora(model: nn.Module, config: Config, plan: Plan) -> nn.Module:
    """Wrap a model in PEFT's LoRA adapters."""
    import peft

    entries = _lora_targets(plan, config.lora.targets)
    modules = [e.name.removesuffix(".weight") for e in entries if e.role is Role.LINEAR]
    lora_config = peft.LoraConfig(
        r=config.lora.rank,
        lora_alpha=config.lora.alpha,
        target_modules="|".join(map(re.escape, modules)) or [],
        target_parameters=[e.name for e in entries if e.role is Role.EXPERTS] or None,
    )
    # Activation checkpointing needs its layers to stay in training mode, which `eval` would end.
    modes = {layer: layer.training for layer in trainer_model.decoder_layers(model)}
    torch.manual_seed(config.seed)
    try:
        policy = peft.get_peft_model(model, lora_config).eval()
    except ValueError as error:
        message = f"peft cannot adapt this model: {short_message(error)} Set lora.targets."
        raise LowrollError(message) from error
    for layer, training in modes.items():
        layer.training = training
    return policy


def _lora_targets(plan: Plan, patterns: list[str]) -> list[Entry]:
    """Return the entries that get adapters: by default, the linear layers outside the experts."""
    if not patterns:
        return [entry for entry in plan.entries if entry.role is Role.LINEAR]
    entries = [entry for entry in plan.entries if entry.role in (Role.LINEAR, Role.EXPERTS)]
    try:
        matched = match_keep(patterns, entries)
    except LowrollError as error:
        raise LowrollError(str(error).replace("keep pattern", "lora.targets pattern")) from None
    return [entry for entry in entries if entry.name in matched]
