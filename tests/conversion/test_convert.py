"""`convert` writes checkpoints safely, and they run to the bits of their source."""

import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

import lowroll
from lowroll import Engine, LowrollError
from lowroll.checkpoint.writer.shard_files import ShardFiles

import folders
import tiny
from checks import same_bits, same_rollouts

EXPERT = "model.layers.0.mlp.experts.1"
SMALL_SHARDS = {"shard_size": 60_000}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save(tiny.model("qwen3_moe", **tiny.GROUPED), tmp_path_factory.mktemp("source"))


@pytest.fixture
def copy(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy")


@pytest.fixture
def out(tmp_path):
    """An output path in a folder of its own, so that any leftovers show."""
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs/out"


def same_samples(first, second):
    return same_rollouts(folders.sample(first), folders.sample(second))


@pytest.mark.parametrize(("dialect", "format", "activations"), folders.WRITABLE)
def test_each_dialect_runs_to_the_bits_of_its_source(source, out, dialect, format, activations):
    options = {"activations": activations}
    if activations == "static":
        options |= {"calibration": folders.PROMPTS, "kv_format": "fp8"}
    folders.convert(source, out, format, dialect=dialect, **options)
    engine = Engine(out, kv_format=options.get("kv_format", "bf16"))
    assert engine.plan.format == format
    assert same_samples(engine, Engine(source, format, **options))


def test_shards_an_index_and_companions(source, out):
    before = folders.contents(source)
    result = lowroll.convert(source, out, **SMALL_SHARDS)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(result.shards) > 5
    assert set(index["weight_map"].values()) == set(result.shards)
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in folders.tensors(out).values())
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert same_samples(Engine(out), Engine(source, "fp8"))
    assert (folders.contents(source), list(out.parent.iterdir())) == (before, [out])


def test_a_model_in_memory_gives_the_same_tensors(source, out, tmp_path):
    lowroll.convert(tiny.model("qwen3_moe", **tiny.GROUPED).bfloat16(), out)
    ours, expected = map(folders.tensors, (out, folders.convert(source, tmp_path / "b", "fp8")))
    assert ours.keys() == expected.keys()
    assert all(same_bits(ours[name], expected[name]) for name in ours)


def test_routers_are_kept_bit_for_bit_with_no_scale_and_listed_in_full(source, out):
    stored = folders.tensors(folders.convert(source, out, "fp8"))
    router = "model.layers.0.mlp.gate"
    assert [name for name in stored if name.startswith(router)] == [f"{router}.weight"]
    assert same_bits(stored[f"{router}.weight"], folders.tensors(source)[f"{router}.weight"])
    declared = folders.quant_config(out)
    assert declared["ignored_layers"] == declared["modules_to_not_convert"]
    assert set(declared["ignored_layers"]) == {router, "model.layers.2.mlp.gate", "lm_head"}


@pytest.mark.parametrize("format", ["fp8_block", "fp8_tensor"])
def test_of_several_faults_in_transformers_the_warning_names_random_experts(out, format):
    model = tiny.model("granitemoe", hidden_size=192)  # Its attention has partial blocks too.
    with pytest.warns(UserWarning, match="granitemoe experts, makes random ones"):
        assert len(lowroll.convert(model, out, format, dialect="fp8").caveats) == 1


def test_a_fused_gate_and_up_of_192_rows_each_decode_as_they_do_alone(out, tmp_path):
    model = tiny.model("granitemoe", intermediate_size=192)
    name = "model.layers.0.block_sparse_moe.experts"
    fused = model.get_parameter(f"{name}.gate_up_proj").detach()
    fused[:, 192:] *= 128
    stored = folders.tensors(folders.convert(tiny.save(model, tmp_path / "source"), out, "fp8"))
    scales = [stored[f"{name}.0.{part}_proj.weight_scale_inv"] for part in ("gate", "up")]
    assert sum(map(len, scales)) == 4
    alone = torch.cat([lowroll.quantize(part).dequantize() for part in fused.chunk(2, 1)], 1)
    assert same_bits(folders.matrices(out)[f"{name}.gate_up_proj"], alone)


def test_nvfp4_gate_and_up_share_a_scale_when_written_and_keep_their_own_when_read(
    copy, out, tmp_path
):
    folders.edit_weights(copy, lambda weights: weights[f"{EXPERT}.up_proj.weight"].mul_(8))
    weights = folders.tensors(copy)
    stored = folders.tensors(folders.convert(copy, out, "nvfp4"))
    gate, up = (stored[f"{EXPERT}.{part}_proj.weight_scale_2"] for part in ("gate", "up"))
    assert gate == up == weights[f"{EXPERT}.up_proj.weight"].abs().max().float() / 2688

    # Doubling the block scales and halving the global one changes no value.
    def rescale(weights):
        scale = weights[f"{EXPERT}.gate_proj.weight_scale"]
        scale.copy_((scale.float() * 2).to(scale.dtype))
        weights[f"{EXPERT}.gate_proj.weight_scale_2"] /= 2

    unequal = shutil.copytree(out, tmp_path / "unequal")
    folders.edit_weights(unequal, rescale)
    assert same_samples(Engine(unequal), Engine(out))


