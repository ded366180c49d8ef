"""What is quantized and what is kept, for many MoE types, from configurations alone."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig

import lowroll
from lowroll import LowrollError
from lowroll.planning import Precision, Role, expert_stacks, make_plan, meta_model
from lowroll.planning.multimodal import is_tower_tensor
from lowroll.planning.plan_document import from_document, to_document

import moe_types
import tiny
from moe_types import EXPERTS, HIDDEN, INNER

TYPES = list(moe_types.OVERRIDES)
ROUTER, BIAS = Role.ROUTER.value, Role.ROUTER_BIAS.value
SHARED_GATE = Role.SHARED_GATE.value
ROUTING = (ROUTER, BIAS, Role.ROUTER_PART.value, SHARED_GATE)


def available(*rows):
    """Keep the rows whose model type, which comes first, this release of transformers has."""
    return [pytest.param(*row, id=row[0]) for row in rows if row[0] in CONFIG_MAPPING]


@pytest.fixture
def folder(tmp_path):
    """A function that writes only a config.json. A model type stands for its tiny configuration."""

    def write(config, **changes):
        if isinstance(config, str):
            config = moe_types.config(config, **changes)
        config.save_pretrained(tmp_path)
        return tmp_path

    return write


def in_layer(reasons, layer=1):
    """Take one decoder layer's share of `plan.kept` or `plan.quantized`, by names within it."""
    mark = f"layers.{layer}."
    return {name.partition(mark)[2]: why for name, why in reasons.items() if mark in name}


def routing(plan, layer=1):
    """Return the reasons for keeping a layer's router and shared-expert gate."""
    return {name: why for name, why in in_layer(plan.kept, layer).items() if why in ROUTING}


def stacks(plan):
    """Return the last layer's up and down stacks."""
    return [entry for entry in plan.entries if entry.role is Role.EXPERTS][-2:]


def by_name(plan):
    return {entry.name: entry for entry in plan.entries}


# Routers

DEEPSEEK = {"mlp.gate.weight": ROUTER, "mlp.gate.e_score_correction_bias": BIAS}
QWEN_SHARED = {"mlp.gate.weight": ROUTER, "mlp.shared_expert_gate.weight": SHARED_GATE}


@pytest.mark.parametrize(
    ("model_type", "expected"),
    available(
        ("deepseek_v3", DEEPSEEK),
        ("glm4_moe", DEEPSEEK),
        (
            "minimax_m2",
            {
                "block_sparse_moe.gate.weight": ROUTER,
                "block_sparse_moe.e_score_correction_bias": BIAS,
            },
        ),
        ("nemotron_h", {"mixer.gate.weight": ROUTER, "mixer.gate.e_score_correction_bias": BIAS}),
        ("step3p7", {"moe.gate.weight": ROUTER, "moe.router_bias": BIAS}),
        ("qwen3_moe", {"mlp.gate.weight": ROUTER}),
        ("olmoe", {"mlp.gate.weight": ROUTER}),
        ("qwen2_moe", QWEN_SHARED),
        ("qwen3_5_moe", QWEN_SHARED),
        ("mixtral", {"block_sparse_moe.gate.weight": ROUTER}),
        ("granitemoe", {"block_sparse_moe.router.layer.weight": ROUTER}),
        ("gpt_oss", {"mlp.router.weight": ROUTER, "mlp.router.bias": BIAS}),
        ("llama4", {"feed_forward.router.weight": ROUTER}),
    ),
)
def test_routers_are_kept_whole_and_without_a_scale(folder, model_type, expected):
    config = moe_types.config(model_type)
    config.dtype = torch.float32
    plan = lowroll.plan(folder(config))
    assert routing(plan) == expected
    for entry in plan.entries:
        if entry.reason in ROUTING:
            assert (entry.scheme, entry.dtype) == (None, torch.float32)
            assert entry.bytes_after == entry.bytes_before


