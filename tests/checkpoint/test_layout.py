"""The tensors that an external engine is sent are those that `convert` writes."""

import json

import pytest
import torch

from lowroll import LowrollError
from lowroll.checkpoint.writer.layout import Layout
from lowroll.kernels import load_backend
from lowroll.sync.disk_store import DiskWeightStore
from lowroll.weights import named_tensors, quantize_weights, shards_of

import families
import folders
import tiny
from checks import assert_same_tensors


def assert_layout_matches(policy, folder):
    """Compare a checkpoint with what its saved layout gives: streamed, stored and as files."""
    Layout.load(folder).save(folder / "layout.json")
    layout = Layout.load(folder / "layout.json")
    written = folders.tensors(folder)
    written = {k: v for k, v in written.items() if not k.startswith(("vision_", "multi_modal_"))}
    streamed = quantize_weights(
        layout.plan, shards_of(layout.plan, named_tensors(policy)), load_backend("cpu")
    )
    assert_same_tensors(dict(layout.tensors(streamed)), written)
    store = DiskWeightStore(layout.plan)
    store.stage(shards_of(layout.plan, named_tensors(policy)))()
    assert_same_tensors(dict(layout.tensors(store.shards())), written)
    (folder / "again").mkdir()
    layout.write(store.shards(), folder / "again")
    assert_same_tensors(folders.tensors(folder / "again"), written)


@pytest.mark.parametrize(("dialect", "format", "activations"), folders.WRITABLE)
def test_every_dialect(dialect, format, activations, tmp_path):
    policy = tiny.model("qwen3_moe", **tiny.GROUPED)
    kv_format = "fp8" if activations == "static" else "bf16"
    options = {"dialect": dialect, "activations": activations, "kv_format": kv_format}
    assert_layout_matches(policy, folders.convert(policy, tmp_path / "out", format, **options))


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("granitemoe", "bf16"),
        ("granitemoe", "fp8"),
        ("gpt_oss", "mxfp4"),
        ("llama4", "bf16"),
        ("deepseek_v3", "fp8"),
        ("mixtral", "fp8"),
        ("nemotron_h", "nvfp4"),
    ],
)
def test_each_way_of_storing_experts(family, format, tmp_path):
    policy = families.model(family)
    assert_layout_matches(policy, folders.convert(policy, tmp_path / "out", format))


def test_vllm_is_also_sent_the_input_scales_that_its_reload_waits_for(tmp_path):
    policy = tiny.model("qwen3_moe", **tiny.GROUPED)
    written = folders.tensors(folder := folders.convert(policy, tmp_path / "out", "nvfp4"))
    layout = Layout.load(folder).for_vllm_reload()
    quantized = [name for name in written if name.endswith("weight_scale_2")]
    ones = {name.replace("weight_scale_2", "input_scale"): torch.ones(()) for name in quantized}
    assert ones
    sent = dict(layout.tensors(layout.quantize(named_tensors(policy))))
    assert_same_tensors(sent, written | ones)


def test_a_damaged_layout_or_another_json_file_is_refused(saved, command, tmp_path):
    folder = folders.convert(saved("qwen3_moe"), tmp_path / "fp8", "fp8")
    assert command("layout", folder, "--out", "l.json").returncode == 0
    assert "already exists" in command("layout", folder, "--out", "l.json").stderr
    document = json.loads((tmp_path / "l.json").read_text())
    for change, message in (
        ({"layout_version": 2}, "later release"),
        ({"layout_version": None}, "not a layout"),
        ({"dialect": None}, "damaged"),
        ({"dialect": "gguf"}, "damaged"),
        ({"scales": []}, "is not a layout .*: scales: "),
        ({"scales": {"inputs": {}}}, r"it lacks 'scales\.kv'"),
    ):
        (tmp_path / "bad.json").write_text(json.dumps(document | change))
        with pytest.raises(LowrollError, match=message):
            Layout.load(tmp_path / "bad.json")
    with pytest.raises(LowrollError, match=r"is not a layout .*: it lacks 'layout_version'"):
        Layout.load(folder / "config.json")
