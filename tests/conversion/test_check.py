"""Converted models pass `lowroll check`; corrupted in one way, they fail in exactly that way."""

import json
import re
import shutil
import warnings
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

import lowroll
from lowroll.checkpoint.dialects import DIALECTS
from lowroll.conversion.check import check

import moe_types

SIZES = {
    "qwen3_moe": {"moe_intermediate_size": 384, "num_attention_heads": 6, "head_dim": 128},
    "qwen2_moe": {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    "deepseek_v3": {"moe_intermediate_size": 128, "q_lora_rank": 128, "kv_lora_rank": 32},
    "granitemoe": {},
    "gpt_oss": {"head_dim": 32},
    "llama4": {"head_dim": 32, "intermediate_size_mlp": 128},
}
LAYER = "model.layers.1"
ROUTER = f"{LAYER}.mlp.gate"
BIAS = f"{ROUTER}.e_score_correction_bias"
GATE, UP, DOWN = (f"{LAYER}.mlp.experts.2.{leaf}_proj" for leaf in ("gate", "up", "down"))
QUERY, KEY = (f"{LAYER}.self_attn.{leaf}_proj" for leaf in "qk")

# Each spec is a dialect and a format.
FP8, PER_TENSOR = ("fp8", "fp8_block"), ("fp8", "fp8_tensor")
NVFP4, CT_NVFP4 = ("modelopt", "nvfp4"), ("compressed-tensors", "nvfp4")
CT_FP8, CT_MXFP8 = ("compressed-tensors", "fp8_block"), ("compressed-tensors", "mxfp8")
GPT_OSS = ("mxfp4", "mxfp4")
UNCALIBRATED = [
    (name, format)
    for name, dialect in DIALECTS.items()
    for format, activations in dialect.WRITES.items()
    if activations != ("static",)
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A function from a model type to a read-only folder in BF16, with any routing bias in fp32."""
    folders = {}

    def folder_of(model_type="qwen3_moe"):
        if model_type not in folders:
            sizes = {"hidden_size": 128, "intermediate_size": 128, **SIZES[model_type]}
            folders[model_type] = tmp_path_factory.mktemp(model_type)
            moe_types.model(model_type, **sizes).bfloat16().save_pretrained(folders[model_type])
            with edit_tensors(folders[model_type]) as tensors:
                if BIAS in tensors:
                    tensors[BIAS] = torch.tensor([7.0, 7.01, 6.99, 7.02])
        return folders[model_type]

    return folder_of


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("converted")


@pytest.fixture
def converted(source, originals, tmp_path):
    """A function from a spec and a model type to a checkpoint that may be corrupted."""

    def copy(spec=FP8, model_type="qwen3_moe", keep=None):
        dialect, format = spec
        name = "-".join([*spec, model_type, *(keep or ())])
        if not (originals / name).exists():
            with warnings.catch_warnings(action="ignore"):  # about readers, as tested below
                model = source(model_type)
                lowroll.convert(model, originals / name, format, dialect=dialect, keep=keep)
        return shutil.copytree(originals / name, tmp_path / name)

    return copy


@contextmanager
def edit_tensors(folder):
    """Yield the folder's tensors, and write them back as one file."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")


@contextmanager
def edit_quant_config(folder):
    """Yield the folder's `quantization_config`, and write it back as its only one."""
    config = json.loads((folder / "config.json").read_text())
    yield config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").unlink(missing_ok=True)


def set_ignore(folder, patterns):
    with edit_quant_config(folder) as config:
        for key in config.keys() & {"ignore", "ignored_layers", "modules_to_not_convert"}:
            config[key] = patterns


def quantize(tensors, module):
    quantized = lowroll.quantize(tensors[f"{module}.weight"])
    tensors[f"{module}.weight"] = quantized.codes.view(torch.float8_e4m3fn)
    tensors[f"{module}.weight_scale_inv"] = quantized.scale


def restore(tensors, original, within):
    """Put back the source's tensors whose names contain this."""
    for name in [name for name in tensors if within in name]:
        del tensors[name]
    tensors |= {n: t for n, t in load_file(original / "model.safetensors").items() if within in n}


def findings(folder, **options):
    """Check a folder, and map each kind of finding to the names that it was found in."""
    kinds = {}
    for finding in check(folder, **options).findings:
        kinds.setdefault(finding.kind, []).extend(finding.names)
    return kinds


def note_kinds(folder, **options):
    """Check a folder that must pass, and return the kinds of its notes."""
    report = check(folder, **options)
    assert report.findings == ()
    return {note.kind for note in report.notes}


# Valid checkpoints


@pytest.mark.parametrize("spec", UNCALIBRATED, ids="-".join)
def test_what_convert_writes_passes_and_has_its_formats_error(source, converted, spec):
    model_type = "gpt_oss" if spec == GPT_OSS else "qwen3_moe"
    report = check(converted(spec, model_type), against=source(model_type))
    assert (report.dialect, report.format, report.findings) == (*spec, ())
    assert len(report.errors) == report.weights
    by_type = {"int8": (0.004, 0.008), "int4": (0.09, 0.105), "fp4": (0.09, 0.125)}
    least, most = next((by_type[key] for key in by_type if key in spec[1]), (0.02, 0.03))
    for name, error in report.errors.items():
        linear = name.endswith("proj.weight") and spec != GPT_OSS
        assert least < error < most if linear or name.endswith("_proj") else error == 0, name


@pytest.mark.parametrize("model_type", list(SIZES))
def test_every_layout_passes(source, converted, model_type):
    assert findings(source(model_type)) == {}
    folder = converted(FP8, model_type)
    assert findings(folder) == findings(folder, against=source(model_type)) == {}


@pytest.mark.parametrize("spec", [FP8, NVFP4, CT_FP8], ids="-".join)
def test_experts_kept_on_purpose_are_only_noted(converted, spec):
    assert "kept-experts" in note_kinds(converted(spec, keep=["layers.0"]))


def test_a_quantized_source_serves_too(converted, tmp_path):
    nvfp4 = converted(CT_NVFP4)
    lowroll.convert(nvfp4, tmp_path / "plain", "bf16")
    report = check(tmp_path / "plain", against=nvfp4)
    assert (report.format, report.findings) == ("bf16", ())
    assert 0 < report.errors[f"{UP}.weight"] < 2**-8


# Which layers are quantized


def test_a_quantized_router_and_shared_gate(converted):
    folder = converted(FP8, "qwen2_moe")
    gate = f"{LAYER}.mlp.shared_expert_gate"
    with edit_tensors(folder) as tensors:
        quantize(tensors, ROUTER)
        quantize(tensors, gate)
    assert findings(folder) == {
        "quantized-router": [f"{ROUTER}.weight"],
        "quantized-shared-gate": [f"{gate}.weight"],
    }


@pytest.mark.parametrize("spec", [FP8, NVFP4, CT_NVFP4], ids="-".join)
@pytest.mark.parametrize(
    ("within", "count"), [(f"{LAYER}.mlp.experts.2.", 3), (f"{LAYER}.mlp.experts.", 12)]
)
def test_skipped_experts(source, converted, spec, within, count):
    with edit_tensors(folder := converted(spec)) as tensors:
        restore(tensors, source(), within)
    ((kind, names),) = findings(folder).items()
    assert (kind, len(names)) == ("skipped-experts", count)
    assert all(name.startswith(within) for name in names)


def test_a_model_without_any_quantized_expert_has_skipped_them_listed_or_not(converted):
    assert list(findings(converted(FP8, "granitemoe", keep=["experts"]))) == ["skipped-experts"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_routing_bias_in_16_bits(source, converted, dtype):
    with edit_tensors(folder := converted(FP8, "deepseek_v3")) as tensors:
        tensors[BIAS] = tensors[BIAS].to(dtype)
    assert (
        findings(folder)
        == findings(folder, against=source("deepseek_v3"))
        == {"rounded-bias": [BIAS]}
    )
    assert findings(folder, against=folder) == {}  # it never had more bits


def test_a_bias_that_went_through_bf16_is_suspected_and_the_source_proves_it(source, converted):
    with edit_tensors(folder := converted(FP8, "deepseek_v3")) as tensors:
        tensors[BIAS] = tensors[BIAS].bfloat16().float()
    assert "rounded-bias" in note_kinds(folder)
    assert findings(folder, against=source("deepseek_v3")) == {"rounded-bias": [BIAS]}


# Scales and codes


@pytest.mark.parametrize(
    ("spec", "suffix"),
    [
        (FP8, "weight_scale_inv"),
        (PER_TENSOR, "weight_scale"),
        (NVFP4, "weight_scale"),
        (NVFP4, "weight_scale_2"),
        (CT_NVFP4, "weight_global_scale"),
        (CT_MXFP8, "weight_scale"),
    ],
)
def test_a_missing_scale(converted, spec, suffix):
    with edit_tensors(folder := converted(spec)) as tensors:
        del tensors[f"{DOWN}.{suffix}"]
    assert findings(folder) == {"missing-scale": [f"{DOWN}.weight"]}


@pytest.mark.parametrize(
    ("spec", "suffix", "value"),
    [
        *((FP8, "weight_scale_inv", value) for value in (0.0, -1.0, torch.inf, torch.nan)),
        (PER_TENSOR, "weight_scale", 0.0),
        (NVFP4, "weight_scale", 0),
        (NVFP4, "weight_scale", 0x7F),
        (NVFP4, "weight_scale_2", 0.0),
        (CT_NVFP4, "weight_global_scale", torch.inf),
        (CT_MXFP8, "weight_scale", 255),
    ],
)
def test_a_bad_scale(source, converted, spec, suffix, value):
    with edit_tensors(folder := converted(spec)) as tensors:
        scale = tensors[f"{UP}.{suffix}"].view(-1)
        (scale.view(torch.uint8) if isinstance(value, int) else scale)[-1] = value
    assert findings(folder, against=source()) == {"bad-scale": [f"{UP}.{suffix}"]}


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_code(converted, code):
    with edit_tensors(folder := converted()) as tensors:
        tensors[f"{UP}.weight"].view(torch.uint8)[200, 5] = code
    assert findings(folder) == {"nan-codes": [f"{UP}.weight"]}


def test_one_bad_scale_in_a_stack_of_experts(converted):
    name = f"{LAYER}.mlp.experts.gate_up_proj_scales"
    with edit_tensors(folder := converted(GPT_OSS, "gpt_oss")) as tensors:
        tensors[name][3, 255, 3] = 255
    assert findings(folder) == {"bad-scale": [name]}


@pytest.mark.parametrize(("spec", "suffix"), [(FP8, "weight_scale_inv"), (NVFP4, "weight_scale")])
def test_transposed_scales(converted, spec, suffix):
    with edit_tensors(folder := converted(spec)) as tensors:
        tensors[f"{UP}.{suffix}"] = tensors[f"{UP}.{suffix}"].T.contiguous()
    assert findings(folder) == {"scale-shape": [f"{UP}.weight"]}


def test_a_weight_with_several_faults_in_its_headers_is_reported_for_the_first_cause(converted):
    with edit_tensors(folder := converted(NVFP4)) as tensors:
        for module in (GATE, UP, DOWN):
            tensors[f"{module}.weight_scale"] = tensors[f"{module}.weight_scale"][:-1]
        del tensors[f"{UP}.weight_scale_2"], tensors[f"{DOWN}.weight_scale_2"]
        tensors[f"{DOWN}.weight"] = tensors[f"{DOWN}.weight"][:-1]
    assert findings(folder) == {
        "scale-shape": [f"{GATE}.weight"],
        "missing-scale": [f"{UP}.weight"],
        "contradiction": [f"{DOWN}.weight"],
    }


@pytest.mark.parametrize("module", [UP, KEY])
@pytest.mark.parametrize(
    ("spec", "suffix"),
    [(NVFP4, "weight_scale_2"), (CT_NVFP4, "weight_global_scale"), (PER_TENSOR, "weight_scale")],
)
def test_unequal_fused_scales(converted, spec, suffix, module):
    with edit_tensors(folder := converted(spec)) as tensors:
        tensors[f"{module}.{suffix}"] *= 1.01
    assert findings(folder) == {"unequal-fused-scales": [f"{module}.{suffix}"]}
    assert "unequal-fused-scales" not in findings(folder, target="transformers")  # it fuses nothing


def test_input_and_kv_scales(converted):
    folder = converted(PER_TENSOR)
    attention = f"{LAYER}.self_attn"
    with edit_quant_config(folder) as config:
        config |= {"activation_scheme": "static", "kv_cache_scheme": "static"}
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith(".weight_scale")]:
            tensors[name.replace("weight_scale", "input_scale")] = torch.tensor(0.5)
        for name in (f"model.layers.{n}.self_attn.{side}_scale" for n in (0, 1) for side in "kv"):
            tensors[name] = torch.tensor(0.02)
        tensors[f"{DOWN}.input_scale"] *= 2  # experts need not agree with each other
    assert findings(folder) == {}

    with edit_tensors(folder) as tensors:
        del tensors[f"{GATE}.input_scale"], tensors[f"{attention}.v_scale"]
        tensors[f"{DOWN}.input_scale"] *= 0
        tensors[f"{attention}.k_scale"] *= torch.inf
        tensors[f"{KEY}.input_scale"] *= 2
    assert findings(folder) == {
        "missing-scale": [f"{GATE}.weight", attention],
        "bad-scale": [f"{DOWN}.input_scale", f"{attention}.k_scale"],
        "unequal-fused-scales": [f"{KEY}.input_scale"],
    }


# Tensors against the configuration


def test_missing_unknown_and_non_finite_tensors_are_all_reported(converted):
    with edit_tensors(folder := converted()) as tensors:
        del tensors[f"{UP}.weight"], tensors[f"{DOWN}.weight"], tensors[f"{DOWN}.weight_scale_inv"]
        tensors["model.layers.2.input_layernorm.weight"] = torch.ones(128)
        tensors["model.norm.weight"][7] = torch.nan
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:-1]
    assert findings(folder) == {
        "missing-weight": [f"{UP}.weight", f"{DOWN}.weight"],
        "unknown-tensor": ["model.layers.2.input_layernorm.weight"],
        "non-finite-weight": ["model.norm.weight"],
        "contradiction": ["lm_head.weight"],
    }


def test_an_mtp_layer_is_noted_and_its_scales_are_checked(converted):
    extra = "mtp.layers.0.self_attn.o_proj"
    with edit_tensors(folder := converted()) as tensors:
        tensors[f"{extra}.weight"] = torch.randn(130, 128)
        quantize(tensors, extra)
    assert "extra-layer" in note_kinds(folder)
    with edit_tensors(folder) as tensors:
        tensors[f"{extra}.weight_scale_inv"][1] = 0
    assert findings(folder) == {"bad-scale": [f"{extra}.weight_scale_inv"]}


def test_experts_stored_both_stacked_and_apart(converted):
    stack = f"{LAYER}.mlp.experts.down_proj"
    with edit_tensors(folder := converted()) as tensors:
        quantized = lowroll.quantize(torch.randn(4, 128, 384))
        tensors[stack] = quantized.codes.view(torch.float8_e4m3fn)
        tensors[f"{stack}_scale_inv"] = quantized.scale
    assert list(findings(folder)) == ["repeated-weight"]


def test_a_quant_config_without_its_tensors_and_the_reverse(source, converted, tmp_path):
    folder = converted()
    plain = shutil.copytree(source(), tmp_path / "plain")
    shutil.copy(folder / "config.json", plain)
    shutil.copy(source() / "config.json", folder)
    assert findings(plain) == {"contradiction": [str(plain / "config.json")]}
    assert {kind: len(names) for kind, names in findings(folder).items()} == {"contradiction": 32}


# Targets


def test_an_ignore_list_is_checked_against_the_target_or_else_against_all(converted):
    set_ignore(folder := converted(), ["lm_head", "gate"])
    routers = ["model.layers.0.mlp.gate", ROUTER]
    assert findings(folder) == findings(folder, target="vllm") == {"ignore-list": routers}
    assert findings(folder, target="sglang") == findings(folder, target="transformers") == {}


def test_targets_that_err_alike_share_a_finding_that_names_the_pattern(converted):
    set_ignore(folder := converted(), ["lm_head", "model.layers.0.mlp.gate", ROUTER, UP])
    (finding,) = check(folder).findings
    assert finding.cause.startswith("For vLLM and SGLang, `ignored_layers` exempts modules")
    assert finding.examples == (f"{UP!r} matches {LAYER}.mlp.experts.",)


def test_modelopts_own_file_is_read_where_config_json_is_silent(source, converted):
    shutil.copy(source() / "config.json", folder := converted(NVFP4))
    assert findings(folder) == {}
    path = folder / "hf_quant_config.json"
    path.write_text(path.read_text().replace('"lm_head"', '"embed_tokens"'))
    assert findings(folder) == {"ignore-list": ["lm_head"]}


def test_shapes_fail_only_where_a_target_or_ranks_are_asked_for(converted):
    folder = converted(FP8, "granitemoe")  # two KV heads of 32 make half a block
    attention = [f"model.layers.{n}.self_attn.qkv_proj" for n in (0, 1)]
    assert note_kinds(folder) == {"shape", "unsupported"}
    assert findings(folder, target="vllm") == {"shape": attention}
    assert list(findings(folder, target="transformers")) == ["unsupported"]


def test_experts_that_do_not_split_pass_with_expert_parallelism(converted):
    options = {"target": "vllm", "tensor_parallel": 2}
    assert list(findings(folder := converted(), **options)) == ["shape"]
    assert findings(folder, **options, expert_parallel=True) == {}


@pytest.mark.parametrize(
    ("spec", "causes"),
    [
        (CT_MXFP8, {"sglang": "no scheme for MXFP8", "transformers": "to load experts in MXFP8"}),
        (("modelopt", "fp8_channel"), {"sglang": "each channel", "transformers": "no loader"}),
    ],
)
def test_a_scheme_that_only_vllm_has_is_unsupported_elsewhere(converted, spec, causes):
    folder = converted(spec)
    assert findings(folder, target="vllm") == {}
    for target, cause in causes.items():
        (finding,) = check(folder, target=target).findings
        assert (finding.kind, cause in finding.cause) == ("unsupported", True)


def test_check_gives_the_advice_that_plan_gives(source, converted):
    (finding,) = check(converted(), tensor_parallel=2).findings
    assert (finding.kind, finding.remedy[:28]) == ("shape", "Rank counts that work: 1, 3.")
    with pytest.raises(lowroll.LowrollError, match=re.escape(f"{finding.cause} {finding.remedy}")):
        lowroll.plan(source(), tensor_parallel=2)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (NVFP4, "no loader for modelopt"),
        (PER_TENSOR, "drops scales named weight_scale"),
        (CT_FP8, "fails to load experts in block FP8"),
        (CT_NVFP4, "leaves out the global scale"),
    ],
)
def test_what_transformers_cannot_load_suits_the_servers(converted, spec, cause):
    (finding,) = check(folder := converted(spec), target="transformers").findings
    assert (finding.kind, cause in finding.cause) == ("unsupported", True)
    assert findings(folder, target="vllm") == findings(folder, target="sglang") == {}


