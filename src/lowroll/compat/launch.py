"""The commands that start vLLM or SGLang on a plan, ready for RL."""

import json
from dataclasses import dataclass, replace
from typing import Any

from lowroll.checkpoint.writer.ignore_list import ignore_list
from lowroll.checkpoint.writer.spec import OutputSpec, output_spec
from lowroll.compat.caveats import check_schemes
from lowroll.compat.shapes import working_tp_sizes
from lowroll.errors import LowrollError
from lowroll.planning import Plan, Precision, Role, meta_model, read_config
from lowroll.planning.modules import served_modules

VLLM_BACKEND = "lowroll"
VLLM_WORKER = "lowroll.integrations.vllm.Worker"
API_KEY = "$LOWROLL_API_KEY"
"""The API key, for a shell to expand. SGLang takes updates only with one; `connect` sends this."""
_COLOCATED_SHARE = "0.5"  # of a GPU's memory, as in verl
_DROPPED_BY_VLLM = ("dots1",)  # It refuses these, unless it is told to run transformers' model.


@dataclass(frozen=True)
class Deployment:
    """Where a plan is to run.

    Attributes:
        target: the program that is to load it, if one is named.
        tp_size: the number of its ranks.
        expert_parallel: whether each rank holds whole experts.
        colocate: whether it shares its GPUs with the trainer.
    """

    target: str | None
    tp_size: int = 1
    expert_parallel: bool = False
    colocate: bool = False


@dataclass(frozen=True)
class LaunchSettings:
    """The settings that serve a plan. The fields are keys of `plan --json`, so they must stay.

    Attributes:
        folder: where `convert` is to write the checkpoint.
        quantization_config: what that checkpoint will declare.
        kept: the server's names for the modules that are not quantized.
        tensor_parallel: the tensor-parallel sizes that work.
        expert_parallel: the sizes that work with whole experts on each rank.
        serve: the words of the server's command.
    """

    folder: str
    quantization_config: dict[str, Any]
    kept: list[str]
    tensor_parallel: list[int]
    expert_parallel: list[int]
    serve: list[str]


def launch_settings(model: str, plan: Plan, deployment: Deployment, folder: str) -> LaunchSettings:
    """Work out how to serve a plan. One in BF16 needs no folder, and serves the model itself.

    Experts stay whole on each rank if that is asked for, or if they do not split.
    """
    config = read_config(model)
    target = deployment.target
    assert target
    spec = OutputSpec(plan)
    if plan.quantized:
        try:
            spec = output_spec(meta_model(config), Precision(plan), None)
        except LowrollError as error:
            raise LowrollError(f"No checkpoint can be written for this plan. {error}") from error
        check_schemes(spec, target)
    else:
        folder = model

    dialect = spec.dialect.NAME if spec.dialect else None
    tp_sizes = working_tp_sizes(plan, config, [target], dialect)
    ep_sizes = []
    if any(entry.role is Role.EXPERTS for entry in plan.entries):
        ep_sizes = working_tp_sizes(plan, config, [target], dialect, expert_parallel=True)
    wants_whole_experts = deployment.expert_parallel or deployment.tp_size not in tp_sizes
    expert_parallel = wants_whole_experts and deployment.tp_size in ep_sizes
    command = _vllm_command if target == "vllm" else _sglang_command
    serve = command(folder, plan, replace(deployment, expert_parallel=expert_parallel))
    if any(entry.role is Role.EXPERTS for entry in plan.entries):
        serve.append("--enable-return-routed-experts")
    kept = [module.name for module in served_modules(plan) if not module.quantized]
    quantization_config = spec.quantization_config(ignore_list(spec.plan, []))
    return LaunchSettings(folder, quantization_config, kept, tp_sizes, ep_sizes, serve)


def _vllm_command(folder: str, plan: Plan, deployment: Deployment) -> list[str]:
    words = ["env", "VLLM_SERVER_DEV_MODE=1"]
    if deployment.colocate:  # vLLM takes the handles of shared GPU memory only as a pickle
        words.append("VLLM_ALLOW_INSECURE_SERIALIZATION=1")
    words += ["vllm", "serve", folder, "--host", "127.0.0.1"]
    words += ["--tensor-parallel-size", str(deployment.tp_size)]
    words += ["--logprobs-mode", "processed_logprobs"]
    words += ["--weight-transfer-config", json.dumps({"backend": VLLM_BACKEND})]
    words += ["--worker-extension-cls", VLLM_WORKER]
    if plan.model_type in _DROPPED_BY_VLLM:
        words += ["--model-impl", "transformers"]
    if deployment.expert_parallel:
        words.append("--enable-expert-parallel")
    if deployment.colocate:
        words += ["--enable-sleep-mode", "--gpu-memory-utilization", _COLOCATED_SHARE]
    return words


def _sglang_command(folder: str, plan: Plan, deployment: Deployment) -> list[str]:
    words = ["python", "-m", "sglang.launch_server", "--model-path", folder, "--host", "127.0.0.1"]
    if plan.model_type == "deepseek_v4":  # Its FP8 kernel for wo_a repacks the scales for good.
        words = ["env", "SGLANG_OPT_FP8_WO_A_GEMM=0", *words]
    words += ["--tp-size", str(deployment.tp_size), "--admin-api-key", API_KEY]
    if deployment.expert_parallel:
        words += ["--ep-size", str(deployment.tp_size)]
    experts = {
        (entry.scheme.name, entry.activations)
        for entry in plan.entries
        if entry.scheme and entry.role is Role.EXPERTS
    }
    # On SM100, its own choice would round NVFP4's inputs, and would repack INT4 for good.
    if experts & {("nvfp4", "none"), ("int4", "none"), ("int4", "int8")}:
        words += ["--moe-runner-backend", "marlin"]
    if deployment.colocate:
        words += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
        words += ["--mem-fraction-static", _COLOCATED_SHARE]
    return words
