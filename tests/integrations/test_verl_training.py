"""verl's own entry point trains a tiny MoE on a CPU, with FSDP2, and samples in low precision.

The models are 192 wide. gpt-oss calls its router `mlp.router`, and Mixtral `block_sparse_moe.gate`.
"""

import json
import subprocess
from itertools import pairwise

import pytest
import torch

import lowroll

import folders
from outside import python_of
from peers import VERL
from verl_runs import MODULES, VLLM_ON_A_CPU, environment, run_verl, save_model

IDS = [(7 * i * i + 3) % 250 for i in range(24)]  # as in observing_reward.py
FP8 = "+@rollout.quantization=fp8_block"
MIXTRAL = {"intermediate_size": 128, "head_dim": 64}
SAVING = "trainer.save_freq=1"
SEPARATE = """
    @rollout.nnodes=1 @rollout.n_gpus_per_node=1 @rollout.checkpoint_engine.backend=files
    trainer.v1.separate_async.parameter_sync_step=1
"""
MAX_KL = 0.01


def train(folder, model_type, *settings, observed="", **sizes):
    save_model(model_type, folder / "model", **sizes)
    run = run_verl(python_of(VERL), folder, *settings, observed=observed)
    assert run.returncode == 0, run.log[-8000:]
    assert len(run.metric("rollout_corr/k3_kl")) == 3
    return run


def sampled_from(folder):
    """List the checkpoints that the three steps are to sample from."""
    steps = (folder / f"checkpoints/global_step_{step}/actor/huggingface" for step in (1, 2))
    return [folder / "model", *steps]


def served(folder):
    """List what the reward saw of the server at each step."""
    seen = [json.loads((folder / f"served-{step}.json").read_text()) for step in range(3)]
    assert all(before != after for before, after in pairwise(seen))
    return seen


def fresh_logprobs(checkpoint, format):
    rollout = lowroll.Rollout(prompt_ids=IDS[:1], token_ids=IDS[1:], logprobs=torch.Tensor())
    ((rows, _),) = lowroll.Engine(checkpoint, format).evaluate([rollout])
    return rows[range(len(rows)), IDS[1:]].tolist()


def fresh_checksums(folder):
    """Convert each checkpoint, load it into a new vLLM, and return its tensors' checksums."""
    checkpoints = enumerate(sampled_from(folder))
    converted = [folders.convert(path, folder / f"fp8-{n}", "fp8_block") for n, path in checkpoints]
    variables = environment(python_of(VERL), folder) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [python_of(VERL), MODULES / "vllm_checksums.py", *converted]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.rpartition("RESULT ")[2].splitlines()[0])


@pytest.mark.peer
def test_the_default_trainer_samples_from_lowrolls_engine(tmp_path):
    settings = "@rollout.name=lowroll", FP8, SAVING
    run = train(tmp_path, "gpt_oss", *settings, observed="lowroll_server_0")
    assert max(run.metric("rollout_corr/k3_kl")) < MAX_KL
    assert served(tmp_path) == [fresh_logprobs(path, "fp8") for path in sampled_from(tmp_path)]
    assert served(tmp_path)[0] != fresh_logprobs(tmp_path / "model", "bf16")
    assert "model.layers.*.mlp.router.weight (2): kept: router" in run.log


@pytest.mark.peer
def test_the_default_trainer_samples_from_vllm_by_our_plan(tmp_path):
    settings = VLLM_ON_A_CPU, "trainer.v1.trainer_mode=lowroll_sync", FP8, SAVING
    run = train(tmp_path, "mixtral", *settings, observed="vllm_server_0_0", **MIXTRAL)
    assert max(run.metric("rollout_corr/k3_kl")) < MAX_KL
    assert served(tmp_path) == fresh_checksums(tmp_path)
    assert len(run.metric("lowroll/sync_logprob_gap")) == 3
    assert "model.layers.*.block_sparse_moe.gate.weight (2): kept: router" in run.log