class Misleading(nn.Module):
    """A block whose router is `up_proj` with the bias `norm`; `gate` and `router` do not route."""

    def __init__(self, experts):
        super().__init__()
        self.gate = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.router = nn.Linear(EXPERTS, HIDDEN, bias=False)
        self.up_proj = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.norm = nn.Parameter(torch.zeros(1, EXPERTS))
        self.experts = experts

    def choose(self, tokens):
        return (self.up_proj(tokens).sigmoid() + self.norm).topk(2)

    def forward(self, hidden):
        tokens = hidden.flatten(0, -2)
        shared = self.router(self.gate(tokens))
        topk_weights, topk_ids = self.choose(tokens)
        return (shared + self.experts(tokens, topk_ids, topk_weights)).view_as(hidden)


def plan_with_block(make, quantize_router=False):
    """Plan a Qwen3 whose last MoE block is what `make` builds around the usual experts."""
    hf_model = meta_model(moe_types.config("qwen3_moe"))
    layer = hf_model.model.layers[1]
    with torch.device("meta"):
        layer.mlp = make(layer.mlp.experts).bfloat16()
    return make_plan(hf_model, Precision("fp8_block", quantize_router=quantize_router))


def test_a_router_is_found_whatever_it_is_called():
    plan = plan_with_block(Misleading)
    assert routing(plan) == {"mlp.up_proj.weight": ROUTER, "mlp.norm": BIAS}
    quantized = in_layer(plan.quantized)
    assert quantized["mlp.gate.weight"] == quantized["mlp.router.weight"] == "linear layer"


def test_expert_stacks_are_listed_by_block_even_in_a_plan_from_a_document():
    plan = plan_with_block(Misleading)
    found = expert_stacks(plan)
    block = "model.layers.1.mlp"
    assert list(found) == ["model.layers.0.mlp", block]
    names = [entry.name.removeprefix(f"{block}.") for entry in found[block]]
    assert names == ["experts.gate_up_proj", "experts.down_proj"]
    assert expert_stacks(from_document(to_document(plan))) == found


def test_a_bias_of_two_dimensions_is_not_quantized_with_its_router():
    assert routing(plan_with_block(Misleading, quantize_router=True)) == {"mlp.norm": BIAS}


def test_experts_without_a_router_are_refused():
    class Broken(Misleading):
        def choose(self, tokens):
            raise ValueError("k is not set")

    with pytest.raises(LowrollError, match=r"no router was found in Broken.*k is not set"):
        plan_with_block(Broken)


def test_a_hash_router_is_kept_with_its_table(folder):
    config = AutoConfig.for_model(
        "deepseek_v4", num_hidden_layers=2, n_routed_experts=8, mlp_layer_types=["hash_moe", "moe"]
    )
    plan = lowroll.plan(folder(config))
    table = Role.ROUTER_PART.value
    assert routing(plan, 0) == {"ffn.gate.weight": ROUTER, "ffn.gate.tid2eid": table}
    assert routing(plan, 1) == {"ffn.gate.weight": ROUTER, "ffn.gate.bias": BIAS}


def test_a_router_beside_the_attention_does_not_take_the_attention_with_it(folder):
    moe = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": INNER}
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=2, enable_moe_block=True, **moe)
    plan = lowroll.plan(folder(config))
    assert routing(plan) == {"router.proj.weight": ROUTER, "router.scale": Role.ROUTER_PART.value}


def test_quantize_router_changes_only_the_routers_matrices(folder):
    model = folder("deepseek_v3")
    usual = lowroll.plan(model)
    plan = lowroll.plan(model, quantize_router=True)
    router = "model.layers.1.mlp.gate.weight"
    assert plan.quantized == {**usual.quantized, router: "router, quantized on request"}
    assert routing(plan) == {"mlp.gate.e_score_correction_bias": BIAS}


@pytest.mark.parametrize(("model_type", "format"), [("llama", "fp8"), ("qwen3_moe", "bf16")])
def test_quantize_router_needs_a_router_and_a_format(folder, model_type, format):
    with pytest.raises(LowrollError, match="needs a quantized format and an MoE model"):
        lowroll.plan(folder(tiny.config(model_type)), format, quantize_router=True)


