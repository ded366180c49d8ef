"""The refusals of configurations in which lowroll would be bypassed, or its tensors misread."""

import importlib
from typing import Any

from lowroll.checkpoint.dialects import read_quant_config
from lowroll.checkpoint.writer.layout import Layout
from lowroll.compat.releases import SglangRelease, VllmRelease
from lowroll.errors import LowrollError
from lowroll.integrations.verl.settings import ROLLOUT, plain
from lowroll.planning import Plan


def refuse(reasons: dict[str, object]) -> None:
    """Stop the run with each of these reasons whose condition holds."""
    if found := [f"- {reason}" for reason, holds in reasons.items() if holds]:
        raise LowrollError("lowroll cannot serve this configuration:\n" + "\n".join(found))


def other_weights(rollout: Any, model: Any) -> dict[str, object]:
    """List the settings under which verl sends something other than the policy's whole weights."""
    lora = model.get("lora") or {}
    has_lora = model.get("lora_rank") or lora.get("rank") or model.get("lora_adapter_path")
    mtp = model.get("mtp") or {}
    return {
        "verl would send LoRA's adapters apart. Set actor_rollout_ref.model.lora.merge=true.": (
            has_lora and not lora.get("merge")
        ),
        "verl's QAT quantizes the weights itself. Turn it off.": (
            (rollout.get("qat") or {}).get("enable")
        ),
        "The checkpoint engine delta_sharded sends changes to BF16 weights. Use nccl.": (
            rollout.checkpoint_engine.backend == "delta_sharded"
        ),
        "A plan has no prediction layers. Set actor_rollout_ref.model.mtp.enable_rollout=false.": (
            mtp.get("enable") and mtp.get("enable_rollout")
        ),
    }


def check_release(server: str, plan: Plan) -> None:
    """Refuse an installed vLLM or SGLang that would misread updates by this plan."""
    version = importlib.import_module(server).__version__
    if server == "vllm":
        VllmRelease.parse(version).check_known()
    else:
        release = SglangRelease.parse(version)
        release.check_known()
        release.check_reloadable(plan)


def check_layout_run(config: Any, layout: Layout) -> None:
    """Refuse a run in which a `lowroll_X` checkpoint engine is unused, or its tensors misread."""
    rollout = config.actor_rollout_ref.rollout
    trainer = config.trainer
    # verl's experimental trainers have a section `rollout` of their own, and ignore `use_v1`.
    is_apart = "rollout" in config or (
        trainer.use_v1 and trainer.v1.trainer_mode == "separate_async"
    )
    served = plain(rollout.engine_kwargs.get("sglang")).get("model_path")
    declared = read_quant_config(served) if served else None
    dialect = layout.dialect.NAME if layout.dialect else None
    refuse(
        {
            f"This trainer never calls {rollout.checkpoint_engine.backend}, so the rollouts would "
            "stay in BF16. Use trainer.v1.trainer_mode=lowroll_sync, with no such engine.": (
                not is_apart
            ),
            "Colocated replicas would be sent BF16 weights. Set "
            "actor_rollout_ref.hybrid_engine=false.": (
                is_apart and config.actor_rollout_ref.get("hybrid_engine")
            ),
            f"{ROLLOUT}.name is {rollout.name}, and only sglang takes these tensors.": (
                rollout.name != "sglang"
            ),
            f"verl would quantize again. Set {ROLLOUT}.quantization=null.": (
                rollout.get("quantization")
            ),
            f"SGLang would take codes for weights. Set {ROLLOUT}.engine_kwargs.sglang.model_path "
            "to the checkpoint that the layout was made from.": (
                (declared.dialect if declared else None) != dialect
            ),
        }
        | other_weights(rollout, config.actor_rollout_ref.model)
    )
    check_release("sglang", layout.plan)
