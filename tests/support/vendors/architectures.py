"""The tensors of each architecture before quantizing, as its publisher names and shapes them.

Every public function takes the contents of a config.json, of any size.
"""

from typing import NamedTuple

import torch

FP32 = torch.float32


class Weight(NamedTuple):
    """A tensor. `is_linear` says whether a quantizer could take it for a linear layer's weight."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    is_linear: bool = False


def _linear(module, *shape):
    return Weight(f"{module}.weight", shape, is_linear=True)


def _norms(prefix, width, *modules, dtype=torch.bfloat16):
    return [Weight(f"{prefix}{module}.weight", (width,), dtype) for module in modules]


def _biased(module, *shape):
    return [Weight(f"{module}.weight", shape), Weight(f"{module}.bias", shape[:1])]


def _ends(c, embedding="model.embed_tokens", norm="model.norm", head="lm_head"):
    yield Weight(f"{embedding}.weight", (c["vocab_size"], c["hidden_size"]))
    yield Weight(f"{norm}.weight", (c["hidden_size"],))
    yield _linear(head, c["vocab_size"], c["hidden_size"])


def _layer_norms(layer, c, dtype=torch.bfloat16):
    names = "input_layernorm", "post_attention_layernorm"
    return _norms(f"{layer}.", c["hidden_size"], *names, dtype=dtype)


def _mlp(module, hidden, inner, names=("gate_proj", "up_proj", "down_proj"), stack=()):
    for name in names[:-1]:
        yield _linear(f"{module}.{name}", *stack, inner, hidden)
    yield _linear(f"{module}.{names[-1]}", *stack, hidden, inner)


def _experts(module, count, *arguments):
    for expert in range(count):
        yield from _mlp(f"{module}.experts.{expert}", *arguments)


def _attention(module, hidden, queries, keys, gates=0):
    yield _linear(f"{module}.q_proj", queries + gates, hidden)
    yield _linear(f"{module}.k_proj", keys, hidden)
    yield _linear(f"{module}.v_proj", keys, hidden)
    yield _linear(f"{module}.o_proj", hidden, queries)


def _widths(c):
    """Return the hidden size, and the widths of all queries and of all keys."""
    heads = c["num_attention_heads"], c["num_key_value_heads"]
    return c["hidden_size"], *(count * c["head_dim"] for count in heads)


def _draft_input(layer, hidden, dtype=torch.bfloat16):
    yield from _norms(f"{layer}.", hidden, "enorm", "hnorm", dtype=dtype)
    yield Weight(f"{layer}.eh_proj.weight", (hidden, 2 * hidden))


def _latent_attention(module, c, norms):
    hidden, heads = c["hidden_size"], c["num_attention_heads"]
    q_rank, kv_rank = c["q_lora_rank"], c["kv_lora_rank"]
    plain, rotary, values = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    yield _linear(f"{module}.q_a_proj", q_rank, hidden)
    yield Weight(f"{module}.q_a_layernorm.weight", (q_rank,), norms)
    yield _linear(f"{module}.q_b_proj", heads * (plain + rotary), q_rank)
    yield _linear(f"{module}.kv_a_proj_with_mqa", kv_rank + rotary, hidden)
    yield Weight(f"{module}.kv_a_layernorm.weight", (kv_rank,), norms)
    yield _linear(f"{module}.kv_b_proj", heads * (plain + values), kv_rank)
    yield _linear(f"{module}.o_proj", hidden, heads * values)
    if width := c.get("index_head_dim"):
        yield _linear(f"{module}.indexer.wq_b", c["index_n_heads"] * width, q_rank)
        yield _linear(f"{module}.indexer.wk", width, hidden)
        yield Weight(f"{module}.indexer.k_norm.weight", (width,), norms)
        yield Weight(f"{module}.indexer.k_norm.bias", (width,), norms)
        yield Weight(f"{module}.indexer.weights_proj.weight", (c["index_n_heads"], hidden))


def deepseek_v3(c):
    """DeepSeek-V3 and V3.2, GLM-5 and Kimi K2. Prediction layers follow the last layer."""
    hidden, inner, experts = c["hidden_size"], c["moe_intermediate_size"], c["n_routed_experts"]
    norms = FP32 if c["model_type"] == "deepseek_v32" else torch.bfloat16
    yield from _ends(c)
    for index in range(c["num_hidden_layers"] + c["num_nextn_predict_layers"]):
        layer = f"model.layers.{index}"
        yield from _layer_norms(layer, c, norms)
        yield from _latent_attention(f"{layer}.self_attn", c, norms)
        if index < c["first_k_dense_replace"]:
            yield from _mlp(f"{layer}.mlp", hidden, c["intermediate_size"])
        else:
            yield Weight(f"{layer}.mlp.gate.weight", (experts, hidden))
            yield Weight(f"{layer}.mlp.gate.e_score_correction_bias", (experts,), FP32)
            yield from _experts(f"{layer}.mlp", experts, hidden, inner)
            yield from _mlp(f"{layer}.mlp.shared_experts", hidden, inner * c["n_shared_experts"])
        if index >= c["num_hidden_layers"]:
            yield from _draft_input(layer, hidden, norms)
            yield Weight(f"{layer}.shared_head.norm.weight", (hidden,), norms)
            if c["model_type"] != "glm_moe_dsa":
                yield Weight(f"{layer}.embed_tokens.weight", (c["vocab_size"], hidden))
                yield Weight(f"{layer}.shared_head.head.weight", (c["vocab_size"], hidden))


def kimi_k2(c):
    yield from deepseek_v3(c)
    for index in range(c["num_hidden_layers"]):
        name = f"model.layers.{index}.self_attn.rotary_emb.inv_freq"
        yield Weight(name, (c["hidden_size"] // c["num_attention_heads"] // 2,))


def kimi_k25(c):
    for weight in deepseek_v3(c["text_config"]):
        yield weight._replace(name=f"language_model.{weight.name}")
    v = c["vision_config"]
    width, inner, patch = v["vt_hidden_size"], v["vt_intermediate_size"], v["patch_size"]
    positions = v["init_pos_emb_height"], v["init_pos_emb_width"], width
    yield Weight("vision_tower.patch_embed.pos_emb.weight", positions)
    yield from _biased("vision_tower.patch_embed.proj", width, 3, patch, patch)
    for index in range(v["vt_num_hidden_layers"]):
        block = f"vision_tower.encoder.blocks.{index}"
        yield from _biased(f"{block}.norm0", width)
        yield from _biased(f"{block}.norm1", width)
        yield from _biased(f"{block}.wqkv", 3 * width, width)
        yield from _biased(f"{block}.wo", width, width)
        yield from _biased(f"{block}.mlp.fc0", inner, width)
        yield from _biased(f"{block}.mlp.fc1", width, inner)
    yield from _biased("vision_tower.encoder.final_layernorm", width)
    yield from _biased("mm_projector.pre_norm", width)
    yield from _biased("mm_projector.proj.0", 4 * width, 4 * width)
    yield from _biased("mm_projector.proj.2", v["text_hidden_size"], 4 * width)


def _compressor(module, ratio, width, hidden):
    rows = 2 * width if ratio == 4 else width  # Windows of 4 overlap.
    yield Weight(f"{module}.ape", (ratio, rows), FP32)
    yield Weight(f"{module}.wkv.weight", (rows, hidden))
    yield Weight(f"{module}.wgate.weight", (rows, hidden))
    yield Weight(f"{module}.norm.weight", (width,))


def _hyper_connection(prefix, c, rows, scales):
    yield Weight(f"{prefix}_fn", (rows, c["hc_mult"] * c["hidden_size"]), FP32)
    yield Weight(f"{prefix}_base", (rows,), FP32)
    yield Weight(f"{prefix}_scale", (scales,), FP32)


def _deepseek_v4_attention(module, c, ratio):
    hidden, heads, width = c["hidden_size"], c["num_attention_heads"], c["head_dim"]
    rank, outputs = c["q_lora_rank"], c["o_groups"] * c["o_lora_rank"]
    yield Weight(f"{module}.attn_sink", (heads,), FP32)
    yield _linear(f"{module}.wq_a", rank, hidden)
    yield Weight(f"{module}.q_norm.weight", (rank,))
    yield _linear(f"{module}.wq_b", heads * width, rank)
    yield _linear(f"{module}.wkv", width, hidden)
    yield Weight(f"{module}.kv_norm.weight", (width,))
    yield _linear(f"{module}.wo_a", outputs, heads * width // c["o_groups"])
    yield _linear(f"{module}.wo_b", hidden, outputs)
    if ratio:
        yield from _compressor(f"{module}.compressor", ratio, width, hidden)
    if ratio == 4:
        yield _linear(f"{module}.indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank)
        yield Weight(f"{module}.indexer.weights_proj.weight", (c["index_n_heads"], hidden))
        yield from _compressor(f"{module}.indexer.compressor", ratio, c["index_head_dim"], hidden)


def deepseek_v4(c):
    hidden, experts, streams = c["hidden_size"], c["n_routed_experts"], c["hc_mult"]
    mlp = hidden, c["moe_intermediate_size"], ("w1", "w3", "w2")
    yield from _ends(c, "embed", "norm", "head")
    yield from _hyper_connection("hc_head", c, streams, 1)
    for index, ratio in enumerate(c["compress_ratios"]):
        draft = index - c["num_hidden_layers"]
        layer = f"layers.{index}" if draft < 0 else f"mtp.{draft}"
        yield from _norms(f"{layer}.", hidden, "attn_norm", "ffn_norm")
        yield from _hyper_connection(f"{layer}.hc_attn", c, (2 + streams) * streams, 3)
        yield from _hyper_connection(f"{layer}.hc_ffn", c, (2 + streams) * streams, 3)
        yield from _deepseek_v4_attention(f"{layer}.attn", c, ratio)
        yield Weight(f"{layer}.ffn.gate.weight", (experts, hidden))
        if index < c["num_hash_layers"]:
            table = c["vocab_size"], c["num_experts_per_tok"]
            yield Weight(f"{layer}.ffn.gate.tid2eid", table, torch.int64)
        else:
            yield Weight(f"{layer}.ffn.gate.bias", (experts,), FP32)
        yield from _experts(f"{layer}.ffn", experts, *mlp)
        yield from _mlp(f"{layer}.ffn.shared_experts", *mlp)
        if draft >= 0:
            yield _linear(f"{layer}.e_proj", hidden, hidden)
            yield _linear(f"{layer}.h_proj", hidden, hidden)
            yield from _norms(f"{layer}.", hidden, "enorm", "hnorm", "norm")
            yield from _hyper_connection(f"{layer}.hc_head", c, streams, 1)


def minimax_m2(c):
    """The configuration declares three prediction modules, and none is published."""
    hidden, queries, keys = _widths(c)
    experts = c["num_local_experts"]
    yield from _ends(c)
    for index in range(c["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from _layer_norms(layer, c)
        yield from _attention(f"{layer}.self_attn", hidden, queries, keys)
        yield Weight(f"{layer}.self_attn.q_norm.weight", (queries,))
        yield Weight(f"{layer}.self_attn.k_norm.weight", (keys,))
        block = f"{layer}.block_sparse_moe"
        yield Weight(f"{block}.gate.weight", (experts, hidden), FP32)
        yield Weight(f"{block}.e_score_correction_bias", (experts,), FP32)
        yield from _experts(block, experts, hidden, c["intermediate_size"], ("w1", "w3", "w2"))


def qwen3_moe(c):
    hidden, experts = c["hidden_size"], c["num_experts"]
    yield from _ends(c)
    for index in range(c["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from _layer_norms(layer, c)
        yield from _attention(f"{layer}.self_attn", *_widths(c))
        yield from _norms(f"{layer}.self_attn.", c["head_dim"], "q_norm", "k_norm")
        yield Weight(f"{layer}.mlp.gate.weight", (experts, hidden))
        yield from _experts(f"{layer}.mlp", experts, hidden, c["moe_intermediate_size"])


def _gated_delta_net(module, c):
    hidden, heads = c["hidden_size"], c["linear_num_value_heads"]
    values = heads * c["linear_value_head_dim"]
    channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
    for name, rows in (("qkv", channels), ("z", values), ("b", heads), ("a", heads)):
        yield _linear(f"{module}.in_proj_{name}", rows, hidden)
    yield _linear(f"{module}.out_proj", hidden, values)
    yield Weight(f"{module}.conv1d.weight", (channels, 1, c["linear_conv_kernel_dim"]))
    yield Weight(f"{module}.A_log", (heads,), FP32)
    yield Weight(f"{module}.dt_bias", (heads,))
    yield Weight(f"{module}.norm.weight", (c["linear_value_head_dim"],), FP32)


def _qwen3_5_layer(layer, c, kind, stacked):
    hidden, queries, keys = _widths(c)
    experts, inner = c["num_experts"], c["moe_intermediate_size"]
    yield from _layer_norms(layer, c)
    if kind == "linear_attention":
        yield from _gated_delta_net(f"{layer}.linear_attn", c)
    else:
        yield from _attention(f"{layer}.self_attn", hidden, queries, keys, gates=queries)
        yield from _norms(f"{layer}.self_attn.", c["head_dim"], "q_norm", "k_norm")
    yield Weight(f"{layer}.mlp.gate.weight", (experts, hidden))
    yield Weight(f"{layer}.mlp.shared_expert_gate.weight", (1, hidden))
    yield from _mlp(f"{layer}.mlp.shared_expert", hidden, c["shared_expert_intermediate_size"])
    if stacked:
        yield Weight(f"{layer}.mlp.experts.gate_up_proj", (experts, 2 * inner, hidden))
        yield Weight(f"{layer}.mlp.experts.down_proj", (experts, hidden, inner))
    else:
        yield from _experts(f"{layer}.mlp", experts, hidden, inner)


def _qwen_tower(v):
    width, inner, patch = v["hidden_size"], v["intermediate_size"], v["patch_size"]
    merged = width * v["spatial_merge_size"] ** 2
    kernel = v["in_channels"], v["temporal_patch_size"], patch, patch
    yield from _biased("model.visual.patch_embed.proj", width, *kernel)
    yield Weight("model.visual.pos_embed.weight", (v["num_position_embeddings"], width))
    for index in range(v["depth"]):
        block = f"model.visual.blocks.{index}"
        yield from _biased(f"{block}.norm1", width)
        yield from _biased(f"{block}.norm2", width)
        yield from _biased(f"{block}.attn.qkv", 3 * width, width)
        yield from _biased(f"{block}.attn.proj", width, width)
        yield from _biased(f"{block}.mlp.linear_fc1", inner, width)
        yield from _biased(f"{block}.mlp.linear_fc2", width, inner)
    yield from _biased("model.visual.merger.norm", width)
    yield from _biased("model.visual.merger.linear_fc1", merged, merged)
    yield from _biased("model.visual.merger.linear_fc2", v["out_hidden_size"], merged)


def qwen3_5_moe(config):
    """Qwen stacks the experts, and ModelOpt takes apart those that it quantizes."""
    c = config["text_config"]
    hidden = c["hidden_size"]
    stacked = "quantization_config" not in config
    yield from _ends(c, "model.language_model.embed_tokens", "model.language_model.norm")
    for index, kind in enumerate(c["layer_types"]):
        yield from _qwen3_5_layer(f"model.language_model.layers.{index}", c, kind, stacked)
    yield from _qwen_tower(config["vision_config"])
    yield Weight("mtp.fc.weight", (hidden, 2 * hidden))
    yield from _norms("mtp.", hidden, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    # Qwen3.5 has its prediction layer's experts apart, and Qwen3.6 has them stacked.
    is_qwen3_6 = "quantized_layers" in config.get("quantization_config", ())
    yield from _qwen3_5_layer("mtp.layers.0", c, "full_attention", stacked=is_qwen3_6)


def _nemotron_layer(layer, c, kind):
    hidden, mixer = c["hidden_size"], f"{layer}.mixer"
    yield Weight(f"{layer}.norm.weight", (hidden,))
    if kind == "*":
        yield from _attention(mixer, *_widths(c))
    elif kind == "M":
        heads = c["mamba_num_heads"]
        inner = heads * c["mamba_head_dim"]
        channels = inner + 2 * c["n_groups"] * c["ssm_state_size"]
        yield _linear(f"{mixer}.in_proj", inner + channels + heads, hidden)
        yield _linear(f"{mixer}.out_proj", hidden, inner)
        yield from _biased(f"{mixer}.conv1d", channels, 1, c["conv_kernel"])
        yield Weight(f"{mixer}.norm.weight", (inner,))
        yield from (Weight(f"{mixer}.{name}", (heads,)) for name in ("A_log", "D", "dt_bias"))
    else:
        experts, latent = c["n_routed_experts"], c.get("moe_latent_size")
        names = "up_proj", "down_proj"
        yield Weight(f"{mixer}.gate.weight", (experts, hidden), torch.bfloat16 if latent else FP32)
        yield Weight(f"{mixer}.gate.e_score_correction_bias", (experts,), FP32)
        yield from _experts(mixer, experts, latent or hidden, c["moe_intermediate_size"], names)
        shared = c["moe_shared_expert_intermediate_size"]
        yield from _mlp(f"{mixer}.shared_experts", hidden, shared, names)
        if latent:
            yield from _mlp(mixer, hidden, latent, ("fc1_latent_proj", "fc2_latent_proj"))


def nemotron_h(c):
    yield from _ends(c, "backbone.embeddings", "backbone.norm_f")
    for index, kind in enumerate(c["hybrid_override_pattern"]):
        yield from _nemotron_layer(f"backbone.layers.{index}", c, kind)
    if pattern := c.get("mtp_hybrid_override_pattern"):
        yield from _draft_input("mtp.layers.0", c["hidden_size"])
        for index, kind in enumerate(pattern):
            yield from _nemotron_layer(f"mtp.layers.{index}", c, kind)
        yield Weight(f"mtp.layers.{len(pattern) - 1}.final_layernorm.weight", (c["hidden_size"],))


def gpt_oss(c):
    hidden, experts, inner = c["hidden_size"], c["num_local_experts"], c["intermediate_size"]
    yield from _ends(c)
    for index in range(c["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield from _layer_norms(layer, c)
        for weight in _attention(f"{layer}.self_attn", *_widths(c)):
            yield from _biased(weight.name.removesuffix(".weight"), *weight.shape)
        yield Weight(f"{layer}.self_attn.sinks", (c["num_attention_heads"],))
        yield from _biased(f"{layer}.mlp.router", experts, hidden)
        for name, shape in (("gate_up_proj", (hidden, 2 * inner)), ("down_proj", (inner, hidden))):
            yield Weight(f"{layer}.mlp.experts.{name}", (experts, *shape), is_linear=True)
            yield Weight(f"{layer}.mlp.experts.{name}_bias", (experts, shape[1]))


def _step_tower(v, hidden):
    width, patch = v["width"], v["patch_size"]
    inner = width * 8960 // 1536
    yield Weight("vision_model.conv1.weight", (width, 3, patch, patch))
    yield Weight("vision_model.positional_embedding", ((v["image_size"] // patch) ** 2, width))
    yield from _biased("vision_model.ln_pre", width)
    for index in range(v["layers"]):
        block = f"vision_model.transformer.resblocks.{index}"
        for half in (1, 2):
            yield from _biased(f"{block}.ln_{half}", width)
            yield Weight(f"{block}.ls_{half}.gamma", (width,))
        yield Weight(f"{block}.attn.in_proj_weight", (3 * width, width))
        yield Weight(f"{block}.attn.in_proj_bias", (3 * width,))
        yield from _biased(f"{block}.attn.out_proj", width, width)
        yield from _biased(f"{block}.mlp.c_fc", inner, width)
        yield from _biased(f"{block}.mlp.c_proj", width, inner)
    yield from _biased("vision_model.vit_downsampler1", 2 * width, width, 3, 3)
    yield from _biased("vision_model.vit_downsampler2", 4 * width, 2 * width, 3, 3)
    yield Weight("vit_large_projector.weight", (hidden, 4 * width))


def step3p7(config):
    """Each projection of the experts is one stack. The prediction layers are dense."""
    c = config["text_config"]
    hidden, width, experts = c["hidden_size"], c["head_dim"], c["moe_num_experts"]
    yield from _ends(c)
    yield from _step_tower(config["vision_config"], hidden)
    for index, kind in enumerate(c["layer_types"]):
        layer = f"model.layers.{index}"
        sizes = c["attention_other_setting"] if kind == "sliding_attention" else c
        heads, groups = sizes["num_attention_heads"], sizes["num_attention_groups"]
        yield from _layer_norms(layer, c)
        yield from _attention(f"{layer}.self_attn", hidden, heads * width, groups * width)
        yield from _norms(f"{layer}.self_attn.", width, "q_norm", "k_norm")
        yield _linear(f"{layer}.self_attn.g_proj", heads, hidden)
        if str(index) in c["moe_layers_enum"].split(","):
            yield Weight(f"{layer}.moe.gate.weight", (experts, hidden))
            yield Weight(f"{layer}.moe.router_bias", (experts,), FP32)
            yield from _mlp(f"{layer}.moe", hidden, c["moe_intermediate_size"], stack=(experts,))
            yield from _mlp(f"{layer}.share_expert", hidden, c["share_expert_dim"])
        else:
            yield from _mlp(f"{layer}.mlp", hidden, c["intermediate_size"])
        if index >= c["num_hidden_layers"]:
            head = f"{layer}.transformer.shared_head"
            yield from _draft_input(layer, hidden)
            yield Weight(f"{head}.norm.weight", (hidden,))
            yield Weight(f"{head}.output.weight", (c["vocab_size"], hidden))