# Experts and linear layers


def each_expert(block, *matrices):
    return {f"{block}.experts.{e}.{matrix}.weight" for e in range(EXPERTS) for matrix in matrices}


PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize(
    ("model_type", "expected"),
    available(
        *(
            (name, each_expert("mlp", *PROJECTIONS))
            for name in (
                "deepseek_v3",
                "glm4_moe",
                "qwen3_moe",
                "qwen2_moe",
                "qwen3_5_moe",
                "olmoe",
            )
        ),
        ("mixtral", each_expert("block_sparse_moe", "w1", "w2", "w3")),
        ("minimax_m2", each_expert("block_sparse_moe", "w1", "w2", "w3")),
        ("nemotron_h", each_expert("mixer", "up_proj", "down_proj")),
        ("step3p7", {f"moe.{matrix}.weight" for matrix in PROJECTIONS}),
        ("granitemoe", {f"block_sparse_moe.{side}_linear.weight" for side in ("input", "output")}),
        ("gpt_oss", {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}),
        ("llama4", {"feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"}),
    ),
)
def test_every_expert_is_quantized(folder, model_type, expected):
    quantized = in_layer(lowroll.plan(folder(model_type)).quantized)
    assert {name for name, why in quantized.items() if why == "expert weights"} == expected


def test_latent_attention_and_shared_experts_are_linear_layers(folder):
    quantized = in_layer(lowroll.plan(folder("deepseek_v3")).quantized)
    attention = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
    assert {name for name, why in quantized.items() if why == "linear layer"} == {
        *(f"self_attn.{matrix}.weight" for matrix in attention),
        *(f"mlp.shared_experts.{matrix}.weight" for matrix in PROJECTIONS),
    }


def test_all_that_is_kept_has_its_reason(folder):
    plan = lowroll.plan(folder("nemotron_h"))
    assert in_layer(plan.kept, 0) == {
        "norm.weight": "norm",
        "mixer.norm.weight": "norm",
        "mixer.conv1d.weight": "convolution",
        "mixer.conv1d.bias": "convolution",
        "mixer.dt_bias": "bias",
        "mixer.A_log": "not a linear layer's weight",
        "mixer.D": "not a linear layer's weight",
    }
    assert {name: why for name, why in plan.kept.items() if ".layers." not in name} == {
        "backbone.embeddings.weight": "embedding",
        "backbone.norm_f.weight": "norm",
        "lm_head.weight": "LM head",
    }


@pytest.mark.parametrize(
    ("model_type", "towers"),
    available(
        ("qwen3_5_moe", ("model.visual.",)),
        ("llama4", ("vision_model.", "multi_modal_projector.")),
        ("step3p7", ("vision_model.", "vit_large_projector.")),
    ),
)
def test_vision_towers_are_listed_and_kept(folder, model_type, towers):
    plan = lowroll.plan(folder(model_type))
    outside = {name for name, why in plan.kept.items() if why == "outside the language model"}
    assert outside
    assert outside == {name for name in plan.kept | plan.quantized if name.startswith(towers)}


@pytest.mark.parametrize("model_type", ["gemma4", "qwen3_5", "qwen3_vl_moe"])
def test_a_text_part_knows_the_towers_of_its_whole_model(model_type):
    layers = {"num_hidden_layers": 1}
    towers = {"vision_config": layers, "audio_config": layers}
    if model_type != "gemma4":
        towers = {"vision_config": {"depth": 1}}
    config = AutoConfig.for_model(model_type, text_config={"num_hidden_layers": 2}, **towers)
    entries = make_plan(meta_model(config)).entries
    known = [is_tower_tensor(f"{model_type}_text", entry.pieces[0].name) for entry in entries]
    assert any(known)
    assert known == [entry.role is Role.TOWER for entry in entries]


