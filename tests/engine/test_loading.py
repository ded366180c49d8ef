"""What `Engine` accepts as a model, and what it refuses."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import lowroll
from lowroll import Engine, LowrollError
from lowroll.conversion.check import check
from lowroll.utils import memory

import families
import folders
import tiny
from checks import same_rollouts

EXPERT = "model.layers.2.mlp.experts.3.up_proj.weight"
HEAD = "lm_head.weight"


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("qwen3_moe"), tmp_path / "model")


def sample(model):
    return Engine(model, "fp8").generate([[1, 2, 3]], max_tokens=8)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_moe"])
def test_a_folder_its_shards_and_a_model_in_memory_are_the_same(saved, tmp_path, model_type):
    tiny.save(tiny.model(model_type), tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    expected = sample(saved(model_type))
    assert same_rollouts(sample(str(tmp_path)), expected)
    assert same_rollouts(sample(tiny.model(model_type)), expected)


def test_a_model_in_memory_is_left_as_it_was():
    hf_model = tiny.model("granitemoe")
    ids = torch.tensor([[1, 2, 3]])
    before = hf_model(ids).logits
    sample(hf_model)
    assert torch.equal(hf_model(ids).logits, before)


def test_weights_stay_quantized_in_memory():
    hf_model = tiny.model("granitemoe", hidden_size=384, intermediate_size=256)
    for format in ("bf16", "fp8"):
        engine = Engine(hf_model, format)
        assert engine.weight_bytes == pytest.approx(engine.plan.bytes_after, rel=0.06)
    assert engine.weight_bytes < 0.3 * engine.plan.bytes_before


def test_without_a_tokenizer_only_ids_are_taken():
    engine = Engine(tiny.model("llama"))
    assert engine.generate([[1]], max_tokens=2)[0].text == ""
    with pytest.raises(LowrollError, match="needs a tokenizer"):
        engine.generate(["hello"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "Unknown format 'int3'"),
        ({"format": "bf16", "activations": "dynamic"}, "bf16 activations 'dynamic'"),
        ({"backend": "cuda"}, "Unknown backend"),
        ({"device": "mps"}, "it runs on cpu, not mps"),
        ({"kv_format": "int8"}, "Unknown kv_format"),
        ({"max_batch_tokens": 0}, "at least 1"),
        ({"format": "fp8", "keep": ["self_atn"]}, "Did you mean 'self_attn'"),
    ],
)
def test_bad_arguments(saved, options, message):
    with pytest.raises(LowrollError, match=message):
        Engine(saved("llama"), **options)


def test_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(LowrollError, match=r"Unknown model.*neither a folder"):
        Engine(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "does not run mamba models"),
        ({"hidden_act": "gelu"}, "gelu, not silu"),
        ({"num_key_value_heads": 4}, "KV heads of model.layers.0.self_attn do not divide"),
        ({"num_experts_per_tok": 6}, "top_k is 6, but there are only 5 experts"),
        ({"hidden_size": 150}, r"has the shape \[259, 144\].*calls for \[259, 150\]"),
    ],
)
def test_a_configuration_that_cannot_be_run(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(LowrollError, match=message):
        Engine(folder)


@pytest.mark.parametrize("size", [0, 100, -1])
def test_a_truncated_file(folder, size):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(LowrollError, match=r"model\.safetensors is truncated or damaged"):
        Engine(folder)


def test_pickles_are_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(LowrollError, match="never unpickles"):
        Engine(folder)


@pytest.mark.parametrize(
    ("shard", "message"),
    [("../other.safetensors", "not a file beside it"), ("gone.safetensors", "gone.*is missing")],
)
def test_a_bad_index(folder, shard, message):
    (folder / "model.safetensors").rename(folder.parent / "other.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(LowrollError, match=message):
        Engine(folder)


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_a_nan_weight_is_named_with_its_position(folder, format):
    edit_weights(folder, lambda tensors: tensors[EXPERT][7, 9].fill_(torch.nan))
    with pytest.raises(LowrollError, match=rf"Found nan in {EXPERT} at \[7, 9\]"):
        Engine(folder, format)


def test_a_missing_expert_is_named(folder):
    edit_weights(folder, lambda tensors: tensors.pop(EXPERT))
    with pytest.raises(LowrollError, match=f"missing: {EXPERT}"):
        Engine(folder)


def test_weights_that_overflow(folder):
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"].fill_(3e38))
    with pytest.raises(LowrollError, match="logits are not finite"):
        Engine(folder)


def test_too_little_memory_is_refused_before_the_weights_are_looked_for(folder, monkeypatch):
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(memory, "available", lambda: 2**20)
    with pytest.raises(LowrollError, match=r"Not enough memory.*1\.00 MiB is available"):
        Engine(folder)


@pytest.mark.filterwarnings("ignore:The configuration ties")
@pytest.mark.parametrize("factor", [1, -1], ids=["equal", "unequal"])
def test_a_stored_head_is_untied_if_it_differs_as_in_transformers(saved, tmp_path, factor):
    folder = shutil.copytree(saved("granitemoe"), tmp_path / "model")
    edit_weights(folder, lambda t: t.update({HEAD: factor * t["model.embed_tokens.weight"]}))
    hf_model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    engine = Engine(folder, kv_format="fp32")
    assert any(entry.tied for entry in engine.plan.entries) == (factor == 1)
    rollouts = folders.sample(engine)
    for rollout, logprobs in zip(rollouts, lowroll.score(hf_model, rollouts), strict=True):
        assert (rollout.logprobs - logprobs).abs().max() < 1e-4

    out = folders.convert(folder, tmp_path / "out", "fp8")
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (factor == 1)
    assert not check(out, against=folder).findings
    assert [note.kind for note in check(folder).notes] == ["untied-head"] * (factor != 1)
    for same in (out, hf_model, folders.convert(hf_model, tmp_path / "from_memory", "fp8")):
        assert same_rollouts(sample(same), sample(folder))


@pytest.mark.filterwarnings("ignore:The configuration ties")
def test_a_head_that_differs_is_audited(saved, command):
    folder = shutil.copytree(saved("granitemoe"), Path("model"))
    edit_weights(folder, lambda t: t.update({HEAD: -t["model.embed_tokens.weight"]}))
    Path("prompts.txt").write_text("a\nb\n")
    options = "--prompts", "prompts.txt", "--max-tokens", 4, "--format", "fp8", "--json"
    result = command("audit", folder, *options)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "step3p7"])
def test_a_multi_token_prediction_layer_is_skipped(family, tmp_path):
    def add_layer(number):
        def edit(tensors):
            last = {name: t for name, t in tensors.items() if name.startswith("model.layers.1.")}
            for name, tensor in last.items():
                tensors[name.replace("layers.1.", f"layers.{number}.")] = tensor.clone()

        return edit

    hf_model = families.model(family, num_nextn_predict_layers=1)
    folder = tmp_path / "model"
    hf_model.save_pretrained(folder)
    quantized = folders.convert(folder, tmp_path / "quantized", "fp8")
    expected = sample(hf_model)
    for each in (folder, quantized):  # the second then has scales for it, as DeepSeek-R1 does
        edit_weights(each, add_layer(2))
        out = folders.convert(each, each.with_name(f"{each.name}-out"), "fp8")
        assert "model.layers.2.input_layernorm.weight" in folders.tensors(out)
        assert same_rollouts(sample(each), expected)
        assert same_rollouts(sample(out), expected)
    edit_weights(folder, add_layer(3))
    with pytest.raises(LowrollError, match=r"Unknown tensor 'model\.layers\.3\."):
        Engine(folder)


def test_gpt_oss_in_mxfp4_is_warned_of_unless_it_is_the_converted_model(tmp_path):
    hf_model = families.model("gpt_oss")

    def convert(model, format, keep=None):
        lowroll.convert(model, tmp_path / ("quiet" if keep else "warned"), format, keep=keep)

    for call in (lowroll.plan, Engine, convert):
        with pytest.warns(UserWarning, match=r"attention, while `convert` keeps.*--keep self_attn"):
            call(hf_model, "mxfp4")
        with warnings.catch_warnings(action="error"):
            call(hf_model, "mxfp4", keep=["self_attn"])
    assert folders.contents(tmp_path / "warned") == folders.contents(tmp_path / "quiet")
