"""The commands that `lowroll plan --target` gives for vLLM and SGLang."""

import json

import pytest

import lowroll
from lowroll import LowrollError

import folders
import tiny


@pytest.fixture
def qwen3(shared):
    """The published configuration of Qwen3-30B-A3B, whose experts are 768 wide."""
    return shared / "configs/Qwen--Qwen3-30B-A3B"


def test_the_launch_commands_write_the_checkpoint_that_they_describe(command, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
    tiny.save(tiny.model("qwen3_moe", num_experts=6, **sizes, **heads), tmp_path / "my model")
    arguments = "plan", "my model", "--keep", "*.layers.0.self_attn.o_proj*", "--target"
    launch = json.loads(command(*arguments, "vllm", "--json").stdout)["launch"]
    assert (launch["tensor_parallel"], launch["expert_parallel"]) == ([1], [1, 2])
    assert {"model.layers.0.self_attn.o_proj", "model.layers.0.mlp.gate"} < set(launch["kept"])
    assert command(*launch["convert"][1:]).returncode == 0
    assert folders.quant_config(tmp_path / launch["folder"]) == launch["quantization_config"]
    assert {launch["folder"], "processed_logprobs"} < set(launch["serve"])
    assert "--model-path 'my model-fp8_block'" in command(*arguments, "sglang").stdout


@pytest.mark.parametrize(
    ("target", "ranks", "flag"),
    [
        ("vllm", 4, "--enable-expert-parallel"),
        ("vllm", 8, "--enable-expert-parallel"),
        ("sglang", 4, "--ep-size 4"),
        ("sglang", 8, "--ep-size 8"),
    ],
)
def test_experts_stay_whole_where_they_do_not_split(command, qwen3, target, ranks, flag):
    result = command("plan", qwen3, "--format", "fp8", "--target", target, "--tp", ranks, "--json")
    launch = json.loads(result.stdout)["launch"]
    assert flag in " ".join(launch["serve"])
    assert (launch["tensor_parallel"], launch["expert_parallel"][:4]) == ([1, 2], [1, 2, 4, 8])


def test_experts_are_split_where_they_can_be_unless_told_otherwise(command, qwen3):
    arguments = "plan", qwen3, "--format", "fp8", "--target", "vllm", "--tp", 2, "--json"
    assert "--enable-expert-parallel" not in command(*arguments).stdout
    assert "--enable-expert-parallel" in command(*arguments, "--expert-parallel").stdout


def test_in_python_expert_parallelism_must_be_asked_for(qwen3):
    with pytest.raises(LowrollError, match="expert"):
        lowroll.plan(qwen3, target="vllm", tensor_parallel=8)
    assert lowroll.plan(qwen3, target="vllm", tensor_parallel=8, expert_parallel=True).quantized


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("vllm", {"--enable-sleep-mode", "VLLM_ALLOW_INSECURE_SERIALIZATION=1"}),
        ("sglang", {"--enable-memory-saver", "--enable-weights-cpu-backup"}),
    ],
)
def test_only_a_colocated_server_can_sleep(command, qwen3, target, words):
    arguments = "plan", qwen3, "--target", target, "--json"
    assert words <= set(json.loads(command(*arguments, "--colocate").stdout)["launch"]["serve"])
    assert not words & set(json.loads(command(*arguments).stdout)["launch"]["serve"])
