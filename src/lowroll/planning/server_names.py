"""A plan's modules under the names by which one server looks them up in an ignore list.

Where a server renames a module and its ignore list alike, the name on disk serves, and is kept.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from lowroll.planning.modules import ServedModule, is_never_quantized, served_modules
from lowroll.planning.multimodal import multimodal_type
from lowroll.planning.plans import Plan

SERVERS = ("vllm", "sglang")

_GRANITE_MIXER = ((r"\.mamba\.", ".mixer."),)
_RENAMINGS: dict[tuple[str, str], tuple[tuple[str, str], ...]] = {
    ("vllm", "granitemoehybrid"): _GRANITE_MIXER,
    ("vllm", "minimax_m2"): ((r"\.block_sparse_moe\.", ".mlp."),),
    ("sglang", "deepseek_v4"): (
        (r"^layers\.", "model.layers."),
        (r"^head$", "lm_head"),
        (r"\.attn\.", ".self_attn."),
        (r"\.ffn\.", ".mlp."),
        (r"\.fused_wqa_wkv$", ".wqkv_a"),
        (r"\.w1$", ".gate_proj"),
        (r"\.w2$", ".down_proj"),
        (r"\.w3$", ".up_proj"),
    ),
    ("sglang", "gemma4"): (
        (r"^model\.(?=language_model\.)", ""),
        (r"\.experts\b", ".moe.experts"),
    ),
    ("sglang", "granitemoehybrid"): _GRANITE_MIXER,
    ("sglang", "kimi_k25"): ((r"^language_model\.", ""),),
}
_QKV = ("q_proj", "k_proj", "v_proj")


def modules_in(server: str, plan: Plan) -> list[ServedModule]:
    """List the modules that a server would quantize unless told otherwise, and any routers."""
    family = multimodal_type(plan.model_type)
    renamings = _RENAMINGS.get((server, family), ())

    def rename(name: str) -> str:
        for pattern, replacement in renamings:
            name = re.sub(pattern, replacement, name)
        return name

    modules = []
    for module in served_modules(plan):
        # vLLM dequantizes an indexer's keys as it loads them, to fuse them with weights_proj.
        is_dequantized = server == "vllm" and module.name.endswith(".indexer.wk")
        if is_dequantized or is_never_quantized(module.name):
            continue
        # Gemma 4's layers may lack values, or keys too. The fused layer still has three members.
        is_qkv = module.leaf == "qkv_proj" and bool(module.members)
        if is_qkv or (server, family, module.leaf) == ("sglang", "gemma4", "q_proj"):
            parent = module.name.rpartition(".")[0]
            members = tuple(f"{parent}.{leaf}" for leaf in _QKV)
            module = replace(module, name=f"{parent}.qkv_proj", members=members)
        members = tuple(map(rename, module.members))
        modules.append(replace(module, name=rename(module.name), members=members))
    return modules


def kept_names(plan: Plan) -> Iterator[str]:
    """Yield the names that an ignore list must hold for the servers to keep what a plan keeps."""
    for server in SERVERS:
        for module in modules_in(server, plan):
            if not module.quantized:
                # SGLang does not know the members of wqkv_a.
                is_whole = not module.members or module.leaf in ("experts", "wqkv_a")
                yield from ([module.name] if is_whole else [])
                yield from module.members
