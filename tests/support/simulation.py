"""Low precision simulated in a transformers model. Nothing here comes from lowroll."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


class _StraightThrough(torch.autograd.Function):
    """Rounding, through which a gradient passes unchanged."""

    @staticmethod
    def forward(ctx, x, rounded):
        return rounded

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def _fp8(x, scale):
    codes = (x.detach() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return _StraightThrough.apply(x, codes.float() * scale)


def int8_groups(x, scale_dtype=torch.float32):
    """Round [..., K] to INT8, with a scale for each 32 values."""
    groups = x.detach().unflatten(-1, (-1, 32))
    scale = (groups.abs().amax(-1, keepdim=True) / 127).to(scale_dtype).float()
    codes = (groups / scale).nan_to_num().round().clamp(-127, 127)
    return _StraightThrough.apply(x, (codes * scale).flatten(-2))


def fp8_blocks(x, rows=128, columns=128):
    """Round [..., N, K] to block FP8, by way of a padded copy."""
    n, k = x.shape[-2:]
    padded = F.pad(x, (0, -k % columns, 0, -n % rows))
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scale = blocks.detach().abs().amax((-3, -1), keepdim=True) / 448
    scale[scale == 0] = 1
    return _fp8(blocks, scale).reshape(padded.shape)[..., :n, :k]


fp8_groups = partial(fp8_blocks, rows=1)


def _attention_over_a_cache(module, query, key, value, *args, **options):
    key, value = (cached(x) for cached, x in zip(module.cached, (key, value), strict=True))
    return sdpa_attention_forward(module, query, key, value, *args, **options)


AttentionInterface.register("cached", _attention_over_a_cache)
AttentionMaskInterface.register("cached", sdpa_mask)


def with_bf16_cache(model):
    """Round keys and values to BF16 before attention reads them."""
    for layer in model.model.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.cached = [lambda x: x.bfloat16().float()] * 2
    model.set_attn_implementation("cached")
    return model


def with_fp8_cache(model, scales):
    """Round keys and values to FP8, with each layer's pair of `scales`."""
    for layer, pair in zip(with_bf16_cache(model).model.layers, scales, strict=True):
        layer.self_attn.cached = [partial(_fp8, scale=scale) for scale in pair]
    return model


def _experts(module, rounded, x, topk_ids, topk_weights):
    out = torch.zeros_like(x)
    for expert in topk_ids.unique():
        tokens, ranks = torch.where(topk_ids == expert)
        gate, up = F.linear(rounded(x[tokens]), module.gate_up_proj[expert]).chunk(2, -1)
        y = F.linear(rounded(F.silu(gate) * up), module.down_proj[expert])
        out[tokens] += topk_weights[tokens, ranks, None] * y
    return out


@torch.no_grad()
def quantize_weights(model, rounded=fp8_blocks, router=False):
    """Round the layers' matrices in place, gate and up apart."""
    for name, weight in model.model.layers.named_parameters():
        if name.endswith("gate_up_proj"):
            for part in weight.chunk(2, dim=1):
                part.copy_(rounded(part))
        elif weight.ndim > 1 and (router or not name.endswith(("router.weight", "gate.weight"))):
            weight.copy_(rounded(weight))
    return model


def nvfp4(x, amax):
    """Round [..., N, K] to NVFP4, under a global scale that covers `amax`."""
    groups = x.unflatten(-1, (-1, 16))
    global_scale = amax[..., None] / (6 * 448)
    scale = _fp8(groups.abs().amax(-1, keepdim=True) / (6 * global_scale), 1.0) * global_scale
    ratio = (groups / scale).clamp(-6, 6)
    step = 2 ** (ratio.abs().clamp(min=1).log2().floor() - 1)
    return ((ratio / step).round() * step * scale).flatten(-2)


@torch.no_grad()
def with_nvfp4_weights(model, entries):
    """Round the weights that a plan's `entries` quantize, with one global scale for a group."""
    matrices = {}
    largest = {}
    for entry in (entry for entry in entries if entry.scheme):
        weight = model.get_parameter(entry.name)
        matrices[entry] = matrix = weight.mT if entry.transposed else weight
        amax = matrix.abs().amax((-2, -1), keepdim=True)
        largest[entry.group] = amax.maximum(largest.get(entry.group, amax))
    for entry, matrix in matrices.items():
        matrix.copy_(nvfp4(matrix, largest[entry.group]))
    return model


def quantize_activations(model, rounded=fp8_groups):
    """Round the input of every linear layer and every expert."""
    for module in model.model.layers.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, args: (rounded(args[0]),))
        elif hasattr(module, "gate_up_proj"):
            module.forward = partial(_experts, module, rounded)
    return model


@torch.no_grad()
def distributions(model, rollouts):
    """Return the logprobs at temperature 1, [sampled tokens of all rollouts, V]."""
    rows = [
        model(torch.tensor([r.prompt_ids + r.token_ids[:-1]])).logits[0, -len(r.token_ids) :]
        for r in rollouts
    ]
    return torch.cat(rows).log_softmax(-1)


def gaps(model, rollouts):
    """Measure how far each logprob that the engine reported lies from the model's."""
    tokens = torch.tensor([token for rollout in rollouts for token in rollout.token_ids])
    theirs = distributions(model, rollouts).gather(1, tokens[:, None])[:, 0]
    return (theirs - torch.cat([rollout.logprobs for rollout in rollouts])).abs()
