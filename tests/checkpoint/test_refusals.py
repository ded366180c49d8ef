"""What no reader knows is refused by name, before any weight is read or downloaded."""

import copy
import json

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError

import lowroll
from lowroll import Engine, LowrollError
from lowroll.checkpoint import Checkpoint
from lowroll.checkpoint.files import TensorFiles
from lowroll.conversion.check import check

import vendors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ATTENTION = "model.layers.1.self_attn"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
READERS = {
    "engine": lambda model, out: Engine(model),
    "convert": lambda model, out: lowroll.convert(model, out / "out"),
    "check": lambda model, out: check(model),
}


def compressed(inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": INT4 | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.fixture(scope="module")
def files(shared, tmp_path_factory):
    return vendors.write(shared, "nvidia--Qwen3-235B-A22B-NVFP4", tmp_path_factory.mktemp("vendor"))


@pytest.fixture
def reads(monkeypatch):
    """The names of the tensors that have been read."""
    names = []
    read = TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda self, n: names.append(n) or read(self, n))
    return names


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """The files fetched from a mock of the Hub, on which org/model is the folder `hub`."""
    names = []

    def download(repository, name):
        assert repository == "org/model"
        if not (tmp_path / "hub" / name).exists():
            raise EntryNotFoundError(name)
        names.append(name)
        return str(tmp_path / "hub" / name)

    monkeypatch.setattr("lowroll.planning.hf_models.hf_hub_download", download)
    return names


@pytest.mark.parametrize(
    "name",
    [
        f"{ATTENTION}.q_proj.pre_quant_scale",  # AWQ's, without which the weight is wrong
        "model.layers.1.mlp.experts.3.up_proj.weight_g_idx",
        "value_head.weight",
        "model.layers.1.cross_attn.k_proj.k_scale",
    ],
)
def test_an_unknown_tensor_is_named_before_any_is_read(files, name, reads, command, tmp_path):
    folder = vendors.save(tmp_path / "model", files.configs, files.stored | {name: torch.ones(4)})
    for reader in ("engine", "convert"):
        with pytest.raises(LowrollError, match=f"Unknown tensor '{name}'"):
            READERS[reader](folder, tmp_path)
    result = command("check", folder, "--json")
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert [(f["kind"], f["names"]) for f in report["findings"]] == [("unknown-tensor", [name])]
    assert "unread-values" in [note["kind"] for note in report["notes"]]
    assert not reads
    assert not (tmp_path / "out").exists()
    check(files.folder)
    assert set(reads) == set(files.stored)


@pytest.mark.parametrize("reader", READERS)
def test_an_unknown_name_in_a_hub_models_index_stops_the_download(
    files, reader, downloads, tmp_path
):
    vendors.save(tmp_path / "hub", files.configs, files.stored | {"value_head.bias": torch.ones(1)})
    with pytest.raises(LowrollError, match=r"Unknown tensor 'value_head\.bias'"):
        READERS[reader]("org/model", tmp_path)
    assert set(downloads) == {*files.configs, "model.safetensors.index.json"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long) for name in vendors.RELEASES]
)
def test_no_published_index_stops_the_download(shared, name, downloads, tmp_path):
    vendors.write(shared, name, tmp_path).folder.rename(tmp_path / "hub")
    assert not check("org/model").findings
    assert "model-00002-of-00002.safetensors" in downloads


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "awq"}, 'quant_method is "awq"'),
        ({"quant_algo": "W4A8_AWQ"}, 'quant_algo is "W4A8_AWQ"'),
        (FP8 | {"expert_dtype": "int4"}, 'expert_dtype is "int4"'),
        (FP8 | {"moe_quant_algo": "NVFP4"}, 'moe_quant_algo is "NVFP4"'),
        (FP8 | {"store_dtype": "mxfp4"}, 'store_dtype is "mxfp4"'),
        (compressed(symmetric=False), "symmetric is false"),
        (compressed(num_bits=3), "num_bits is 3"),
        (compressed(actorder="group"), 'actorder is "group"'),
        (compressed(strategy="tensor"), 'strategy is "tensor"'),
        (compressed(group_size=-1), "group_size is -1"),
        (compressed({"type": "int", "num_bits": 8}), "int4 takes no static activations"),
        (compressed({"type": "int", "num_bits": 4, "dynamic": True}), "num_bits is 4"),
        (compressed({"type": "float", "num_bits": 8, "dynamic": True}), 'type is "float"'),
        (compressed({"type": "int", "num_bits": 8, "symmetric": False}), "symmetric is false"),
    ],
)
def test_a_declaration_that_cannot_be_followed_stops_the_download(
    files, declared, message, downloads, tmp_path
):
    # Weights would be fetched to see whether a tied head differs from the embedding.
    config = files.configs["config.json"] | {"tie_word_embeddings": True}
    config["quantization_config"] = declared
    vendors.save(tmp_path / "hub", {"config.json": config}, files.stored)
    for read in READERS.values():
        with pytest.raises(LowrollError, match=message):
            read("org/model", tmp_path)
    assert set(downloads) == {"config.json"}


def test_the_engine_refuses_a_setting_that_transformers_would_ignore(shared, tmp_path):
    config = json.loads((shared / "configs/moonshotai--Kimi-K2-Instruct/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"scoring_func": "softmax"}))
    with pytest.raises(LowrollError, match="scoring_func is 'softmax', but transformers"):
        Engine(tmp_path)


def test_kv_scales_are_read_under_vllms_names_and_may_all_be_absent(files, tmp_path):
    plan = lowroll.plan(files.folder, "bf16")
    renamed = {
        name.replace("k_proj.k_", "attn.k_").replace("v_proj.v_", "attn.v_"): tensor
        for name, tensor in files.stored.items()
    }
    folder = vendors.save(tmp_path / "renamed", files.configs, renamed)
    assert Checkpoint(folder).scales(plan).kv[ATTENTION] == pytest.approx((0.06, 0.04))

    stored = copy.copy(files.stored)
    for layer, expected in ((0, ["missing-scale"]), (1, [])):
        for side in "kv":
            del stored[f"model.layers.{layer}.self_attn.{side}_proj.{side}_scale"]
        report = check(vendors.save(tmp_path / str(layer), files.configs, stored))
        assert [finding.kind for finding in report.findings] == expected
    assert "uncalibrated-kv" in [note.kind for note in report.notes]
