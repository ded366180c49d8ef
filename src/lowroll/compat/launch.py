"""The commands that start vLLM or SGLang on a plan, ready for RL."""

import json
from dataclasses import dataclass
from typing import Any

from lowroll.checkpoint.writer.ignore_list import ignore_list
from lowroll.checkpoint.writer.spec import output_spec
from lowroll.compat.shapes import working_tp_sizes
from lowroll.errors import LowrollError
from lowroll.planning import Plan, Precision, Role, meta_model, read_config
from lowroll.planning.modules import served_modules

VLLM_BACKEND = "lowroll"
VLLM_WORKER = "lowroll.integrations.vllm.Worker"
API_KEY = "$LOWROLL_API_KEY"
"""The API key, for a shell to expand. SGLang takes updates only with one; `connect` sends this."""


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


def launch_settings(
    model: str, plan: Plan, target: str, tp_size: int, folder: str
) -> LaunchSettings:
    """Work out how to serve a plan. One in BF16 needs no folder, and serves the model itself."""
    config = read_config(model)
    quantization_config = {}
    dialect = None
    if plan.quantized:
        try:
            spec = output_spec(meta_model(config), Precision(plan), None)
        except LowrollError as error:
            raise LowrollError(f"No checkpoint can be written for this plan. {error}") from error
        assert spec.dialect
        quantization_config = spec.quantization_config(ignore_list(spec.plan, []))
        dialect = spec.dialect.NAME
    else:
        folder = model

    if target == "vllm":
        serve = ["env", "VLLM_SERVER_DEV_MODE=1", "vllm", "serve", folder, "--host", "127.0.0.1"]
        serve += ["--tensor-parallel-size", str(tp_size), "--logprobs-mode", "processed_logprobs"]
        serve += ["--weight-transfer-config", json.dumps({"backend": VLLM_BACKEND})]
        serve += ["--worker-extension-cls", VLLM_WORKER]
    else:
        serve = ["python", "-m", "sglang.launch_server", "--model-path", folder]
        serve += ["--host", "127.0.0.1", "--tp-size", str(tp_size), "--admin-api-key", API_KEY]
    ep_sizes = []
    if expert_counts := {e.part_shape[0] for e in plan.entries if e.role is Role.EXPERTS}:
        serve.append("--enable-return-routed-experts")
        sizes = working_tp_sizes(plan, config, [target], dialect, expert_parallel=True)
        ep_sizes = [size for size in sizes if all(count % size == 0 for count in expert_counts)]
    kept = [module.name for module in served_modules(plan) if not module.quantized]
    tp_sizes = working_tp_sizes(plan, config, [target], dialect)
    return LaunchSettings(folder, quantization_config, kept, tp_sizes, ep_sizes, serve)
