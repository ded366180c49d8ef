"""Families whose published files differ from what transformers would save."""

import warnings

import pytest
import torch

from lowroll import Engine

import families
import folders
from checks import same_rollouts
from vendors.encodings import qwen_fp8

STACKS = ("experts.gate_up_proj", "experts.down_proj")


def rewrite(hf_model, folder, edit):
    hf_model.save_pretrained(folder)
    folders.edit_weights(folder, edit)
    return folder


def transpose_stacks(weights):
    weights |= {name: stack.mT for name, stack in weights.items() if name.endswith(STACKS)}


def test_qwen3_vl_is_read_either_way_round_and_written_as_published(tmp_path, command):
    hf_model = families.model("qwen3_vl_moe")
    published = rewrite(hf_model, tmp_path / "published", transpose_stacks)
    saved = rewrite(hf_model, tmp_path / "saved", lambda weights: None)
    loaded = type(hf_model).from_pretrained(published).state_dict()
    assert all(torch.equal(loaded[name], value) for name, value in hf_model.state_dict().items())

    keep = ["layers.0"]
    expected = folders.sample(Engine(hf_model, "fp8", keep=keep))
    kept_stack = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    for source in (published, saved):
        with warnings.catch_warnings(action="error"):  # its text part claims to tie the head
            assert same_rollouts(folders.sample(Engine(source, "fp8", keep=keep)), expected)
        out = folders.convert(source, source.with_suffix(".fp8"), "fp8", keep=keep)
        assert torch.equal(folders.tensors(out)[kept_stack], folders.tensors(published)[kept_stack])
        assert same_rollouts(folders.sample(Engine(out)), expected)
        result = command("check", out, "--against", source)
        assert result.returncode == 0, result.stdout


def test_qwen3_vls_fp8_stacks_are_transposed_with_their_scales(tmp_path):
    hf_model = families.model("qwen3_vl_moe", hidden_size=384, moe_intermediate_size=128)
    decoded = {}

    def quantize_stacks(weights):
        for name in [name for name in weights if name.endswith(STACKS)]:
            stored, right = qwen_fp8(weights[name].mT, None)
            weights[name], weights[f"{name}_scale_inv"] = stored.values()
            decoded[name] = right.mT

    declared = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    hf_model.config.quantization_config = declared | {"weight_block_size": [128, 128]}
    found = folders.matrices(rewrite(hf_model, tmp_path, quantize_stacks))
    assert len(decoded) == 4
    assert all(torch.equal(found[name], values) for name, values in decoded.items())


@pytest.mark.parametrize(
    ("name", "changes", "extra"),
    [
        # Gemma's layers that share keys and values store projections that nothing reads.
        ("gemma4+dense", {}, "model.language_model.layers.3.self_attn.k_proj.weight"),
        ("glm4_moe_lite", {"num_nextn_predict_layers": 1}, "model.layers.2.eh_proj.weight"),
        ("qwen3_next", {}, "mtp.fc.weight"),
        ("ernie4_5_moe", {}, "model.mtp_block.0.mlp.up_proj.weight"),
    ],
)
def test_tensors_that_the_model_does_not_use_are_passed_over(tmp_path, name, changes, extra):
    hf_model = families.model(name, **changes)
    source = rewrite(hf_model, tmp_path / "in", lambda w: w.update({extra: torch.ones(32, 128)}))
    out = folders.convert(source, tmp_path / "out", "fp8")
    assert extra in folders.tensors(out)
    assert same_rollouts(folders.sample(Engine(out)), folders.sample(Engine(hf_model, "fp8")))


@pytest.mark.exhaustive
def test_gemmas_layers_that_share_a_cache_store_its_scales_as_servers_need(tmp_path, command):
    hf_model = families.model("gemma4+dense")
    out = folders.convert(hf_model, tmp_path / "out", "fp8", kv_format="fp8")
    scales = [value for name, value in folders.tensors(out).items() if name.endswith(".k_scale")]
    assert scales[0] == scales[2] != scales[1] == scales[3]
    calibrated = Engine(hf_model, "fp8", kv_format="fp8", calibration=folders.PROMPTS)
    assert same_rollouts(folders.sample(Engine(out, kv_format="fp8")), folders.sample(calibrated))
    folders.edit_weights(out, lambda w: w.pop("model.language_model.layers.3.self_attn.k_scale"))
    assert "layers.3.self_attn has no key scale" in " ".join(command("check", out).stdout.split())
