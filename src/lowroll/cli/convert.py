"""The command `lowroll convert`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from lowroll.cli import options, terminal
from lowroll.cli.calibration import calibration_prompts
from lowroll.cli.devices import choose_device
from lowroll.cli.plan import plan_summary
from lowroll.cli.sizes import parse_bytes

if TYPE_CHECKING:
    from lowroll.weights.merge_error import MergeReport

FORMAT_VERSION = 1


def convert(
    context: Context,
    model: options.ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to make.")],
    format: options.Format = "fp8_block",
    adapter: options.Adapter = None,
    dialect: Annotated[
        str | None,
        Option(help="fp8, modelopt, compressed-tensors or mxfp4. The default suits the format."),
    ] = None,
    activations: options.Activations = None,
    kv_format: options.KvFormat = "bf16",
    calibration: options.Calibration = None,
    column: options.Column = None,
    keep: options.Keep = None,
    shard_size: Annotated[str, Option(metavar="SIZE", help="The most in one file.")] = "5GB",
    device: options.Device = "cpu",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the checkpoint at OUT.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint in another format. If it is interrupted, the same command resumes it."""
    shard_bytes = parse_bytes(shard_size, "--shard-size")

    from lowroll import conversion
    from lowroll.utils.memory import format_bytes

    device = choose_device(context, device)
    prompts = calibration_prompts(model, calibration, column, activations, kv_format)
    with terminal.stage_bars() as progress:
        progress.begin("reading")

        def advance(stage: str, amount: int, total: int | None) -> None:
            if stage != progress.stage:
                # Calibration gives no total, and counts the prompts' tokens.
                progress.begin(stage, total or sum(map(len, prompts or ())))
            progress.advance(amount)

        result = conversion.convert(
            model,
            out,
            format,
            adapter=adapter,
            dialect=dialect,
            activations=activations,
            calibration=prompts,
            kv_format=kv_format,
            keep=keep,
            overwrite=overwrite,
            shard_size=shard_bytes,
            device=device,
            progress=advance,
        )

    plan = result.plan
    if as_json:
        terminal.echo_json(
            {
                "format_version": FORMAT_VERSION,
                "model": model,
                "adapter": adapter and str(adapter),
                "merge": result.merge and asdict(result.merge),
                "format": plan.format,
                "path": str(result.path),
                "dialect": result.dialect,
                "activations": result.activations,
                "kv_format": result.kv_format,
                "shards": result.shards,
                "bytes_before": result.bytes_before,
                "bytes_after": result.bytes_after,
                "bytes_resumed": result.bytes_resumed,
                "calibration": result.calibration,
                "caveats": result.caveats,
                "quantized": len(plan.quantized),
                "kept": len(plan.kept),
            }
        )
        return
    for line in result.calibration:
        terminal.echo(line)
    if result.bytes_resumed:
        terminal.echo(f"Resumed after {format_bytes(result.bytes_resumed)}.")
    details = f" ({result.dialect} dialect, activations {result.activations})"
    terminal.echo(f"Wrote {result.path} in {plan.format}{details if result.dialect else ''}.")
    terminal.echo(plan_summary(plan, result.bytes_before, result.bytes_after))
    if result.merge:
        _print_merge(result.merge)


def _print_merge(merge: "MergeReport") -> None:
    from lowroll.planning.plans import HEAD_SUFFIX

    terminal.echo(
        f"Merged the adapter into {merge.matrices:,} tensors of the {merge.into} source. Once "
        f"rounded, they have moved {merge.kept:.1%} of the way along its update, with an error of "
        f"{merge.error:.2f} times the update's norm."
    )
    if merge.trained_on and merge.trained_on.removesuffix(HEAD_SUFFIX) not in (merge.into, "bf16"):
        terminal.echo(
            f"It was trained beside the weights in {merge.trained_on}, not those of the source. "
            "For the trained policy itself, run the source in that format with --adapter."
        )
