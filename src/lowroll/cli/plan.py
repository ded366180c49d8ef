"""The command `lowroll plan`."""

from collections import defaultdict
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from lowroll.cli import launching, options, plan_search, terminal
from lowroll.cli.devices import choose_device
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.planning import Plan

FORMAT_VERSION = 1
_MISSED_BUDGET = "Warning: on the held-out prompts it misses the budget. Give more prompts."

Target = Annotated[
    str | None, Option(help="The program that is to load it: vllm, sglang or transformers.")
]
TensorParallel = Annotated[
    int,
    Option("--tp", "--tensor-parallel-size", help="The shapes must split over this many ranks."),
]
ExpertParallel = Annotated[
    bool, Option("--expert-parallel", help="Each of those ranks holds whole experts.")
]


def plan(
    context: Context,
    model: options.ModelName,
    format: options.Format = "fp8_block",
    activations: options.Activations = None,
    keep: options.Keep = None,
    quantize_router: options.QuantizeRouter = False,
    quantize_head: options.QuantizeHead = False,
    target: Target = None,
    tensor_parallel: TensorParallel = 1,
    expert_parallel: ExpertParallel = False,
    colocate: Annotated[
        bool, Option("--colocate", help="The server is to share its GPUs with the trainer.")
    ] = False,
    out: Annotated[
        Path | None, Option(metavar="FILE.json", help="Save the plan, to be given as a --format.")
    ] = None,
    max_kl: Annotated[
        float | None, Option(help="Search for the smallest mix of formats with at most this KL.")
    ] = None,
    max_bytes: Annotated[
        str | None,
        Option(metavar="SIZE", help="Search for the best mix within this: 1.5GB, or +10%."),
    ] = None,
    prompts: options.PromptFile = None,
    column: options.Column = None,
    raw: options.Raw = False,
    limit: Annotated[int, Option(min=2, help="Search on only this many prompts.")] = 24,
    n: options.Samples = 2,
    max_tokens: options.MaxTokens = 64,
    temperature: options.Temperature = 1.0,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --out.")] = False,
    show_all: Annotated[bool, Option("--all", help="Give each layer and expert a row.")] = False,
    as_json: options.Json = False,
) -> None:
    """List which tensors are quantized or kept, and why; or search for the best mix of formats."""
    from lowroll.compat.launch import Deployment
    from lowroll.planning import Precision, plan_file

    has_budget = max_kl is not None or max_bytes is not None
    if out:
        options.check_json_out(out, overwrite)
    elif has_budget:
        raise LowrollError("A search needs --out FILE.json, to keep the plan that it finds.")
    precision = Precision(
        format,
        activations=activations,
        keep=keep,
        quantize_router=quantize_router,
        quantize_head=quantize_head,
    )
    settings: dict[str, Any] = {"target": target, "tensor_parallel": tensor_parallel}
    deployment = Deployment(target, tensor_parallel, expert_parallel, colocate)
    found = None
    if has_budget:
        from lowroll.analysis.search import search_plan
        from lowroll.tasks import BUILT_IN_PROMPTS, encode_prompts, read_rows

        if quantize_router:
            raise LowrollError("A search never quantizes the routers.")
        budget = plan_search.parse_budget(max_kl, max_bytes)
        settings["device"] = choose_device(context, device)
        texts = read_rows(prompts, column) if prompts else BUILT_IN_PROMPTS
        encoded = encode_prompts(model, texts[:limit], max_tokens, raw)
        settings |= {"n": n, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        with terminal.stage_bars() as progress:
            found = search_plan(model, precision, budget, encoded, progress, **settings)
        result = found.plan
    else:
        result = launching.plan_to_launch(model, precision, deployment)

    measured = found.document() if found else None
    flags = launching.precision_flags(format, activations, keep)
    if out:
        plan_file.save(result, model, out, measured)
        terminal.echo_err(f"Plan: {out}")
        flags = ["--format", str(out)]
    if out and found:
        from lowroll.analysis.search import save_plot

        save_plot(found, out.with_suffix(".png"))
        terminal.echo_err(f"Plot: {out.with_suffix('.png')}")
        if max_kl and found.chosen.kl.value > max_kl:
            terminal.echo_err(_MISSED_BUDGET)
    launch = launching.launch_document(model, result, deployment, flags)
    if as_json:
        document = {"format_version": FORMAT_VERSION, "model": model, "format": result.format}
        document |= {"measured": measured} if measured else {}
        document |= {"launch": launch} if launch else {}
        document |= {"bytes_before": result.bytes_before, "bytes_after": result.bytes_after}
        terminal.echo_json(document | {"tensors": _tensor_records(result)})
        return
    _print_table(result, show_all)
    terminal.echo(f"\n{plan_summary(result, result.bytes_before, result.bytes_after)}")
    if found:
        plan_search.print_result(found)
    if launch:
        launching.print_launch(launch)


def plan_summary(plan: "Plan", before: int, after: int) -> str:
    """Sum up a plan in a line: its counts of tensors, and these sizes in bytes."""
    from lowroll.utils.memory import format_bytes

    return (
        f"{len(plan.quantized):,} tensors quantized, {len(plan.kept):,} kept. "
        f"{format_bytes(before)} before, {format_bytes(after)} after ({after / before:.0%})."
    )


def _print_table(plan: "Plan", show_all: bool) -> None:
    """Print a row for each kind of tensor, or with `show_all` for each tensor."""
    from lowroll.planning.modules import fold_indices
    from lowroll.utils.memory import format_bytes

    groups = defaultdict(list)
    for tensor in _tensor_records(plan):
        name = tensor["name"] if show_all else fold_indices(tensor["name"])
        decision = f"{tensor['format'] if tensor['quantized'] else 'kept'}: {tensor['reason']}"
        groups[name, "×".join(map(str, tensor["shape"])), decision].append(tensor)
    rows = [["tensor", "count", "shape", "before", "after", "decision"]]
    for (name, shape, decision), tensors in groups.items():
        before = format_bytes(sum(tensor["bytes_before"] for tensor in tensors))
        after = format_bytes(sum(tensor["bytes_after"] for tensor in tensors))
        label = name if len(tensors) > 1 else tensors[0]["name"]
        rows.append([label, str(len(tensors)), shape, before, after, decision])
    terminal.echo_table(rows, numeric=(1, 2, 3, 4))


def _tensor_records(plan: "Plan") -> list[dict[str, Any]]:
    """Describe each checkpoint tensor. Those that make up one entry share its bytes by size."""
    from lowroll.formats.scheme import full_name

    records: dict[str, dict[str, Any]] = {}
    for entry in plan.entries:
        sizes = {"bytes_before": entry.bytes_before, "bytes_after": entry.bytes_after}
        numel = max(1, sum(prod(tensor.shape) for tensor in entry.pieces))
        for tensor in entry.pieces:
            description = {
                "name": tensor.name,
                "name_in_memory": entry.name,
                "shape": tensor.shape,
                "quantized": entry.scheme is not None,
                "format": full_name(entry.scheme),
                "reason": entry.reason,
            }
            # A tensor that loading splits comes up once for each of its entries.
            record = records.setdefault(tensor.name, description)
            for key, size in sizes.items():
                record[key] = record.get(key, 0) + size * prod(tensor.shape) // numel
    return list(records.values())
