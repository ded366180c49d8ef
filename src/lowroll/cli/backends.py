"""The command `lowroll backends`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lowroll.cli import options, terminal
from lowroll.errors import check_choice

if TYPE_CHECKING:
    from lowroll.kernels import MoeRequirements, Verdict

FORMAT_VERSION = 1


def backends(
    model: options.ModelName,
    format: options.Format = "fp8_block",
    activations: options.Activations = None,
    device: options.Device = "cpu",
    target: Annotated[
        str | None, Option(help="vllm: judge its flashinfer_trtllm backend too.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show how a model routes, and which kernels can run it. Needs only its config.json."""
    check_choice("target", target or "vllm", ["vllm"])
    from lowroll import planning
    from lowroll.compat import trtllm
    from lowroll.kernels import selection
    from lowroll.utils.devices import device_type

    precision = planning.Precision(planning.resolve_format(format), activations=activations)
    config = planning.read_config(model)
    if left_to_servers := planning.known_family(config).left_to_servers:
        target = "vllm"
    else:
        planning.family_of(config)  # This refuses a model that the engine would run wrongly.
    hf_model = planning.meta_model(config)
    plan = planning.make_plan(hf_model, precision)
    blocks = planning.moe_blocks(hf_model, plan)
    requirements = planning.requirements_of(plan, blocks, device_type(device))
    verdicts = selection.judge_backends(requirements)
    if left_to_servers:
        reason = f"the engine does not run {config.model_type} models, as {left_to_servers}"
        verdicts = [replace(verdict, reasons=(reason,)) for verdict in verdicts]
    chosen = None if left_to_servers else selection.pick_backend("auto", requirements).backend
    looked_up = {block.requirements for block in blocks.values() if block.by_token_id}
    trtllm_verdict = trtllm.judge(requirements)
    cautions = trtllm.cautions(requirements)

    if as_json:
        document = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "format": plan.format,
            "blocks": [_block_record(moe, moe in looked_up) for moe in requirements.moes],
            "auto": chosen,
            "backends": [verdict.document() for verdict in verdicts],
        }
        if target:
            details = {"versions": trtllm.VERSIONS, "cautions": cautions}
            document["target"] = trtllm_verdict.document() | details
        terminal.echo_json(document)
        return
    for moe in requirements.moes:
        terminal.echo(f"Experts: {moe.experts} of {moe.hidden}×{moe.inner}, {moe.function.name}")
        table = ", except that a table chooses by token id" if moe in looked_up else ""
        terminal.echo(f"Routing: {moe.routing}{table}")
        terminal.echo(f"FlashInfer method: {moe.routing.method.name}\n")
    for verdict in verdicts:
        _print_verdict(verdict, " (chosen by auto)" if verdict.backend == chosen else "")
    if chosen == "triton":
        terminal.echo("Every operation has a Triton kernel; none runs its reference.")
    if target:
        terminal.echo(f"\nBy the sources of {trtllm.VERSIONS}:")
        _print_verdict(trtllm_verdict)
        for line in cautions:
            terminal.echo_wrapped(line)


def _block_record(moe: "MoeRequirements", by_token_id: bool) -> dict[str, object]:
    """Describe one kind of MoE block for `--json`."""
    shape = {"experts": moe.experts, "hidden": moe.hidden, "inner": moe.inner}
    routing = {"routing": moe.routing.document(), "method": moe.routing.method.name}
    table = {"by_token_id": True} if by_token_id else {}
    return {**shape, "function": moe.function.name, **routing, **table}


def _print_verdict(verdict: "Verdict", remark: str = "") -> None:
    runs = "runs, with the routing done outside it" if verdict.routing_reasons else "runs"
    terminal.echo(f"{verdict.backend}: {'refuses' if verdict.reasons else runs}{remark}")
    for reason in verdict.reasons + verdict.routing_reasons:
        terminal.echo(f"  - {reason}")
