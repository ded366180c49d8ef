"""What verl's trainers make of a command line before they start any process."""

import json
import subprocess

import pytest

import folders
from outside import python_of
from peers import VERL
from verl_runs import MODULES, environment, overrides, save_model

pytestmark = pytest.mark.peer

OURS = "trainer.v1.trainer_mode=lowroll_sync @rollout.name=vllm +@rollout.quantization=fp8_block"
SGLANG = "@rollout.name=sglang"
NVFP4 = "+@rollout.quantization=nvfp4"
TWO_RANKS = "@rollout.tensor_model_parallel_size=2"
ACCEPTED = {
    "vllm": "+@rollout.engine_kwargs.vllm.hf_overrides={max_position_embeddings:256}",
    "nvfp4": NVFP4,
    "sglang": f"{SGLANG} +@rollout.engine_kwargs.lowroll.keep=[self_attn]",
    "experts whole": f"{TWO_RANKS} @rollout.expert_parallel_size=2",
}
REFUSED = {
    "+@rollout.quantization=null": "rollout.quantization to a format",
    "+@rollout.quantization=fp9": "fp8_block",
    "@rollout.name=trtllm": "must be vllm, sglang or lowroll",
    "@rollout.checkpoint_engine.backend=lowroll_nccl": "would quantize a second time. Use nccl.",
    "@rollout.checkpoint_engine.backend=delta_sharded": "sends changes to BF16 weights",
    "@model.lora_rank=8": "lora.merge=true",
    "@actor.fsdp_config.qat.enable=true": "QAT quantizes the weights itself",
    "@model.mtp.enable=true @model.mtp.enable_rollout=true": "no prediction layers",
    "@model.path=fp8": "is quantized already",
    "@model.path=gpt_oss": "no names for gpt-oss's experts",
    "+@rollout.engine_kwargs.vllm.load_format=auto": "lowroll sets load_format",
    "+@rollout.engine_kwargs.vllm.hf_overrides={quantization_config:{}}": "The plan is the",
    "+@rollout.engine_kwargs.lowroll.kep=[mlp]": "Did you mean 'keep'",
    "+@rollout.engine_kwargs.lowroll.tolerance=0": "tolerance must be positive",
    f"{NVFP4} +@rollout.engine_kwargs.lowroll.activations=static": "need calibration",
    f"{SGLANG} {NVFP4}": "SGLang 0.5.12 cannot take updates in NVFP4",
    f"{SGLANG} +@rollout.quantization=fp8_channel": "does not repack fp8_channel",
    TWO_RANKS: "Set actor_rollout_ref.rollout.expert_parallel_size=2.",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    save_model("mixtral", folder / "model", intermediate_size=128, head_dim=128)
    save_model("gpt_oss", folder / "gpt_oss")
    folders.convert(folder / "model", folder / "fp8", "fp8_block")
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    cases = ACCEPTED | {settings: settings for settings in REFUSED}
    commands = json.dumps({name: overrides(OURS, settings) for name, settings in cases.items()})
    python = python_of(VERL)
    result = subprocess.run(
        [python, MODULES / "verl_start.py", commands],
        cwd=folder,
        env=environment(python, folder),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.rpartition("RESULT ")[2])


@pytest.mark.parametrize(("settings", "reason"), REFUSED.items())
def test_a_run_that_would_bypass_or_misread_us_stops_with_the_reason(outcomes, settings, reason):
    assert reason in outcomes[settings].get("error", "")


def test_vllm_is_started_as_on_the_converted_checkpoint_with_the_users_overrides(outcomes, folder):
    assert outcomes["vllm"]["quantization"] is None
    assert outcomes["vllm"]["engine_kwargs"]["vllm"]["hf_overrides"] == {
        "max_position_embeddings": 256,
        "quantization_config": folders.quant_config(folder / "fp8"),
    }
    nvfp4 = folders.convert(folder / "model", folder / "nvfp4", "nvfp4")
    declared = outcomes["nvfp4"]["engine_kwargs"]["vllm"]["hf_overrides"]["quantization_config"]
    assert declared == folders.quant_config(nvfp4)
    assert "error" not in outcomes["experts whole"]


def test_sglang_is_started_as_on_the_converted_checkpoint(outcomes, folder):
    arguments = outcomes["sglang"]["engine_kwargs"]["sglang"]
    kept = folders.convert(folder / "model", folder / "kept", "fp8_block", keep=["self_attn"])
    declared = {"quantization_config": folders.quant_config(kept)}
    assert json.loads(arguments["json_model_override_args"]) == declared
    assert (arguments["quantization"], arguments["load_format"]) == ("fp8", "dummy")
    assert outcomes["sglang"]["quantization"] is None
