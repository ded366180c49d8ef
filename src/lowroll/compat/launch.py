"""The commands that start vLLM or SGLang on a plan, ready for RL."""

import json
from dataclasses import dataclass
from typing import Any

from lowroll.checkpoint.writer.ignore_list import ignore_list
from lowroll.checkpoint.writer.spec import output_spec
from lowroll.compat.shapes import working_ranks
from lowroll.errors import LowrollError
from lowroll.planning import Plan, Precision, Role, meta_model, read_config
from lowroll.planning.modules import served_modules

VLLM_BACKEND, VLLM_WORKER = "lowroll", "lowroll.integrations.vllm.Worker"
KEY = "$LOWROLL_API_KEY"
"""For a shell to fill in. SGLang takes updates only with a key, and `connect` sends this one."""


@dataclass(frozen=True)
class Launch:
    """`serve` is a command's words, for the checkpoint that `convert` writes to `folder`."""

    folder: str
    quantization_config: dict[str, Any]
    kept: list[str]
    tensor_parallel: list[int]
    expert_parallel: list[int]
    serve: list[str]

    def document(self) -> dict[str, Any]:
        return {
            "folder": self.folder,
            "quantization_config": self.quantization_config,
            "kept": self.kept,
            "tensor_parallel": self.tensor_parallel,
            "expert_parallel": self.expert_parallel,
            "serve": self.serve,
        }


def launch(model: str, plan: Plan, target: str, ranks: int, folder: str) -> Launch:
    """A plan in BF16 needs no folder, and serves the model itself."""
    config, declared, dialect = read_config(model), {}, None
    if plan.quantized:
        try:
            written = output_spec(meta_model(config), Precision(plan), None)
        except LowrollError as error:
            raise LowrollError(f"No checkpoint can be written for this plan. {error}") from error
        assert written.dialect
        declared, dialect = written.declare(ignore_list(written.plan, [])), written.dialect.NAME
    folder = folder if plan.quantized else model
    stacks = [entry.part_shape[0] for entry in plan.entries if entry.role is Role.EXPERTS]
    # With whole experts on each rank, only the other layers have to split.
    by_expert = working_ranks(plan, config, [target], dialect, whole_experts=True) if stacks else []
    if target == "vllm":
        serve = ["env", "VLLM_SERVER_DEV_MODE=1", "vllm", "serve", folder, "--host", "127.0.0.1"]
        serve += ["--tensor-parallel-size", str(ranks), "--logprobs-mode", "processed_logprobs"]
        serve += ["--weight-transfer-config", json.dumps({"backend": VLLM_BACKEND})]
        serve += ["--worker-extension-cls", VLLM_WORKER]
    else:
        serve = ["python", "-m", "sglang.launch_server", "--model-path", folder]
        serve += ["--host", "127.0.0.1", "--tp-size", str(ranks), "--admin-api-key", KEY]
    return Launch(
        folder=folder,
        quantization_config=declared,
        kept=[module.name for module in served_modules(plan) if not module.quantized],
        tensor_parallel=working_ranks(plan, config, [target], dialect),
        expert_parallel=[size for size in by_expert if not any(n % size for n in stacks)],
        serve=serve + ["--enable-return-routed-experts"] * bool(stacks),
    )