@pytest.mark.parametrize("target", ["vllm", "sglang"])
def test_servers_take_gpt_oss_only_in_its_own_dialect_and_whole(converted, target):
    assert findings(converted(GPT_OSS, "gpt_oss"), target=target, tensor_parallel=4) == {}
    assert list(findings(converted(CT_NVFP4, "gpt_oss"), target=target)) == ["unsupported"]
    partly = converted(GPT_OSS, "gpt_oss", keep=["layers.0"])
    assert findings(partly, target=target) == {"unsupported": ["model.layers.0.mlp.experts"]}
    assert findings(partly) == {}


def test_servers_cannot_name_the_scales_of_granites_stacks(source, converted):
    with edit_tensors(folder := converted(FP8, "granitemoe", keep=["self_attn"])) as tensors:
        restore(tensors, source("granitemoe"), "block_sparse_moe")
        for name in [name for name in tensors if name.endswith("put_linear.weight")]:
            quantize(tensors, name.removesuffix(".weight"))
    assert findings(folder, against=source("granitemoe")) == {}
    assert list(findings(folder, target="vllm")) == ["unsupported"]


# Against the source


def test_the_error_is_the_relative_frobenius_norm(source, converted, monkeypatch):
    monkeypatch.setattr("lowroll.conversion.check.comparison._VALUES_PER_STEP", 1)  # one block
    weight = load_file(source() / "model.safetensors")[f"{UP}.weight"].double()
    expected = (lowroll.quantize(weight.float()).dequantize() - weight).norm() / weight.norm()
    errors = check(converted(), against=source()).errors
    assert errors[f"{UP}.weight"] == pytest.approx(expected.item(), rel=1e-6)