def test_the_block_size_comes_from_the_configuration(out):
    """The query matrix has 192 rows and two rows of scales: the edge is at 128, not at 96."""
    model = tiny.model("qwen3_moe", **tiny.GROUPED)
    name = "model.layers.0.self_attn.q_proj.weight"
    weight = model.get_parameter(name).detach()
    weight[128:] *= 64
    assert len(weight) == 192
    read = folders.matrices(folders.convert(model, out, "fp8"))[name]
    assert folders.error(read[96:128], weight[96:128]) < 0.04


@pytest.mark.parametrize("first", ["fp8_block", "nvfp4"])
@pytest.mark.parametrize("second", ["bf16", "fp8_block_ue8m0", "fp8_tensor", "mxfp4"])
def test_quantized_input_is_decoded_and_requantized(source, out, tmp_path, first, second):
    middle = folders.convert(source, tmp_path / "middle", first)
    before, after = map(folders.matrices, (middle, folders.convert(middle, out, second)))
    name = "model.layers.0.mlp.experts.down_proj"
    if second == "bf16":
        assert all(same_bits(after[key], before[key].bfloat16().float()) for key in before)
        assert "quantization_config" not in (out / "config.json").read_text()
    else:
        assert same_bits(after[name], lowroll.quantize(before[name], second).dequantize())
        assert same_samples(Engine(out), Engine(middle, second))
    assert not (out / "hf_quant_config.json").exists()


def test_another_dialect_keeps_the_codes_and_the_calibration(source, out, tmp_path):
    options = {"activations": "static", "kv_format": "fp8"}
    middle = folders.convert(source, tmp_path / "middle", "nvfp4", **options)
    folders.convert(middle, out, "nvfp4", dialect="compressed-tensors", calibration=None, **options)
    assert same_samples(*(Engine(each, kv_format="fp8") for each in (out, middle)))


def interrupt(source, out, error=KeyboardInterrupt, **options):
    """Convert, and raise `error` when half of the bytes are written."""
    done = []

    def progress(stage, amount, total):
        done.append(amount)
        if sum(done) > total // 2:
            raise error

    lowroll.convert(source, out, progress=progress, **SMALL_SHARDS, **options)


