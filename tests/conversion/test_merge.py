"""`convert` with an adapter, and runs in the place of a model or an adapter."""

import copy
import json
import shutil
import sys
from pathlib import Path

import lora
import peft
import pytest
import torch

import lowroll
from lowroll import Engine, LowrollError
from lowroll.checkpoint import pretrained

import families
import folders
import tiny
from checks import same_rollouts
from folders import sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GROUPED = ["q_proj", "experts"]  # k and v then share a scale with a matrix that has an adapter


def expected_merge(source, policy):
    """Add the policy's updates to the source's matrices, in fp64."""
    merged = {name: matrix.double() for name, matrix in folders.matrices(source).items()}
    for entry in policy.plan.entries:
        if each := policy.lora.factors.get(entry.name):
            update = each.scale * each.a.detach().double().mT @ each.b.detach().double()
            merged[entry.name] += (update if entry.transposed else update.mT).reshape(entry.shape)
    return merged


def flat(matrices):
    return torch.cat([matrix.flatten().double() for matrix in matrices.values()])


@pytest.mark.parametrize(
    ("family", "stored", "format"),
    [
        ("gpt_oss", "mxfp4", "bf16"),
        pytest.param("granitemoe", "nvfp4", "nvfp4", marks=pytest.mark.exhaustive),
        pytest.param("gpt_oss", "mxfp4", "mxfp4", marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", None, "nvfp4", marks=pytest.mark.long),
        pytest.param("qwen3_moe", "fp8_tensor", "fp8_tensor", marks=pytest.mark.long),
        pytest.param("llama4", None, "int8", marks=pytest.mark.long),
        pytest.param("step3p7", "fp8", "bf16", marks=pytest.mark.long),
        pytest.param("qwen3_vl_moe", None, "fp8", marks=pytest.mark.long),
    ],
)
def test_a_merge_streams_and_reports_what_rounding_cost(
    family, stored, format, tmp_path, monkeypatch
):
    families.model(family).bfloat16().save_pretrained(source := tmp_path / "model")
    if stored:
        source = folders.convert(source, tmp_path / "stored", stored)
    policy = lora.trained(Engine(source), targets=GROUPED, size=0.1)
    policy.save_pretrained(adapter := tmp_path / "adapter")
    monkeypatch.setattr(pretrained, "load", None)
    monkeypatch.setitem(sys.modules, "peft", None)
    result = lowroll.convert(source, tmp_path / "out", format, adapter=adapter)

    base, exact = flat(folders.matrices(source)), flat(expected_merge(source, policy))
    written = flat(folders.matrices(result.path))
    without = flat(folders.matrices(folders.convert(source, tmp_path / "without", format)))
    assert folders.error(written, exact) < {"bf16": 0.002, "int8": 0.01}.get(format, 0.12)
    assert folders.error(written, exact) < 0.8 * folders.error(without, exact)
    update, left = exact - base, written - without
    assert result.merge.kept == pytest.approx((left @ update / (update @ update)).item(), abs=1e-4)
    assert result.merge.error == pytest.approx(folders.error(left, update), abs=1e-4)
    assert result.merge.matrices == len(policy.lora.factors)
    assert result.merge.into == (policy.plan.format if stored else "unquantized")
    assert result.merge.trained_on == policy.plan.format


def test_a_small_update_rounds_back_onto_the_sources_grid_and_that_is_said(saved, command):
    source = folders.convert(saved("granitemoe"), "stored", "fp8")
    lora.trained(Engine(source), size=1e-5).save_pretrained("adapter")
    result = command("convert", source, "same", "--adapter", "adapter", "--json")
    assert json.loads(result.stdout)["merge"]["kept"] < 0.1
    with pytest.warns(UserWarning, match="to fp8_block loses .* of the adapter's update"):
        lowroll.convert(source, "again", adapter="adapter")
    result = command("convert", saved("granitemoe"), "off", "--adapter", "adapter")
    assert "of the unquantized source. Once rounded" in result.stdout
    assert "It was trained beside the weights in fp8_block" in result.stdout

    folders.convert("same", "further", "bf16")
    for call in (Engine, lambda model, adapter: lowroll.convert(model, "twice", adapter=adapter)):
        with pytest.raises(LowrollError, match="merged in already"):
            call("further", adapter="adapter")


@pytest.mark.exhaustive
def test_an_interrupted_merge_resumes_to_the_same_bytes_and_report(saved, tmp_path):
    source = saved("granitemoe")
    lora.trained(Engine(source)).save_pretrained(adapter := tmp_path / "adapter")
    options = {"adapter": adapter, "shard_size": 10_000}
    written = []

    def stop_half_way(_, amount, total):
        written.append(amount)
        if sum(written) > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lowroll.convert(source, tmp_path / "out", progress=stop_half_way, **options)
    resumed = lowroll.convert(source, tmp_path / "out", **options)
    whole = lowroll.convert(source, tmp_path / "whole", **options)
    assert resumed.bytes_resumed > resumed.bytes_after // 2
    assert resumed.merge == whole.merge
    assert folders.contents(resumed.path) == folders.contents(whole.path)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        pytest.param({"init_lora_weights": "pissa"}, marks=pytest.mark.exhaustive),
        pytest.param({"target_parameters": ["mlp.gate.weight"]}, marks=pytest.mark.exhaustive),
        pytest.param({"modules_to_save": ["norm"]}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_an_engine_refuses_is_merged_by_the_command_that_it_names(options, tmp_path):
    (hf_model := tiny.model("qwen3_moe")).save_pretrained(base := tmp_path / "model")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], **options)
    policy = peft.get_peft_model(copy.deepcopy(hf_model), config)
    for parameter in policy.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape) * parameter.requires_grad
    policy.save_pretrained(adapter := tmp_path / "adapter")
    with pytest.raises(LowrollError, match="lowroll convert MODEL OUT --adapter"):
        Engine(base, adapter=adapter)
    result = lowroll.convert(base, tmp_path / "out", "fp8", adapter=adapter)
    assert same_rollouts(sample(Engine(result.path)), sample(Engine(policy, "fp8")))
    assert result.merge.kept == pytest.approx(1, abs=0.05)
    (result.path / "merged_adapters.json").unlink()
    with pytest.raises(LowrollError, match=r"so PEFT has to merge it\. .* is quantized"):
        lowroll.convert(result.path, tmp_path / "again", adapter=adapter)