def swap_gate_and_up(tensors):
    gate, up = f"{GATE}.weight", f"{UP}.weight"
    tensors[gate], tensors[up] = tensors[up], tensors[gate]


@pytest.mark.parametrize(
    ("spec", "corrupt", "modules"),
    [
        (FP8, swap_gate_and_up, [GATE, UP]),
        (FP8, lambda t: t[f"{UP}.weight_scale_inv"].mul_(1.1), [UP]),
        (FP8, lambda t: t[f"{UP}.weight_scale_inv"].fill_(3e38), [UP]),
        (FP8, lambda t: t[f"{QUERY}.weight"].view(torch.uint8)[700].zero_(), [QUERY]),
        (CT_NVFP4, lambda t: t[f"{DOWN}.weight_global_scale"].reciprocal_(), [DOWN]),
    ],
    ids=["swapped", "a tenth too large", "overflowing", "one row lost", "inverted"],
)
def test_errors_far_beyond_the_formats_show_only_against_the_source(
    source, converted, command, spec, corrupt, modules
):
    with edit_tensors(folder := converted(spec)) as tensors:
        corrupt(tensors)
    assert findings(folder) == {}
    result = command("check", folder, "--against", source(), "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (finding["kind"], finding["names"]) == ("large-error", [f"{m}.weight" for m in modules])


def test_a_kept_tensor_may_be_cast_but_not_changed_and_a_router_not_even_cast(source, tmp_path):
    wide, narrow = (shutil.copytree(source(), tmp_path / name) for name in ("wide", "narrow"))
    with edit_tensors(wide) as tensors:
        for name in ("lm_head.weight", f"{ROUTER}.weight"):
            tensors[name] = tensors[name].float() * (1 + 2**-12)
    with edit_tensors(narrow) as tensors:
        tensors["model.norm.weight"].view(torch.int16)[0] += 1
    changed = [f"{ROUTER}.weight", "model.norm.weight"]
    assert findings(narrow, against=wide) == {"changed-weight": changed}


# The command


def test_findings_alike_are_one_entry_with_a_count_examples_and_a_remedy(converted, command):
    result = command("check", folder := converted())
    assert (result.returncode, "checking" in result.stderr) == (0, True)
    assert result.stdout == "Checked 45 weights (fp8_block, fp8 dialect): no findings.\n"

    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if ".experts." in name and "scale" in name]:
            tensors[name].zero_()
    result = command("check", folder)
    lines = result.stdout.splitlines()
    assert (result.returncode, len(lines)) == (1, 8)
    assert lines[0].startswith("Finding bad-scale (24): ")
    assert lines[4:6] == ["    and 21 more", "  Remedy: Convert again from the source."]