@pytest.mark.parametrize("inner", [INNER, HIDDEN, HIDDEN // 2, HIDDEN * 2])
@pytest.mark.parametrize(
    ("model_type", "parts", "transposed", "interleaved"),
    available(
        ("granitemoe", 2, False, False),
        ("gpt_oss", 2, True, True),
        ("llama4", 2, True, False),
        ("nemotron_h", 1, False, False),
    ),
)
def test_layouts_do_not_depend_on_sizes(folder, model_type, parts, transposed, interleaved, inner):
    size = "moe_intermediate_size" if model_type == "nemotron_h" else "intermediate_size"
    up, down = stacks(lowroll.plan(folder(model_type, **{size: inner})))
    assert (up.parts, up.transposed, up.interleaved) == (parts, transposed, interleaved)
    assert (down.parts, down.transposed, down.interleaved) == (1, transposed, False)
    assert (up.part_shape, down.part_shape) == ((EXPERTS, inner, HIDDEN), (EXPERTS, HIDDEN, inner))


class Undeclared(nn.Module):
    """Experts laid out as gpt-oss's, but without transformers' interface to say so."""

    def __init__(self, fused=2 * HIDDEN):
        super().__init__()
        self.first = nn.Parameter(torch.empty(EXPERTS, HIDDEN, fused))
        self.second = nn.Parameter(torch.empty(EXPERTS, HIDDEN, HIDDEN))

    def forward(self, tokens):
        fused = tokens[:, None] @ self.first
        return (fused[..., ::2].relu() * fused[..., 1::2])[..., :HIDDEN] @ self.second


def test_an_undeclared_layout_is_read_from_the_computation():
    up, down = stacks(plan_with_block(lambda _: Misleading(Undeclared())))
    assert (up.parts, up.transposed, up.interleaved) == (2, True, True)
    assert (down.parts, down.transposed, down.interleaved) == (1, True, False)


def test_a_layout_that_cannot_be_read_is_refused():
    class Opaque(Undeclared):
        def forward(self, tokens):
            raise NotImplementedError

    with pytest.raises(LowrollError, match=r"Opaque does not show which axis .* experts\.first"):
        plan_with_block(lambda _: Misleading(Opaque()))
    with pytest.raises(LowrollError, match=r"experts\.first \[4, 48, 192\].* do not fit together"):
        plan_with_block(lambda _: Misleading(Undeclared(fused=4 * HIDDEN)))


def test_attention_experts_are_experts_too(folder):
    plan = lowroll.plan(folder(AutoConfig.for_model("jetmoe", num_hidden_layers=1)))
    found = {e.name.split(".", 3)[3]: e.parts for e in plan.entries if e.role is Role.EXPERTS}
    assert found == {
        "mlp.input_linear.weight": 2,
        "mlp.output_linear.weight": 1,
        "self_attention.experts.input_linear.weight": 1,
        "self_attention.experts.output_linear.weight": 1,
    }
    assert not any(entry.transposed for entry in plan.entries)


def test_gpt2s_conv1d_is_a_transposed_linear_layer(folder):
    plan = lowroll.plan(folder(AutoConfig.for_model("gpt2", n_layer=1)))
    entry = by_name(plan)["transformer.h.0.mlp.c_fc.weight"]
    assert (entry.reason, entry.transposed) == ("linear layer", True)
    assert entry.part_shape == (1, 3072, 768)


@pytest.mark.parametrize(
    ("model_type", "values", "router"),
    available(
        ("dbrx", {"n_layers": 1, "attn_config": {"rope_theta": 1e4}}, "ffn.router.layer.weight"),
        ("doge", {"num_hidden_layers": 1, "is_moe": True}, "mlp.router_gate.weight"),
    ),
)
def test_experts_that_would_be_skipped_are_an_error(folder, model_type, values, router):
    with pytest.raises(LowrollError, match=rf"{router} is a router, but .* would be skipped"):
        lowroll.plan(folder(AutoConfig.for_model(model_type, **values)))


# Names on disk


@pytest.mark.parametrize("model_type", TYPES)
def test_checkpoint_tensors_are_what_save_pretrained_writes(tmp_path, model_type):
    hf_model = moe_types.model(model_type)
    hf_model.save_pretrained(tmp_path)
    on_disk = load_file(tmp_path / "model.safetensors")
    in_memory = hf_model.state_dict()
    plan = lowroll.plan(tmp_path)
    assert plan == lowroll.plan(hf_model)
    assert sorted([*plan.quantized, *plan.kept]) == sorted(on_disk)
    assert sorted(name for e in plan.entries for name in (e.name, *e.tied)) == sorted(in_memory)
    assert plan.bytes_before == sum(tensor.nbytes for tensor in on_disk.values())

    for entry in plan.entries:
        for tensor in entry.pieces:
            is_swapped = (model_type, entry.role) == ("qwen3_vl_moe", Role.EXPERTS)  # as published
            assert (
                tensor.shape
                == (on_disk[tensor.name].mT if is_swapped else on_disk[tensor.name]).shape
            )
            if tensor.rearranged:
                assert (model_type, entry.role) == ("step3p7", Role.TOWER)
                continue
            values = in_memory[entry.name]
            values = values if tensor.expert is None else values[tensor.expert]
            values = values if tensor.part is None else values.chunk(2, dim=-2)[tensor.part]
            assert torch.equal(values, on_disk[tensor.name]), tensor.name


def test_a_tied_head_is_listed_once(folder):
    plan = lowroll.plan(folder("granitemoe"))
    entry = by_name(plan)["model.embed_tokens.weight"]
    assert (entry.reason, entry.tied) == ("embedding", ("lm_head.weight",))
    assert "lm_head.weight" not in plan.kept


def test_a_tensor_that_loading_splits_has_one_decision(folder):
    model = folder(AutoConfig.for_model("inkling_mm_model", text_config={"num_hidden_layers": 1}))
    name = "mlp.shared_experts.shared_w13_weight"
    assert in_layer(lowroll.plan(model).quantized, 0)[name] == "expert weights"
    assert name in in_layer(lowroll.plan(model, keep=[name]).kept, 0)
    with pytest.raises(LowrollError, match=rf"Only part of .*{name} would be quantized"):
        lowroll.plan(model, keep=["shared_experts.up_proj"])


@pytest.mark.parametrize(
    ("model_type", "values", "matrices"),
    available(
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, 58 * 256 * 3),
        ("step3p7", {}, 42 * 3),
    ),
)
def test_a_full_size_model_needs_only_its_configuration(folder, model_type, values, matrices):
    plan = lowroll.plan(folder(AutoConfig.for_model(model_type, **values)))
    assert list(plan.quantized.values()).count("expert weights") == matrices


# Keep patterns


def kept_on_request(model, *patterns):
    plan = lowroll.plan(model, keep=patterns)
    return {name for name, why in plan.kept.items() if why.startswith("matches the keep pattern")}


def test_patterns_match_at_dots(folder):
    model = folder("deepseek_v3")  # The first layer is dense, with an `mlp.gate_proj`.
    assert lowroll.plan(model, keep=["mlp.gate"]) == lowroll.plan(model)
    plan = lowroll.plan(model, keep=["mlp.gate"], quantize_router=True)
    assert plan.quantized == lowroll.plan(model).quantized
    assert plan.kept["model.layers.1.mlp.gate.weight"] == "matches the keep pattern 'mlp.gate'"


def test_keeping_mlp_gate_spares_no_fused_gate_up_proj():
    hf_model = meta_model(moe_types.config("qwen3_moe", mlp_only_layers=[0]))
    hf_model.model.layers[0].mlp = meta_model(AutoConfig.for_model("phi3")).model.layers[0].mlp
    plan = make_plan(hf_model, Precision("fp8_block", keep=["mlp.gate"], quantize_router=True))
    assert plan.quantized["model.layers.0.mlp.gate_up_proj.weight"] == "linear layer"
    assert [name for name in plan.kept if ".mlp." in name] == ["model.layers.1.mlp.gate.weight"]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["o_proj"], {f"model.layers.{i}.self_attn.o_proj.weight" for i in (0, 1)}),
        (["layers.0.*.[qk]_proj"], {f"model.layers.0.self_attn.{x}_proj.weight" for x in "qk"}),
        (
            ["0.self_attn.v_proj", "1.self_attn.v_proj.weight"],
            {f"model.layers.{i}.self_attn.v_proj.weight" for i in (0, 1)},
        ),
        (["layers.1.*.experts.*.w2"], each_expert("model.layers.1.block_sparse_moe", "w2")),
        (
            ["1.mlp.experts.gate_up_proj"],
            each_expert("model.layers.1.block_sparse_moe", "w1", "w3"),
        ),
        (["lm_head"], set()),
    ],
)
def test_patterns_match_names_on_disk_and_in_memory(folder, patterns, expected):
    assert kept_on_request(folder("mixtral"), *patterns) == expected


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (["self_atn"], r"'self_atn' matches no tensor.*Did you mean 'self_attn'"),
        (["proj"], r"'proj' matches no tensor; patterns match whole components"),
        ([""], r"'' matches no tensor"),
        (["w1"], r"only part of model\.layers\.0\.mlp\.experts\.gate_up_proj"),
        (["experts.3"], r"only part of model\.layers\.0\.mlp\.experts\.gate_up_proj"),
        ([7], r"must be a string, not 7"),
        (7, r"must be a list of patterns, not 7"),
    ],
)
def test_bad_patterns_are_refused(folder, keep, message):
    with pytest.raises(LowrollError, match=message):
        lowroll.plan(folder("mixtral"), keep=keep)


