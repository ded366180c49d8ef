"""Each published checkpoint, shrunken and written in its publisher's layout by other code."""

import json
import math
import re
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lowroll
from lowroll import Engine
from lowroll.checkpoint import TensorHeader, pretrained
from lowroll.checkpoint.writer.layout import Layout
from lowroll.conversion.check import check
from lowroll.formats import FORMATS, scheme_for
from lowroll.weights import named_tensors

import folders
import vendors
from checks import same_bits, same_rollouts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

R1, V4 = "deepseek-ai--DeepSeek-R1", "deepseek-ai--DeepSeek-V4-Flash"
K2, K25 = "moonshotai--Kimi-K2-Instruct", "moonshotai--Kimi-K2.5"
NANO = "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4"
STEP = "stepfun-ai--Step-3.7-Flash-FP8"
LEFT_TO_SERVERS = ("DeepSeek-V3.2", "DeepSeek-V4", "GLM-5", "Kimi-K2.5")
IN_ENGINE = [name for name in vendors.RELEASES if not any(n in name for n in LEFT_TO_SERVERS)]
ROTARY = ".rotary_emb.inv_freq"


def each(names, default=(R1, V4, K25, NANO), exhaustive=vendors.RELEASES):
    """Run a test on each of these releases, in the first tier that names it or else in `long`."""
    marks = dict.fromkeys(names, pytest.mark.long)
    marks |= {name: pytest.mark.exhaustive for name in names if name in exhaustive}
    marks |= {name: () for name in names if name in default}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


@pytest.fixture(scope="module")
def written(shared, tmp_path_factory):
    """A function that gives a release's shared, read-only files."""
    return cache(lambda name: vendors.write(shared, name, tmp_path_factory.mktemp("vendor")))


def findings(folder, **options):
    return {finding.kind: list(finding.names) for finding in check(folder, **options).findings}


def unstacked(weights):
    """Take Qwen3.5's stacks of experts apart, except in the prediction layer, as `convert` does."""
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    for name, values in weights.items():
        module, _, leaf = name.rpartition(".")
        if leaf in parts and name.startswith("model.language_model."):
            for expert, fused in enumerate(values):
                for part, matrix in zip(parts[leaf], fused.chunk(len(parts[leaf])), strict=True):
                    yield f"{module}.{expert}.{part}.weight", matrix
        elif not name.endswith(ROTARY):
            yield name, values


def test_every_published_configuration_has_a_release(shared):
    assert {path.parent.name for path in shared.glob("configs/*/config.json")} == {
        *vendors.RELEASES
    }


