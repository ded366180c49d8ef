"""The public `plan`: the planner's result, checked against the program that is to load it."""

from collections.abc import Iterable
from dataclasses import replace

from lowroll import planning
from lowroll.compat import shapes
from lowroll.planning import Format, Model, Plan, Precision
from lowroll.planning.head import check_head_is_kept
from lowroll.planning.planner import warn_if_unlike_converted
from lowroll.utils.isolation import isolated


def plan(
    model: Model,
    format: Format = "fp8_block",
    *,
    activations: str | None = None,
    keep: Iterable[str] | None = None,
    quantize_router: bool = False,
    quantize_head: bool = False,
    target: str | None = None,
    tensor_parallel: int = 1,
    expert_parallel: bool = False,
) -> Plan:
    """Decide which tensors are quantized. No weights are downloaded or loaded.

    Linear layers and experts are quantized. Routers and their biases, shared-expert gates,
    embeddings, the LM head, norms, convolutions, vision towers and the indexers of sparse
    attention are kept.

    Args:
        model: a Hub name, a folder or a transformers model.
        format: one of those that `quantize` takes, or `bf16`; or a plan, or its file.
        activations: `none`, `dynamic`, `static` or `int8`; see `Engine`.
        keep: more tensors to keep, as patterns that match at dots: `self_attn`, `layers.0`.
        quantize_router: quantize the routers' matrices too. This is for comparison only.
        quantize_head: hold the LM head in INT8, whatever the format; see `Engine`.
        target: `vllm`, `sglang` or `transformers`: refuse shapes that it refuses or misreads.
        tensor_parallel: refuse shapes that do not split over this many ranks of the target or,
            without one, of both servers.
        expert_parallel: each of those ranks holds whole experts. None of the last three arguments
            changes any decision.
    """
    precision = Precision(
        format,
        activations=activations,
        keep=keep,
        quantize_router=quantize_router,
        quantize_head=quantize_head,
    )
    return checked_plan(model, precision, target, tensor_parallel, expert_parallel)


@isolated()
def checked_plan(
    model: Model,
    precision: Precision,
    target: str | None = None,
    tensor_parallel: int = 1,
    expert_parallel: bool = False,
) -> Plan:
    """Plan a model, and refuse shapes that the target would not load. `plan` has the details."""
    precision = replace(precision, format=planning.resolve_format(precision.format))
    shapes.check_deployment(target, tensor_parallel)
    config = planning.read_config(model)
    result = planning.make_plan(planning.meta_model(config), precision)
    targets = shapes.required_targets(target, tensor_parallel)
    if targets:
        check_head_is_kept(result)
    shapes.check_shapes(result, config, targets, tensor_parallel, expert_parallel=expert_parallel)
    warn_if_unlike_converted(result, precision.format)
    return result