# Sizes


def test_bytes_before_and_after(folder):
    plan = lowroll.plan(folder("mixtral", hidden_size=256, intermediate_size=192))
    sizes = {name: (e.bytes_before, e.bytes_after) for name, e in by_name(plan).items()}
    layer = in_layer(sizes)
    fused = EXPERTS * 2 * 192 * 256
    # Gate and up have 2×2 blocks each; as one matrix of 384 rows they would have 3×2 together.
    assert layer["mlp.experts.gate_up_proj"] == (2 * fused, fused + EXPERTS * 2 * 4 * 4)
    assert layer["self_attn.k_proj.weight"] == (2 * 128 * 256, 128 * 256 + 2 * 4)
    assert layer["mlp.gate.weight"] == (2 * EXPERTS * 256,) * 2
    assert (plan.bytes_before, plan.bytes_after) == (3_417_600, 1_845_216)


def test_bf16_quantizes_nothing(folder):
    plan = lowroll.plan(folder("mixtral"), "bf16")
    assert (plan.quantized, plan.bytes_after) == ({}, plan.bytes_before)
    assert plan.kept["model.layers.0.self_attn.q_proj.weight"] == "the format is bf16"


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "llama4"])
def test_experts_must_split_into_whole_blocks(folder, model_type):
    model = folder(model_type, intermediate_size=384, num_attention_heads=6, num_key_value_heads=6)
    plan = partial(lowroll.plan, model, keep=["self_attn"])
    with pytest.raises(LowrollError, match=r"(?s)width 384 .* over 2 .* whole model: 1, 3\."):
        plan(tensor_parallel=2)
    assert plan(tensor_parallel=3) == plan()


