"""Making verl start vLLM or SGLang from a plan, on dummy weights that the first sync replaces."""

import json
from typing import Any

from omegaconf import OmegaConf
from verl.utils.fs import copy_to_local

from lowroll.checkpoint.dialects import read_quant_config
from lowroll.checkpoint.writer.ignore_list import ignore_list
from lowroll.checkpoint.writer.layout import Layout
from lowroll.checkpoint.writer.spec import OutputSpec, output_spec
from lowroll.compat.caveats import check_schemes
from lowroll.compat.shapes import ShapeError, check_shapes, working_tp_sizes
from lowroll.errors import LowrollError
from lowroll.integrations.verl.guards import check_release, other_weights, refuse
from lowroll.integrations.verl.settings import ROLLOUT, Settings, log_plan, plain
from lowroll.planning import meta_model, read_config
from lowroll.weights import CalibratedScales

_VLLM_WORKER = "lowroll.integrations.verl.vllm_worker.WorkerExtension"
_SET_BY_LOWROLL = ("quantization", "worker_extension_cls", "load_format", "model_path")


def configure_servers(config: Any, settings: Settings) -> Layout:
    """Plan the model, and rewrite the rollout's settings. Return the layout of each sync."""
    rollout = config.actor_rollout_ref.rollout
    model = config.actor_rollout_ref.model
    server = rollout.name
    path = copy_to_local(model.path)
    arguments = plain(rollout.engine_kwargs.get(server))
    _check_settings(rollout, model, arguments, path)
    model_config = read_config(path)
    spec = output_spec(meta_model(model_config), settings.precision, None)
    if spec.needs_scales:
        raise LowrollError("Static activations need calibration, which a verl run does not do.")
    check_schemes(spec, server)
    check_release(server, spec.plan)
    _check_ranks(spec, model_config, rollout)
    layout = Layout(spec.plan, spec.dialect, CalibratedScales.empty())
    layout.headers  # noqa: B018 (a model that cannot be sent fails here)

    declared = spec.quantization_config(ignore_list(spec.plan, []))
    overrides = _overrides(arguments, server) | (
        {"quantization_config": declared} if declared else {}
    )
    arguments["load_format"] = "dummy"
    if server == "vllm":
        arguments |= {"hf_overrides": overrides, "worker_extension_cls": _VLLM_WORKER}
    else:
        arguments["json_model_override_args"] = json.dumps(overrides)
        if declared.get("quant_method") == "fp8":
            arguments["quantization"] = "fp8"
    OmegaConf.update(rollout.engine_kwargs, server, arguments, merge=False, force_add=True)
    OmegaConf.update(rollout, "quantization", None, force_add=True)  # or verl would quantize again
    log_plan(spec.plan, server)
    return layout.for_vllm_reload() if server == "vllm" else layout


def _overrides(arguments: dict[str, Any], server: str) -> dict[str, Any]:
    """Read the user's own overrides of the model's configuration, such as YaRN's."""
    given = arguments.get("hf_overrides" if server == "vllm" else "json_model_override_args") or {}
    return json.loads(given) if isinstance(given, str) else given


def _check_settings(rollout: Any, model: Any, arguments: dict[str, Any], path: str) -> None:
    section = f"{ROLLOUT}.engine_kwargs.{rollout.name}"
    # `--quantization lowroll` only chooses the kernels of vLLM on a CPU.
    taken = [key for key in _SET_BY_LOWROLL if arguments.get(key) not in (None, "lowroll", "dummy")]
    refuse(
        {
            f"Set {ROLLOUT}.quantization to a format, such as fp8_block or nvfp4.": (
                not rollout.get("quantization")
            ),
            f"{model.path} is quantized already. Train the model that it was made from.": (
                read_quant_config(path)
            ),
            f"lowroll sets {', '.join(taken)} in {section} itself. Leave that out.": taken,
            f"The plan is the quantization_config. Leave it out of {section}.": (
                "quantization_config" in _overrides(arguments, rollout.name)
            ),
            "Prefill and decode servers cannot be verified. Turn disaggregation off.": (
                rollout.disaggregation.enabled
            ),
        }
        | other_weights(rollout, model)
    )


def _check_ranks(spec: OutputSpec, model_config: Any, rollout: Any) -> None:
    """Refuse shapes that do not split over a replica's ranks, with the setting that helps."""
    dialect = spec.dialect.NAME if spec.dialect else None
    shapes = spec.plan, model_config, [rollout.name]
    tp_size = rollout.tensor_model_parallel_size
    num_ranks = tp_size * rollout.data_parallel_size
    expert_parallel = rollout.expert_parallel_size > 1
    try:
        check_shapes(*shapes, tp_size, dialect, expert_parallel)
        if not expert_parallel:  # Experts are then split over the data-parallel ranks as well.
            check_shapes(*shapes, num_ranks, dialect)
    except ShapeError as error:
        if expert_parallel or tp_size not in working_tp_sizes(*shapes, dialect, True):
            raise
        raise ShapeError(f"{error}\nSet {ROLLOUT}.expert_parallel_size={num_ranks}.") from None
