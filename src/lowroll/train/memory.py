"""A run's memory: refusing one that will not fit, and sizing its engine's KV cache."""

import math

import torch

from lowroll.engine.budget import MIN_DEFAULT_TOKENS, MemoryBudget
from lowroll.engine.cache import pages_for
from lowroll.kernels import PAGE_SIZE
from lowroll.model import build_model, empty_weights
from lowroll.planning import Entry, Plan, meta_model, moe_blocks, read_config
from lowroll.policy.exact.forward import logits_at_once
from lowroll.train.config import Config
from lowroll.train.optimizer import AdamW
from lowroll.train.task import Task
from lowroll.utils import memory
from lowroll.utils.devices import resolve_device
from lowroll.weights.lora import factor_shapes, lora_targets

_LAYER_ACTIVATIONS = 60  # the fp32 values that a token leaves in a layer, in hidden sizes
_MAX_BATCH_TOKENS, _MAX_SEQUENCES = 512, 128  # the engine's defaults
_EXACT_ACTIVATIONS = 10  # as `_LAYER_ACTIVATIONS`, on the engine's kernels
_USUAL_ANSWER_TOKENS = 64  # what tools or an environment add to a turn
_FP32 = torch.float32.itemsize


def adapted_entries(config: Config, plan: Plan) -> list[Entry]:
    """List the entries that `lora.targets` selects."""
    return lora_targets(plan, config.lora.targets or None, "lora.targets")


def check_memory(config: Config, plan: Plan, world_size: int, engine_bytes: int = 0) -> None:
    """Refuse a run whose peak does not fit, with what its engine takes beyond the weights."""
    if not config.lora.merge:
        first_remedy = "Adapt fewer layers or lower lora.rank, choose a smaller format, lower"
    elif config.lora.rank:
        first_remedy = "Train on the packed weights (lora.merge=false), lower"
    else:
        first_remedy = "Train adapters instead (lora.rank=16 lora.merge=false), lower"
    settings = "optimizer.micro_batch_tokens" + (" or rollout.max_tokens" if engine_bytes else "")
    remedy = f"{first_remedy} {settings}, or choose a smaller model."
    needed = _peak_bytes(config, plan, world_size) + engine_bytes
    memory.require(needed, f"training {config.model}", remedy, resolve_device(config.device))


def kv_cache_tokens(config: Config, task: Task, plan: Plan, world_size: int) -> int:
    """Size the KV cache for the samples that run at once. Memory beyond that is the trainer's.

    On a GPU the cache takes its memory at once, so it shrinks to fit, as far as one sequence. Fewer
    samples then run at a time, with the same results.
    """
    longest_prompt = max(len(problem.ids) for problem in (*task.problems, *task.held_out))
    longest_sample = config.rollout.max_tokens + 2 * PAGE_SIZE
    samples = min(_MAX_SEQUENCES, config.rollout.prompts * config.rollout.n)
    prompts = samples // config.rollout.n + 1
    least = max(MIN_DEFAULT_TOKENS, longest_prompt + longest_sample)
    if task.max_length:
        # No episode may end for want of cache, though few are as long as they may be.
        least = max(least, task.max_length + 2 * PAGE_SIZE)
        usual = config.max_sampled_tokens + config.rollout.max_turns * _USUAL_ANSWER_TOKENS
        longest_sample = min(usual, task.max_length) + 2 * PAGE_SIZE
    wanted = max(least, prompts * longest_prompt + samples * longest_sample)
    device = resolve_device(config.device)
    if device == memory.HOST:
        return wanted

    budget = _engine_budget(config, plan, device)
    # Unmerged adapters are not quantized, and the engine samples in what the backward pass freed.
    reserve_bytes = budget.reserve_bytes if config.lora.merge else budget.idle_bytes
    fixed_bytes = reserve_bytes + (_MAX_SEQUENCES + 1) * budget.state_bytes
    # A replica on Ray has a GPU of its own, which is taken to be like the trainer's.
    held = plan.bytes_after if config.cluster.ray else _peak_bytes(config, plan, world_size)
    # The peak is an estimate, so the cache takes no more than half of what that leaves.
    share = (memory.available_on(device) - held - fixed_bytes) // 2
    fitting = share // max(1, budget.page_bytes) * PAGE_SIZE
    tokens = max(least, min(wanted, fitting))
    if not config.cluster.ray:
        check_memory(config, plan, world_size, fixed_bytes + pages_for(tokens) * budget.page_bytes)
    return tokens


def _engine_budget(config: Config, plan: Plan, device: torch.device) -> MemoryBudget:
    """Find what the run's engine will need on a device, from a model that has no weights."""
    hf_model = meta_model(read_config(config.model))
    blocks = moe_blocks(hf_model, plan)
    weights = empty_weights(hf_model, plan, "reference", "cpu", config.rollout.kv_format, blocks)
    model = build_model(hf_model, weights, blocks)
    return MemoryBudget(model, weights, None, _MAX_BATCH_TOKENS, _MAX_SEQUENCES, device)


def _peak_bytes(config: Config, plan: Plan, world_size: int) -> int:
    """Estimate a rank's peak memory, in the backward pass. Merged adapters are left out."""
    if not config.lora.merge:
        return _unmerged_peak_bytes(config, plan)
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
        saved = _EXACT_ACTIVATIONS
    else:
        saved = _LAYER_ACTIVATIONS
        per_parameter += 4 if dtype.itemsize == 2 else 0  # the weights' fp32 copies are kept too
    # To those come one whole layer and two rows of logits, all in fp32.
    hidden_sizes = saved * text.num_hidden_layers + _LAYER_ACTIVATIONS
    per_token = 4 * (hidden_sizes * text.hidden_size + 2 * text.vocab_size)
    activations = per_token * config.optimizer.micro_batch_tokens + 8 * max(sizes)

    # A local engine holds a quantized copy. An exact model needs one too, if it ever differs.
    differs = config.samples_elsewhere or config.grpo.mini_batches > 1
    own = (models - 1) + bool(differs or (config.lora.rank and config.grpo.kl_coef))
    copies = (0 if config.samples_elsewhere else 1) + (own if config.is_exact else 0)
    return per_parameter * sum(sizes) // world_size + copies * plan.bytes_after + activations


def _unmerged_peak_bytes(config: Config, plan: Plan) -> int:
    """Estimate the peak with unmerged adapters. Each rank holds them and one packed copy, whole."""
    text = read_config(config.model).get_text_config()
    entries = adapted_entries(config, plan)
    values = sum(math.prod(s) for e in entries for s in factor_shapes(e, config.lora.rank))
    # There are the parameter, its gradient or a sync's staged copy, and a local engine's own copy.
    copies = 2 if config.samples_elsewhere else 3
    adapters = values * (copies * _FP32 + AdamW.state_bytes(torch.float32))

    per_hidden_size = _FP32 * text.hidden_size * config.optimizer.micro_batch_tokens
    saved = (1 if config.checkpoints_activations else _EXACT_ACTIVATIONS) * text.num_hidden_layers
    # The LM head's few logits, with their softmax and gradient, are gone before any layer's turn.
    logits = 3 * _FP32 * logits_at_once(resolve_device(config.device))
    activations = saved * per_hidden_size + max(_LAYER_ACTIVATIONS * per_hidden_size, logits)
    return plan.bytes_after + adapters + activations