def test_only_what_is_quantized_must_split_into_blocks(folder):
    model = folder("mixtral", hidden_size=512, intermediate_size=384)
    assert lowroll.plan(model, keep=["experts"], tensor_parallel=2).format == "fp8_block"
    assert lowroll.plan(model, "bf16", tensor_parallel=2).format == "bf16"
    with pytest.raises(LowrollError, match="run fused as experts differ in format"):
        lowroll.plan(model, keep=["gate_up_proj"], tensor_parallel=2)
    with pytest.raises(LowrollError, match="4 attention heads do not split over 3"):
        lowroll.plan(model, "bf16", tensor_parallel=3)


# Bad input


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp8_blok"}, r"Unknown format 'fp8_blok'.*Did you mean 'fp8_block'"),
        ({"tensor_parallel": 0}, r"tensor_parallel must be at least 1, not 0"),
        ({"tensor_parallel": "2"}, r"tensor_parallel must be an integer"),
    ],
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(LowrollError, match=message):
        lowroll.plan(folder("mixtral"), **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, r"Found no config\.json"),
        ('{"model_type": "mixtral"', r"Cannot read .*config\.json"),
        ("[]", r"config\.json"),
        ("{}", r"has the model_type None"),
        ('{"model_type": "mixtrall"}', r"does not define.*Did you mean 'mixtral'"),
        ('{"model_type": "mixtral", "hidden_size": "wide"}', r"Cannot read .*hidden_size"),
        ('{"model_type": "mixtral", "hidden_size": -8}', r"cannot build a mixtral model"),
        ('{"model_type": "mixtral", "num_local_experts": 100000}', r"9,600,000 expert matrices"),
        ('{"model_type": "modernbert-decoder"}', r"found no single decoder"),
        ('{"model_type": "vit"}', r"vit is not a causal language model"),
        ('{"model_type": "switch_transformers"}', r"switch_transformers is not a causal language"),
    ],
)
def test_bad_configurations_are_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(LowrollError, match=message):
        lowroll.plan(tmp_path)


