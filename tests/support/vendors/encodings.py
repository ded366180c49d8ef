"""The publishers' arithmetic, and the tensors in which each stores a quantized matrix.

Every function takes fp32 values [..., N, K] and the largest magnitude among the matrices that they
are fused with. It returns the stored tensors by suffix, and the values that those stand for.
"""

import torch
from torch.nn.functional import pad

E4M3 = torch.float8_e4m3fn


def _fp8_blocks(values, round_scale):
    rows, columns = values.shape[-2:]
    padded = pad(values, (0, -columns % 128, 0, -rows % 128))
    blocks = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scale = round_scale(blocks.abs().amax((-3, -1), keepdim=True) / 448)
    codes = (blocks / scale).to(E4M3)

    def unblock(tensor):
        return tensor.reshape(padded.shape)[..., :rows, :columns]

    return unblock(codes), scale[..., 0, :, 0], unblock(codes.float() * scale)


def _power_of_two(scale):
    return scale.log2().ceil().exp2()


def _exponent_byte(scale):
    return (scale.log2() + 127).to(torch.uint8)


def _fp4_groups(groups, scale):
    """Round [..., groups, size] to E2M1. Return the bytes of each group, and the values."""
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    index = ((groups / scale).abs()[..., None] - grid).abs().argmin(-1)
    nibbles = (index + 8 * (groups < 0)).to(torch.uint8)
    values = grid[index] * groups.sign() * scale
    return nibbles[..., 0::2] + 16 * nibbles[..., 1::2], values.flatten(-2)


def _mxfp4(values):
    groups = values.unflatten(-1, (-1, 32))
    scale = _power_of_two(groups.abs().amax(-1, keepdim=True) / 6)
    packed, right = _fp4_groups(groups, scale)
    return packed, _exponent_byte(scale[..., 0]), right


def _input_scale(amax, largest):
    """Make up a calibration, which fused matrices share and which differs between experts."""
    return (16 + amax) / largest


def deepseek_fp8(values, amax):
    codes, scale, right = _fp8_blocks(values, lambda scale: scale)
    return {".weight": codes, ".weight_scale_inv": scale}, right


def qwen_fp8(values, amax):
    codes, scale, right = _fp8_blocks(values, lambda scale: (scale * 1.01).bfloat16().float())
    return {".weight": codes, ".weight_scale_inv": scale.bfloat16()}, right


def deepseek_v32_fp8(values, amax):
    codes, scale, right = _fp8_blocks(values, _power_of_two)
    return {".weight": codes, ".weight_scale_inv": scale}, right


def deepseek_v4_fp8(values, amax):
    codes, scale, right = _fp8_blocks(values, _power_of_two)
    return {".weight": codes, ".scale": _exponent_byte(scale).view(torch.float8_e8m0fnu)}, right


def deepseek_v4_fp4(values, amax):
    packed, scale, right = _mxfp4(values)
    codes = packed.flatten(-2).view(torch.int8)
    return {".weight": codes, ".scale": scale.view(torch.float8_e8m0fnu)}, right


def gpt_oss_mxfp4(values, amax):
    """The unquantized stack is [E, K, N], and the quantized one [E, N, K/32, 16]."""
    packed, scale, right = _mxfp4(values.mT)
    return {"_blocks": packed, "_scales": scale}, right.mT


def modelopt_fp8(values, amax):
    """Fused matrices share their input's scale, but not their own."""
    scale = values.abs().max() / 448
    codes = (values / scale).to(E4M3)
    stored = {".weight": codes, ".weight_scale": scale, ".input_scale": _input_scale(amax, 448)}
    return stored, codes.float() * scale


def modelopt_nvfp4(values, amax):
    groups = values.unflatten(-1, (-1, 16))
    overall = amax / (6 * 448)
    scale = (groups.abs().amax(-1, keepdim=True) / (6 * overall)).clamp(max=448).to(E4M3)
    packed, right = _fp4_groups(groups, scale.float() * overall)
    return {
        ".weight": packed.flatten(-2),
        ".weight_scale": scale[..., 0],
        ".weight_scale_2": overall,
        ".input_scale": _input_scale(amax, 6 * 448),
    }, right


def kimi_int4(values, amax):
    """Eight codes fill an int32 from its low end, each with 8 added."""
    groups = values.unflatten(-1, (-1, 32))
    scale = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
    codes = (groups / scale).round().clamp(-7, 7).long()
    words = ((codes.flatten(-2) + 8).unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1)
    return {
        ".weight_packed": words.to(torch.int32),
        ".weight_scale": scale[..., 0],
        ".weight_shape": torch.tensor(values.shape, dtype=torch.int32),
    }, (codes * scale.float()).flatten(-2)