@pytest.mark.long
def test_vllm_loads_nvfp4_one_layer_at_a_time(tmp_path):
    """Its kernels are those of marlin_on_cpu.py, which fail on a layer that is loaded late."""
    kernels = "+@rollout.engine_kwargs.vllm.quantization=null"
    settings = VLLM_ON_A_CPU, kernels, "trainer.v1.trainer_mode=lowroll_sync"
    run = train(tmp_path, "mixtral", *settings, "+@rollout.quantization=nvfp4", **MIXTRAL)
    assert max(run.metric("rollout_corr/k3_kl")) < MAX_KL


@pytest.mark.long
def test_without_the_format_the_engine_holds_other_weights(tmp_path):
    train(tmp_path, "gpt_oss", "@rollout.name=lowroll", observed="lowroll_server_0")
    assert served(tmp_path)[0] != fresh_logprobs(tmp_path / "model", "fp8")


@pytest.mark.long
def test_without_our_trainer_verl_refuses_the_format(tmp_path):
    save_model("mixtral", tmp_path / "model", **MIXTRAL)
    run = run_verl(python_of(VERL), tmp_path, VLLM_ON_A_CPU, FP8)
    assert run.returncode != 0
    assert "quantization, got: fp8_block" in run.log


@pytest.mark.long
def test_stale_weights_pass_the_limit_on_the_kl(tmp_path):
    settings = "@rollout.name=lowroll", FP8, "@model.external_lib=stale_weights"
    assert max(train(tmp_path, "gpt_oss", *settings).metric("rollout_corr/k3_kl")) > MAX_KL


@pytest.mark.long
def test_a_sync_that_leaves_stale_weights_stops_our_trainer(tmp_path):
    save_model("gpt_oss", tmp_path / "model")
    settings = "@rollout.name=lowroll trainer.v1.trainer_mode=lowroll_sync", FP8
    run = run_verl(python_of(VERL), tmp_path, *settings, "@model.external_lib=stale_weights")
    assert run.returncode != 0
    assert "Replica 0 reported success, but its logprobs are those of the old weights" in run.log


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        "trainer.v1.trainer_mode=lowroll_colocate_async",
        f"trainer.v1.trainer_mode=lowroll_separate_async {SEPARATE}",
    ],
    ids=["colocate", "separate"],
)
@pytest.mark.parametrize(
    "server",
    [f"{VLLM_ON_A_CPU} {FP8}", "@rollout.name=lowroll +@rollout.quantization=nvfp4"],
    ids=["vllm", "lowroll"],
)
def test_the_asynchronous_trainers_verify_each_sync(tmp_path, settings, server):
    run = train(tmp_path, "mixtral", server, settings, **MIXTRAL)
    assert len(run.metric("lowroll/sync_logprob_gap")) == 3


@pytest.mark.long
def test_two_ranks_feed_two_tensor_parallel_ranks_of_vllm_with_merged_adapters(tmp_path):
    ranks = "trainer.n_gpus_per_node=2 @rollout.tensor_model_parallel_size=2"
    lora = "@model.lora_rank=8 @model.target_modules=[q_proj,v_proj] @model.lora.merge=true"
    settings = VLLM_ON_A_CPU, "trainer.v1.trainer_mode=lowroll_sync", FP8, ranks, lora
    run = train(tmp_path, "mixtral", *settings, intermediate_size=256, head_dim=128)
    assert max(run.metric("rollout_corr/k3_kl")) < MAX_KL


@pytest.mark.long
def test_a_checkpoint_engine_that_the_trainer_would_not_call_stops_the_run(tmp_path, command):
    save_model("mixtral", tmp_path / "model", **MIXTRAL)
    assert (
        command("layout", folders.convert("model", "fp8", "fp8"), "--out", "l.json").returncode == 0
    )
    engine = """
        @rollout.name=lowroll @rollout.checkpoint_engine.backend=lowroll_files
        @rollout.checkpoint_engine.custom_backend_module=quantizing_files
        +@rollout.checkpoint_engine.engine_kwargs.lowroll_files={layout:l.json,rollout:sglang}
    """
    run = run_verl(python_of(VERL), tmp_path, engine)
    assert run.returncode != 0
    assert "This trainer never calls lowroll_files" in run.log
    assert "SGLang would take codes for weights" in run.log