def test_remote_code_is_never_run(folder):
    model = folder("mixtral")
    usual = lowroll.plan(model)
    path = model / "config.json"
    witness = model / "ran"
    (model / "custom.py").write_text(f"open({str(witness)!r}, 'w').close()\n")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    values = {**json.loads(path.read_text()), "auto_map": classes}

    path.write_text(json.dumps(values))
    assert lowroll.plan(model) == usual
    path.write_text(json.dumps({**values, "model_type": "custom"}))
    with pytest.raises(LowrollError, match="runs no remote code"):
        lowroll.plan(model)
    assert not witness.exists()


# The command


@pytest.mark.parametrize("model_type", [name for name in ("mixtral", "step3p7") if name in TYPES])
def test_json_lists_every_tensor_once(folder, command, model_type):
    model = folder(model_type)
    result = command("plan", model, "--format", "fp8", "--keep", "o_proj", "--json")
    document = json.loads(result.stdout)
    plan = lowroll.plan(model, keep=["o_proj"])
    tensors = document.pop("tensors")
    assert result.returncode == 0
    assert document == {
        "format_version": 1,
        "model": str(model),
        "format": "fp8_block",
        "bytes_before": sum(tensor["bytes_before"] for tensor in tensors),
        "bytes_after": sum(tensor["bytes_after"] for tensor in tensors),
    }
    assert len(tensors) == len(plan.quantized) + len(plan.kept)
    assert {t["name"]: t["reason"] for t in tensors if t["quantized"]} == plan.quantized
    assert {t["name"]: t["reason"] for t in tensors if not t["quantized"]} == plan.kept


def test_json_describes_an_experts_matrix(folder, command):
    name = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    tensors = json.loads(command("plan", folder("mixtral"), "--json").stdout)["tensors"]
    assert next(tensor for tensor in tensors if tensor["name"] == name) == {
        "name": name,
        "name_in_memory": "model.layers.1.mlp.experts.gate_up_proj",
        "shape": [INNER, HIDDEN],
        "quantized": True,
        "format": "fp8_block",
        "reason": "expert weights",
        "bytes_before": 2 * INNER * HIDDEN,
        "bytes_after": INNER * HIDDEN + 4,
    }


def test_the_table_folds_layers_and_experts_unless_all_are_asked_for(folder, command):
    def rows(*options):
        lines = command("plan", folder("mixtral"), *options).stdout.splitlines()
        return [line.split()[:3] for line in lines if ".w1." in line]

    assert rows() == [["model.layers.*.block_sparse_moe.experts.*.w1.weight", "8", "40×48"]]
    assert [count for _, count, _ in rows("--all")] == ["1"] * 8


def test_the_command_refuses_with_status_2(folder, command):
    model = folder("mixtral", intermediate_size=384)
    result = command("plan", model, "--tensor-parallel-size", 2, "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert "Rank counts that work: 1, 3." in result.stderr
