"""Building a run's engine and policy, once it is clear that they will fit."""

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
from lowroll.engine.loading import ModelLoader, is_quantized
from lowroll.errors import LowrollError, short_message
from lowroll.planning import Plan, Role, needs_calibration, read_config
from lowroll.planning.plans import HEAD_SUFFIX
from lowroll.policy import make_exact, trainer_model
from lowroll.policy.lora import LoraPolicy, lora_policy
from lowroll.remote import connect
from lowroll.sync import RolloutEngine
from lowroll.train.config import STORED, Config
from lowroll.train.memory import adapted_entries, check_memory, kv_cache_tokens
from lowroll.train.ranks import Ranks
from lowroll.train.task import Task
from lowroll.utils.devices import device_type, resolve_device
from lowroll.utils.isolation import warn

_CALIBRATION_PROMPTS = 64
# An engine that only holds the policy's weights samples nothing but its own check at load.
_IDLE_ENGINE = {"kv_cache_tokens": 64, "max_batch_tokens": 16, "max_sequences": 2}


def with_implied_settings(config: Config) -> Config:
    """Settle the defaults that follow from a quantized model, and from unmerged adapters."""
    if is_quantized(config.model, read_config(config.model)):
        lora = config.lora
        if not lora.rank or (lora.merge and "merge" in lora.model_fields_set):
            remedy = "Leave lora.merge out" if lora.rank else "Set lora.rank, such as 16"
            raise LowrollError(
                f"{config.model} is quantized, so only unmerged adapters can be trained on it. "
                f"{remedy}, or start from the model that is not quantized."
            )
        stored = {} if "format" in config.rollout.model_fields_set else {"rollout.format": STORED}
        config = config.updated({"lora.merge": False} | stored)
    mismatch = config.mismatch
    # REINFORCE's importance weights also correct for the step's earlier mini-batches.
    if config.is_exact and "handling" not in mismatch.model_fields_set and not mismatch.bypass:
        config = config.updated({"mismatch.handling": ["exact"]})
    return config


def checked_plan(config: Config, ranks: Ranks) -> Plan:
    """Plan the rollouts' precision, and refuse a run that cannot work before anything is loaded."""
    if config.lora.rank and config.lora.merge and not find_spec("peft"):
        raise LowrollError(
            "Merged LoRA needs peft: install lowroll's `lora` extra, or set lora.merge = false."
        )
    loader = _quantized_source(config)
    plan = loader.plan if loader else compat.checked_plan(config.model, config.rollout.precision)
    has_router = any(entry.role is Role.ROUTER for entry in plan.entries)
    if "replay" in config.mismatch.handling and not has_router:
        raise LowrollError(f"Replay needs an MoE model, and {config.model} has no experts.")
    adapted_entries(config, plan)  # refuses a pattern that matches nothing
    check_memory(config, plan, ranks.world_size)
    return plan


def _quantized_source(config: Config) -> ModelLoader | None:
    """Open a quantized model as the engine will, for its plan and its stored scales."""
    if not is_quantized(config.model, read_config(config.model)):
        return None
    rollout = config.rollout
    return ModelLoader(config.model, None, rollout.precision, as_stored=rollout.format == STORED)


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
        if plan.int8_head and not server.about.format.endswith(HEAD_SUFFIX):
            raise LowrollError(
                "This run holds the LM head in INT8, and the server does not. Start it as "
                "`lowroll serve --quantize-head`; vLLM and SGLang take no such head."
            )
        if config.is_exact and server.about.format != plan.format:
            raise LowrollError(f"Exact mode needs `lowroll serve` with the format {plan.format}.")
        if not config.lora.merge and server.about.format != plan.format:
            warn(
                f"The server holds {server.about.format}, and the adapters are trained on "
                f"{plan.format}. Give rollout.format the server's, for less mismatch."
            )
        if rollout.colocate and ranks.is_rank_zero:
            server.sleep()  # until the first sync
        return server
    cache_tokens = kv_cache_tokens(config, task, plan, ranks.world_size)
    build = partial(_engine_builder(config, task, plan), kv_cache_tokens=cache_tokens)
    if not config.cluster.ray:
        return build()
    from lowroll.train.ray.replicas import Replicas

    # The first rank holds the replicas. The others only help to gather each update.
    return Replicas(config.cluster.replicas if ranks.is_rank_zero else 0, build, resources(config))


def _engine_builder(config: Config, task: Task, plan: Plan) -> "partial[Engine]":
    """Bind what decides an engine's bits. It calibrates unless the model stores all its scales."""
    rollout = config.rollout
    calibrates = any(needs_calibration(e.activations, rollout.kv_format) for e in plan.entries)
    if calibrates and (loader := _quantized_source(config)):
        groups = {entry.group for entry in plan.entries if entry.activations == "static"}
        lacks_kv_scales = rollout.kv_format == "fp8" and not loader.scales.kv
        calibrates = lacks_kv_scales or not groups <= loader.scales.inputs.keys()
    return partial(
        Engine,
        config.model,
        **rollout.engine_keywords,
        device=config.device,
        calibration=[p.ids for p in task.problems[:_CALIBRATION_PROMPTS]] if calibrates else None,
    )


def build_lora_policy(config: Config, task: Task, engine: RolloutEngine, plan: Plan) -> LoraPolicy:
    """Put unmerged adapters on the engine's weights or, if it is elsewhere, on a packed copy."""
    if not isinstance(engine, Engine):
        engine = _engine_builder(config, task, plan)(**_IDLE_ENGINE)
    torch.manual_seed(config.seed)  # every rank starts with the same adapters
    policy = lora_policy(engine, config.lora.rank, config.lora.alpha, config.lora.targets or None)
    if not config.checkpoints_activations:
        policy.gradient_checkpointing_disable()
    return policy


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
        upcasts = computes_in_fp32 and not config.is_exact
        ranks.shard(policy, device, torch.float32 if upcasts else dtype)
    else:
        policy.to(device)
    if config.is_exact and isinstance(engine, Engine):
        make_exact(model, engine)  # which also takes its backend and its calibrated scales
    elif config.is_exact:
        make_exact(model, **config.rollout.precision.keywords)
    elif computes_in_fp32 and ranks.world_size == 1:
        trainer_model.compute_in_fp32(model)
    return policy


def _with_lora(model: nn.Module, config: Config, plan: Plan) -> nn.Module:
    """Wrap a model in PEFT's LoRA adapters."""
    import peft

    entries = adapted_entries(config, plan)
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