def test_the_writer_imports_neither_lowroll_nor_transformers():
    sources = "".join(path.read_text() for path in Path(vendors.__path__[0]).glob("*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", sources, re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"safetensors", "torch", "vendors"}


@each(vendors.RELEASES, default=(), exhaustive=[STEP])
def test_at_full_size_the_headers_add_up_to_the_real_ones_and_pass(
    shared, name, tmp_path, monkeypatch
):
    release = vendors.RELEASES[name]
    configs, tensors = vendors.at_full_size(shared, name)
    headers = {key: TensorHeader(key, *header) for key, header in tensors.items()}
    assert release.tensors in (None, len(headers))
    assert release.gib in (None, round(sum(h.nbytes for h in headers.values()) / 2**30, 2))

    files = SimpleNamespace(headers=headers, paths={})
    monkeypatch.setattr("lowroll.checkpoint.reader.TensorFiles", lambda folder: files)
    monkeypatch.setattr("lowroll.conversion.check.checker._check_values", lambda *arguments: [])
    assert not findings(vendors.save(tmp_path / "model", configs, {}))


@each(vendors.RELEASES)
def test_converting_to_bf16_gives_the_right_weights(written, name, tmp_path):
    files = written(name)
    out = folders.convert(files.folder, tmp_path / "out", "bf16")
    converted, right = folders.tensors(out), dict(unstacked(files.right))
    assert converted.keys() == right.keys()
    for key, values in right.items():
        was_quantized = key in files.right and files.stored.get(key) is not files.right[key]
        assert same_bits(converted[key], values.bfloat16() if was_quantized else values), key
    config = json.loads((files.twin / "config.json").read_text())
    config.pop("expert_dtype", None)
    assert json.loads((out / "config.json").read_text()) == config


@each(vendors.RELEASES)
def test_check_finds_nothing_but_a_planted_fault(written, name, tmp_path):
    files = written(name)
    report = check(files.folder)
    assert not report.findings
    indexers = any(
        ".indexer.w" in name and "scale" in name for name in folders.tensors(files.folder)
    )
    assert ("quantized-indexer" in [note.kind for note in report.notes]) == indexers

    stored = dict(files.stored)
    scales = (".weight_scale_inv", ".weight_scale", ".scale", "_scales")
    experts = [key for key in stored if ".experts." in key or ".moe.down_proj" in key]
    scale = next((key for key in experts if key.endswith(scales)), None)
    faulty = stored[scale or experts[0]] = stored[scale or experts[0]].clone()
    is_byte = faulty.itemsize == 1
    (faulty.view(torch.uint8) if is_byte else faulty).view(-1)[-1] = 255 if is_byte else math.nan
    folder = vendors.save(tmp_path / "faulty", files.configs, stored)
    expected = {"bad-scale": [scale]} if scale else {"non-finite-weight": experts[:1]}
    assert findings(folder) == expected


@each(IN_ENGINE, default=[R1])
def test_the_engine_computes_what_transformers_does_on_the_right_weights(written, name):
    files = written(name)
    engine = Engine(files.folder, activations="none", kv_format="fp32")
    quantized = {key for key, values in files.right.items() if files.stored.get(key) is not values}
    assert set(engine.plan.quantized) == quantized & {*engine.plan.quantized, *engine.plan.kept}
    (rollout,) = engine.generate([list(range(3, 30))], max_tokens=4, ignore_eos=True)
    ((logprobs, _),) = engine.evaluate([rollout])
    with torch.no_grad():
        hf_model = pretrained.load(files.twin, torch.float32)
        logits = hf_model(input_ids=torch.tensor([rollout.fed_ids]), use_cache=False).logits
    assert (logprobs - logits[0, -len(logprobs) :].log_softmax(-1)).abs().max() < 2e-4


@each([name for name in IN_ENGINE if vendors.RELEASES[name].kv_scales], default=())
def test_the_engine_takes_the_stored_input_and_kv_scales(written, name):
    files = written(name)
    engine = Engine(files.folder, kv_format="fp8")
    scales = engine._core.weights.scales
    sides = [[v.item() for k, v in files.stored.items() if f".{s}_scale" in k] for s in "kv"]
    assert list(scales.kv.values()) == list(zip(*sides, strict=True))
    for entry in engine.plan.entries:
        if entry.scheme:
            names = (piece.name.removesuffix("weight") + "input_scale" for piece in entry.pieces)
            assert scales.inputs[entry.group] == max(files.stored[key].item() for key in names)
    assert all(rollout.logprobs.isfinite().all() for rollout in folders.sample(engine))


@each(vendors.RELEASES, default=[V4], exhaustive=[R1, K25, STEP])
def test_a_conversion_passes_check_loads_and_keeps_prediction_layers_and_towers(
    written, name, tmp_path
):
    files = written(name)
    result = lowroll.convert(files.folder, tmp_path / "out", "fp8_block")
    assert not findings(result.path, against=files.twin)
    converted, ignored = folders.tensors(result.path), folders.quant_config(result.path)
    towers = [e for e in result.plan.entries if e.role is lowroll.planning.Role.TOWER]
    carried = dict(unstacked(files.right)).keys() - {*result.plan.quantized, *result.plan.kept}
    for key in carried | {piece.name for entry in towers for piece in entry.pieces}:
        assert torch.equal(converted[key], files.right[key].to(converted[key].dtype)), key
        if key.endswith(".weight") and converted[key].ndim == 2 and key in carried:
            assert key.removesuffix(".weight") in ignored["ignored_layers"]
    if name in IN_ENGINE:
        engines = Engine(result.path), Engine(files.folder, "fp8_block", keep=["lm_head"])
        assert same_rollouts(*map(folders.sample, engines))


@pytest.mark.exhaustive
def test_prediction_layers_are_listed_as_servers_look_for_them(written, tmp_path):
    """`test_vendors_in_vllm.py` loads these. SGLang would misread full names in ModelOpt's list."""
    out = folders.convert(written(R1).folder, tmp_path / "r1", "nvfp4")
    assert [n for n in folders.quant_config(out)["ignore"] if ".2." in n] == ["model.layers.2.*"]
    assert not findings(out)
    for name, module in ((STEP, "mtp_block.self_attn.qkv_proj"), (V4, "attn.fused_wqa_wkv")):
        out = folders.convert(written(name).folder, tmp_path / name, "fp8_block")
        assert f"model.layers.3.{module}" in folders.quant_config(out)["ignored_layers"]


@pytest.mark.exhaustive
def test_modelopts_unequal_fp8_scales_fail_the_check_only_for_a_server(written):
    folder = written("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8").folder
    assert "unequal-fused-scales" in [note.kind for note in check(folder).notes]
    assert "unequal-fused-scales" in findings(folder, target="vllm")


@pytest.mark.exhaustive
def test_a_tower_that_the_list_misses_fails_the_check_only_for_transformers(written):
    folder = written(K25).folder
    assert "ignore-list" in [note.kind for note in check(folder).notes]
    assert "ignore-list" not in findings(folder, target="vllm")
    assert (
        "model.vision_tower.layers.0.attn.proj"
        in findings(folder, target="transformers")["ignore-list"]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", FORMATS[2:])
def test_int4_converts_to_every_format_as_its_values_do(written, format, tmp_path):
    files = written(K25)
    ours, expected = (
        folders.tensors(folders.convert(source, tmp_path / source.name, format))
        for source in (files.folder, files.twin)
    )
    assert ours.keys() == expected.keys()
    assert all(same_bits(ours[key], values) for key, values in expected.items())


def test_int4_is_compared_with_its_source(written, tmp_path):
    files = written(K25)
    key = "language_model.model.layers.1.mlp.experts.2.up_proj.weight"
    swapped = files.stored | {f"{key}_packed": files.stored[f"{key}_packed"].flip(-1)}
    folder = vendors.save(tmp_path / "faulty", files.configs, swapped)
    assert findings(folder, against=files.twin) == {"large-error": [key]}


def test_an_update_of_kimis_int4_with_its_own_values_has_the_published_bytes(written):
    files = written(K25)
    layout = Layout.load(files.folder)
    sent = dict(layout.tensors(layout.quantize(files.right.items())))
    experts = {key for key in files.stored if ".mlp.experts." in key}
    assert experts == {key for key in sent if ".mlp.experts." in key}
    for key in experts:
        # Moonshot's shapes are int32, and llm-compressor's int64. Servers copy either.
        ours = sent[key].int() if key.endswith("_shape") else sent[key]
        assert same_bits(ours, files.stored[key]), key


@pytest.mark.exhaustive
def test_the_engine_runs_kimis_int4_as_stored_or_quantizes_it_again(written, tmp_path):
    """Kimi K2 Thinking is K2.5's text model by itself."""
    files = written(K25)
    prefix = "language_model."
    sources = []
    for label, weights in (("int4", files.stored), ("twin", files.right)):
        config = dict(files.configs["config.json"]["text_config"])
        if label == "twin":
            del config["quantization_config"]
        text = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        sources.append(vendors.save(tmp_path / label, {"config.json": config}, text))
    stored = Engine(sources[0])
    assert {entry.scheme for entry in stored.plan.entries} == {None, scheme_for("int4")}
    assert same_rollouts(*map(folders.sample, (stored, Engine(sources[1], stored.plan))))
    assert same_rollouts(*(folders.sample(Engine(source, "fp8_block")) for source in sources))


def test_deepseek_v4s_experts_are_fp4_undeclared_and_are_declared_once_they_are_fp8(
    written, tmp_path
):
    files = written(V4)
    config = {k: v for k, v in files.configs["config.json"].items() if k != "expert_dtype"}
    folder = vendors.save(tmp_path / "first", {"config.json": config}, files.stored)
    out = folders.convert(folder, tmp_path / "out", "fp8_block")
    assert json.loads((out / "config.json").read_text())["expert_dtype"] == "fp8"


@each(
    [
        *("nvidia--DeepSeek-V3.1-NVFP4", STEP, V4, "deepseek-ai--DeepSeek-V3.2"),
        *("zai-org--GLM-5-FP8", "nvidia--GLM-5-NVFP4", "nvidia--Kimi-K2.5-NVFP4"),
    ],
    default=(),
)
def test_an_update_for_a_server_has_the_names_and_shapes_of_its_checkpoint(written, name):
    files = written(name)
    layout = Layout.load(files.folder)
    policy = pretrained.load(files.twin, torch.float32)
    sent = dict(layout.tensors(layout.quantize(named_tensors(policy))))
    assert any(tensor.itemsize == 1 for tensor in sent.values())
    for key, tensor in sent.items():
        assert tensor.shape == files.stored[key].shape, key


@each([V4, K25], default=())
def test_the_names_that_transformers_saves_are_read_and_the_published_ones_written(
    written, name, tmp_path
):
    files = written(name)
    hf_model = pretrained.load(files.twin, torch.float32)
    type(hf_model)(hf_model.config).save_pretrained(tmp_path / "saved")
    converted = folders.tensors(folders.convert(tmp_path / "saved", tmp_path / "out", "bf16"))
    assert converted.keys() == {key for key in files.right if not key.startswith("mtp.")}


def test_a_flat_configuration_of_step_is_read_as_its_text_models(shared):
    config = lowroll.planning.read_config(shared / "configs" / STEP).get_text_config()
    assert (config.vocab_size, config.sliding_window) == (128_896, 512)
    assert config.moe_router_scaling_factor == 3
