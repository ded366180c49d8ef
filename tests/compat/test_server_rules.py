"""The names, splits and limits that servers have for single families, as read from their sources.

tests/remote/test_server_loaders.py puts the same rules before the servers' own code.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import pytest
import served_types

from lowroll import LowrollError
from lowroll.checkpoint.writer.ignore_list import ignore_list, module_names
from lowroll.checkpoint.writer.spec import output_spec
from lowroll.compat.caveats import check_schemes
from lowroll.compat.ignore_lists import misreadings
from lowroll.compat.launch import Deployment, launch_settings
from lowroll.compat.shapes import shape_problems
from lowroll.planning import Precision, Role, make_plan, meta_model, plan_file
from lowroll.planning.modules import served_modules

import moe_types


@cache
def model_of(model_type):
    types = served_types if model_type in served_types.TYPES else moe_types
    return meta_model(types.config(model_type))


@pytest.mark.parametrize(
    ("server", "model_type", "keep", "name"),
    [
        ("vllm", "granitemoehybrid", "mamba", "model.layers.0.mixer.in_proj"),
        ("vllm", "gemma4", "self_attn", "model.language_model.layers.1.self_attn.qkv_proj"),
        ("sglang", "gemma4", "experts", "language_model.layers.0.moe.experts"),
        ("sglang", "kimi_k25", "o_proj", "model.layers.0.self_attn.o_proj"),
        ("sglang", "deepseek_v4", "w[qk]*", "model.layers.0.self_attn.wqkv_a"),
        ("sglang", "deepseek_v4", "wo_b", "model.layers.1.self_attn.indexer.wq_b"),
    ],
)
def test_an_ignore_list_holds_a_servers_own_names(server, model_type, keep, name):
    hf_model = model_of(model_type)
    plan = make_plan(hf_model, Precision("fp8_block", keep=[keep]))

    def misread(names):
        config = {"quant_method": "fp8", "ignored_layers": names}
        return [each.module for each in misreadings(server, "fp8", config, hf_model, plan)]

    assert misread(ignore_list(plan, [])) == []
    assert name in misread([n for e in plan.entries if not e.scheme for n in module_names(e)])


def test_no_list_makes_sglang_keep_a_layer_of_hunyuan():
    hf_model = model_of("hunyuan_v1_moe")
    plan = make_plan(hf_model, Precision("fp8_block", keep=["layers.0.*.o_proj"]))
    config = {"quant_method": "fp8", "ignored_layers": ignore_list(plan, [])}
    assert misreadings("vllm", "fp8", config, hf_model, plan) == []
    (found,) = misreadings("sglang", "fp8", config, hf_model, plan)
    assert found.module == "model.layers.0.self_attn.o_proj"


def test_v4s_queries_and_keys_share_one_layer_and_its_indexer_is_not_split():
    modules = {m.name: m for m in served_modules(make_plan(model_of("deepseek_v4")))}
    attention = "layers.1.attn"
    assert modules[f"{attention}.fused_wqa_wkv"].members == (
        f"{attention}.wq_a",
        f"{attention}.wkv",
    )
    splits = {leaf: modules[f"{attention}.{leaf}"].split.name for leaf in ("wq_b", "indexer.wq_b")}
    assert splits == {"wq_b": "HEADS", "indexer.wq_b": "NONE"}


_WIDE = {"hidden_size": 512, "head_dim": 128, "num_key_value_heads": 4}
_DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 128, "shared_intermediate_size": 256}


@pytest.mark.parametrize(
    ("model_type", "changes", "leaf", "in_vllm", "in_sglang"),
    [
        # Three matrices of 256 rows, which the whole of 768 would hide.
        ("lfm2_moe", {"hidden_size": 256}, "conv.in_proj", [1, 2], [1, 2]),
        ("granitemoehybrid", _MAMBA, "input_linear", [1, 2], [1, 2]),
        ("granitemoehybrid", _MAMBA, "output_linear", [1, 2], [1, 2]),
        # The last matrix has a row for each head, and so is a partial block.
        ("granitemoehybrid", _MAMBA, "mamba.in_proj", [1], []),
        ("qwen3_next", _DELTA_NET, "in_proj_ba", [1], []),
        ("qwen3_next", _DELTA_NET, "in_proj_qkvz", [1, 2, 3, 4, 6], [1, 2]),
        ("qwen3_5_moe", _DELTA_NET, "in_proj_qkvz", [1, 2], [1, 2]),
        # The global layer's one KV head is copied to each rank.
        ("gemma4", {"global_head_dim": 128}, "1.self_attn.qkv_proj", [1, 2, 4], [1, 2, 4]),
    ],
)
def test_a_fused_layer_splits_by_the_matrices_in_it(model_type, changes, leaf, in_vllm, in_sglang):
    config = moe_types.config(model_type, **_WIDE | changes)
    plan = make_plan(meta_model(config), Precision("fp8_block"))
    assert any(module.name.endswith(leaf) for module in served_modules(plan))

    def works(server, tp_size):
        problems = shape_problems(plan, config, [server], tp_size)
        return not any(name.endswith(leaf) for problem in problems for name in problem.modules)

    for server, expected in (("vllm", in_vllm), ("sglang", in_sglang)):
        assert [tp_size for tp_size in (1, 2, 3, 4, 6) if works(server, tp_size)] == expected


@pytest.mark.parametrize(
    ("model_type", "leaf", "format", "is_refused"),
    [
        ("deepseek_v32", "indexer.wk", "fp8_block", False),
        ("deepseek_v32", "indexer.wk", "nvfp4", True),
        ("deepseek_v32", "indexer.weights_proj", "fp8_block", True),
        ("deepseek_v4", "attn.compressor.wgate", "fp8_block", True),
    ],
)
def test_a_plan_that_quantizes_what_servers_never_do_is_refused(
    model_type, leaf, format, is_refused
):
    hf_model = model_of(model_type)
    usual = make_plan(hf_model, Precision(format))
    linear = next(entry for entry in usual.entries if entry.scheme and entry.role is Role.LINEAR)
    precision = {"scheme": linear.scheme, "activations": linear.activations}
    entries = [
        replace(entry, **precision) if f"{leaf}.weight" in entry.pieces[0].name else entry
        for entry in usual.entries
    ]
    spec = output_spec(hf_model, Precision(plan_file.with_entries(usual, entries)), None)
    remedy = f"--keep {leaf.removeprefix('attn.')}"
    with pytest.raises(LowrollError, match=remedy) if is_refused else nullcontext():
        check_schemes(spec, "vllm")


def test_sglang_is_started_so_that_it_can_update_v4(tmp_path):
    served_types.config("deepseek_v4").save_pretrained(tmp_path)
    plan = make_plan(model_of("deepseek_v4"), Precision("fp8_block"))
    words = launch_settings(str(tmp_path), plan, Deployment("sglang"), "out").serve
    assert words[:3] == ["env", "SGLANG_OPT_FP8_WO_A_GEMM=0", "python"]


def test_vllm_is_told_to_run_transformers_model_of_a_type_that_it_has_dropped(tmp_path):
    for model_type in ("dots1", "glm4_moe"):
        moe_types.config(model_type).save_pretrained(tmp_path)
        plan = make_plan(model_of(model_type))
        words = launch_settings(str(tmp_path), plan, Deployment("vllm"), "").serve
        assert ("--model-impl" in words) == (model_type == "dots1")