def test_the_table_of_errors_folds_layers_unless_all_are_asked_for(source, converted, command):
    folder = converted()

    def rows(*options):
        lines = command("check", folder, "--against", source(), *options).stdout.splitlines()
        return [line.split()[:2] for line in lines if "up_proj" in line]

    assert rows() == [["model.layers.*.mlp.experts.*.up_proj.weight", "8"]]
    assert [count for _, count in rows("--all")] == ["1"] * 8


def test_json_is_one_document(converted, command):
    result = command("check", folder := converted(), "--target", "vllm", "--tp", 2, "--json")
    document = json.loads(result.stdout)
    (finding,) = document.pop("findings")
    assert result.returncode == 1
    assert finding.keys() == {"kind", "cause", "remedy", "count", "names", "examples"}
    assert document == {
        "format_version": 1,
        "checkpoint": str(folder),
        "against": None,
        "target": "vllm",
        "tensor_parallel": 2,
        "passed": False,
        "dialect": "fp8",
        "format": "fp8_block",
        "weights": 45,
        "notes": [],
        "errors": None,
    }


def index_with(folder, shard):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    index = {"weight_map": {"lm_head.weight": "first.safetensors", "model.norm.weight": shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def declare_awq(folder):
    with edit_quant_config(folder) as config:
        config["quant_method"] = "awq"


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda folder: index_with(folder, "second.safetensors"), r"second\.safetensors.* missing"),
        (lambda folder: index_with(folder, "../x.safetensors"), r"index\.json names '\.\./x"),
        (truncate, r"model\.safetensors is truncated"),
        (declare_awq, r'config\.json, .*quant_method is "awq"'),
        (lambda folder: set_ignore(folder, "lm_head"), r"config\.json, .* must be a list"),
        (lambda folder: (folder / "config.json").unlink(), r"no config\.json"),
    ],
    ids=["missing shard", "shard outside", "truncated", "dialect", "no list", "no config"],
)
def test_unreadable_files_end_with_status_2(converted, command, corrupt, message):
    with edit_tensors(folder := converted()):
        pass
    corrupt(folder)
    result = command("check", folder, "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.search(f"Error: .*{message}", result.stderr)


def test_a_wrong_source_or_option_ends_with_status_2(source, converted, command, tmp_path):
    folder = converted()
    moe_types.model("qwen3_moe").save_pretrained(smaller := tmp_path / "smaller")
    with edit_tensors(incomplete := shutil.copytree(source(), tmp_path / "incomplete")) as tensors:
        del tensors[f"{UP}.weight"]
    with edit_tensors(broken := shutil.copytree(source(), tmp_path / "broken")) as tensors:
        tensors[f"{UP}.weight"][0, 0] = torch.inf
    for options, message in [
        (["--against", source("gpt_oss")], r"config\.json describes another .* a gpt_oss model"),
        (["--against", smaller], r"smaller/config\.json .* is \[259, 48\], not \[259, 128\]"),
        (["--against", incomplete], rf"source \S+incomplete\. .*missing: {UP}"),
        (["--against", broken], rf"source \S+broken\. Its {UP}.weight holds NaN or infinity"),
        (["--target", "vlm"], r"Unknown target 'vlm'.*Did you mean 'vllm'"),
        (["--tp", 0], r"at least 1, not 0"),
    ]:
        result = command("check", folder, *options)
        assert (result.returncode, result.stdout) == (2, "")
        assert re.search(message, result.stderr), result.stderr