def test_an_interrupted_run_leaves_no_output_and_resumes(source, out, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        interrupt(source, out)
    assert not out.exists()
    result = lowroll.convert(source, out, **SMALL_SHARDS)
    assert result.bytes_resumed > result.bytes_after // 4
    whole = lowroll.convert(source, tmp_path / "whole", **SMALL_SHARDS).path
    assert folders.contents(out) == folders.contents(whole)
    assert list(out.parent.iterdir()) == [out]


def test_a_changed_source_is_not_resumed(copy, out):
    with pytest.raises(KeyboardInterrupt):
        interrupt(copy, out)
    tiny.save(tiny.model("qwen3_moe", seed=1, **tiny.GROUPED), copy)
    with pytest.warns(UserWarning, match="Starting afresh"):
        assert lowroll.convert(copy, out, **SMALL_SHARDS).bytes_resumed == 0
    assert same_samples(Engine(out), Engine(copy, "fp8"))


@pytest.mark.parametrize("state", ["{", '{"version": 1}', '{"version": 2}'])
def test_a_damaged_or_later_record_is_not_resumed(source, out, state):
    with pytest.raises(KeyboardInterrupt):
        interrupt(source, out)
    (out.parent / ".out.partial/state.json").write_text(state)
    with pytest.warns(UserWarning, match=r"Starting afresh: .* cannot be used\. .*state\.json"):
        assert lowroll.convert(source, out, **SMALL_SHARDS).bytes_resumed == 0


def test_a_record_that_cannot_be_opened_is_an_error_and_costs_no_work(source, out, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        interrupt(source, out)
    real_open = Path.open

    def failing_open(path, *args, **kwargs):
        if path.name == "state.json":
            raise OSError(errno.EIO, "Input/output error")
        return real_open(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing_open)
        with pytest.raises(LowrollError, match="Input/output error"):
            lowroll.convert(source, out, **SMALL_SHARDS)
    assert lowroll.convert(source, out, **SMALL_SHARDS).bytes_resumed


def test_a_full_disk_is_foreseen_or_else_named_and_the_old_output_stays(source, out, monkeypatch):
    before = folders.contents(folders.convert(source, out, "nvfp4"))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        patch.setattr(ShardFiles, "write", None)
        with pytest.raises(LowrollError, match=f"too full for {out}: .* and 1000 B is free"):
            lowroll.convert(source, out, overwrite=True)
    with pytest.raises(LowrollError, match=f"too full for {out}: No space"):
        interrupt(source, out, OSError(errno.ENOSPC, "No space"), overwrite=True)
    assert folders.contents(out) == before
    assert lowroll.convert(source, out, overwrite=True, **SMALL_SHARDS).bytes_resumed


def test_nothing_is_overwritten_unasked_and_the_source_never(copy, out):
    out.mkdir()
    (out / "thesis.txt").write_text("mine")
    with pytest.raises(LowrollError, match="already exists; --overwrite"):
        lowroll.convert(copy, out)
    with pytest.raises(LowrollError, match="is not a checkpoint, so it is not overwritten"):
        lowroll.convert(copy, out, overwrite=True)
    (link := out.parent / "link").symlink_to(copy)
    for place in (copy, copy / "fp8", copy.parent, link):
        with pytest.raises(LowrollError, match="overlaps the source"):
            lowroll.convert(copy, place, overwrite=True)
    assert (out / "thesis.txt").read_text() == "mine"


def test_two_conversions_never_write_one_folder(source, out):
    (staging := out.parent / ".out.partial").mkdir()
    with FileLock(staging / "lock"), pytest.raises(LowrollError, match="Another conversion"):
        lowroll.convert(source, out)


def truncate(folder):
    path = next(folder.glob("model-00002*"))
    path.write_bytes(path.read_bytes()[:-9])


def point_outside(folder):
    index = folder / "model.safetensors.index.json"
    outside = {"lm_head.weight": "../a.safetensors"}
    folders.edit_json(index, lambda document: document["weight_map"].update(outside))


def widen(folder):
    folders.edit_json(
        folder / "config.json", lambda config: config.update(moe_intermediate_size=128)
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: next(f.glob("model-00002*")).unlink(), "model-00002.*is missing"),
        (truncate, "model-00002.*truncated"),
        (point_outside, "'../a.safetensors', which is not a file beside it"),
        (widen, r"experts.0.gate_proj.weight is float8_e4m3fn \[96, 192\].*should be"),
        (
            lambda f: folders.edit_quant_config(f, weight_block_size=[64, 128]),
            "weight_scale_inv is",
        ),
        (lambda f: folders.edit_quant_config(f, quant_method="awq"), 'quant_method is "awq"'),
    ],
)
def test_a_broken_source_is_named_and_nothing_is_left(source, out, tmp_path, corrupt, message):
    corrupt(broken := lowroll.convert(source, tmp_path / "broken", **SMALL_SHARDS).path)
    for use in (lambda: lowroll.convert(broken, out, "bf16"), lambda: Engine(broken)):
        with pytest.raises(LowrollError, match=message):
            use()
    assert not list(out.parent.iterdir())


def test_a_nan_weight_is_named_and_nothing_is_left(copy, out):
    name = f"{EXPERT}.up_proj.weight"
    folders.edit_weights(copy, lambda weights: weights[name][3, 4].fill_(torch.nan))
    with pytest.raises(LowrollError, match=rf"nan in {name} at \[3, 4\]"):
        lowroll.convert(copy, out, "nvfp4", dialect="modelopt")
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dialect", "gguf"], "Unknown dialect 'gguf'"),
        (["--format", "mxfp4"], "q_proj.weight to mxfp4: its width, 144, is not a multiple of 32"),
        (["--format", "nvfp4", "--dialect", "fp8"], "Use --dialect modelopt or compressed-tensors"),
        (["--keep", "q_proj"], "Servers fuse"),
        (["--shard-size", "big"], "a size such as 5GB"),
    ],
)
def test_bad_options_end_with_status_2(command, saved, out, arguments, message):
    result = command("convert", saved("qwen3_moe"), out, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert not list(out.parent.iterdir())


def test_the_command_calibrates_and_reports(command, source, out):
    options = "--format", "nvfp4", "--activations", "static", "--json"
    document = json.loads(command("convert", source, out, *options).stdout)
    assert (document["dialect"], document["path"]) == ("modelopt", str(out))
    assert "reached 10 of 10 experts" in document["calibration"][1]
    assert command("check", out, "--against", source, "--target", "vllm").returncode == 0