@pytest.mark.exhaustive
def test_a_run_stands_for_its_latest_checkpoint_with_its_model_and_precision(train, command, saved):
    model = saved("granitemoe")
    precision = "rollout.format=fp8_tensor", "rollout.keep=o_proj", "rollout.kv_format=fp32"
    saving = "checkpoint.every=1", "checkpoint.keep=2"
    train("lora.rank=2", "lora.merge=false", "eval.every=0", *saving, *precision)
    Path("out/checkpoints/partial").mkdir()

    def logprobs(*arguments):
        result = command("generate", *arguments, "Say", "--raw", "--max-tokens", "3", "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["rollouts"][0]["logprobs"]

    def by_engine(format, adapter, **options):
        engine = Engine(model, format, adapter=adapter, **options)
        return engine.generate("Say", max_tokens=3)[0].logprobs.tolist()

    options = {"keep": "o_proj", "kv_format": "fp32"}
    trained = by_engine("fp8_tensor", "out/checkpoints/step-000002", **options)
    assert logprobs("out") == trained
    assert logprobs("out/checkpoints/step-000001") != trained
    assert logprobs("out", "--format", "bf16") == by_engine("bf16", "out") != trained

    scoring = "--prompts", "prompts.csv", "--reward", "rewards.py:vowels", "--raw", "--limit", "1"
    result = command("eval", "out", *scoring, "--answer-column", "gold", "--max-tokens", "2")
    assert f"{model} --adapter out/checkpoints/step-000002 --format fp8_tensor" in result.stderr
    assert "fp8_tensor" in result.stdout
    assert json.loads(command("convert", "out", "merged", "--json").stdout)["merge"]["matrices"]
    assert f"`lowroll convert {model} OUT --adapter out/check" in command("check", "out").stderr
    with pytest.raises(LowrollError, match=f"serve {model} --format fp8_tensor --adapter out`"):
        Engine("out")

    change = lambda run: run["config"]["rollout"].update(format="int8")  # noqa: E731
    folders.edit_json(Path("out/run.json"), change)
    assert "has since gone on in int8" in command("generate", "out", "Say").stderr
    shutil.copytree(model, "out/checkpoints/step-000010")
    assert logprobs("out") == by_engine(None, None)
    with pytest.raises(LowrollError, match="its latest checkpoint, out/checkpoints/step-000010"):
        Engine("out")
    shutil.rmtree("out/checkpoints")
    assert "has saved no checkpoint yet" in command("plan", "out").stderr
