"""`lowroll plan`."""

import re
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lowroll.cli import launching, options, searching, terminal
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.planning import Plan

FORMAT_VERSION = 1
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")

Target = Annotated[
    str | None, Option(help="The program that is to load it: vllm, sglang or transformers.")
]
TensorParallel = Annotated[
    int,
    Option("--tp", "--tensor-parallel-size", help="The shapes must split over this many ranks."),
]


def plan(
    model: options.ModelName,
    format: options.Format = "fp8_block",
    activations: options.Activations = None,
    keep: options.Keep = None,
    quantize_router: options.QuantizeRouter = False,
    target: Target = None,
    tensor_parallel: TensorParallel = 1,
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
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --out.")] = False,
    every: Annotated[bool, Option("--all", help="Give each layer and expert a row.")] = False,
    as_json: options.Json = False,
) -> None:
    """List which tensors are quantized or kept, and why; or search for the best mix of formats."""
    from lowroll import compat
    from lowroll.planning import plan_file
    from lowroll.utils.memory import format_bytes

    searches = (max_kl, max_bytes) != (None, None)
    if out:
        options.check_json_out(out, overwrite)
    elif searches:
        raise LowrollError("A search needs --out FILE.json, to keep the plan that it finds.")
    settings: dict[str, Any] = {"activations": activations, "keep": keep, "target": target}
    settings["tensor_parallel"], found = tensor_parallel, None
    if searches:
        from lowroll.analysis.search import search
        from lowroll.tasks import BUILT_IN_PROMPTS, encode_prompts, read_rows

        if quantize_router:
            raise LowrollError("A search never quantizes the routers.")
        budget = searching.budget_for(max_kl, max_bytes)
        texts = read_rows(prompts, column) if prompts else BUILT_IN_PROMPTS
        encoded = encode_prompts(model, texts[:limit], max_tokens, raw)
        settings |= {"n": n, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        with terminal.progress_bars() as bars:
            found = search(model, format, budget, encoded, bars, **settings)
    result = (
        found.plan
        if found
        else compat.plan(model, format, quantize_router=quantize_router, **settings)
    )
    figures = found.document() if found else None
    if out:
        plan_file.save(result, model, out, figures)
        terminal.tell(f"Plan: {out}")
    if out and found:
        from lowroll.analysis.search.plot import plot

        plot(found, out.with_suffix(".png"))
        terminal.tell(f"Plot: {out.with_suffix('.png')}")
        if max_kl and found.chosen.kl.value > max_kl:
            terminal.tell(
                "Warning: on the held-out prompts it misses the budget. Give more prompts."
            )
    ways = launching.Ways(model, result, out, format, activations, keep)
    launch = ways.launch(target, tensor_parallel)
    tensors = _tensors(result)
    before, after = result.bytes_before, result.bytes_after
    if as_json:
        header = {"format_version": FORMAT_VERSION, "model": model, "format": result.format}
        header |= {"measured": figures} if figures else {}
        header |= {"launch": launch} if launch else {}
        terminal.say_json(
            {**header, "bytes_before": before, "bytes_after": after, "tensors": tensors}
        )
        return

    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for tensor in tensors:
        name = tensor["name"] if every else folded(tensor["name"])
        decision = f"{tensor['format'] if tensor['quantized'] else 'kept'}: {tensor['reason']}"
        groups.setdefault((name, "×".join(map(str, tensor["shape"])), decision), []).append(tensor)
    rows = [["tensor", "count", "shape", "before", "after", "decision"]]
    for (name, shape, decision), alike in groups.items():
        sizes = (
            format_bytes(sum(t[key] for t in alike)) for key in ("bytes_before", "bytes_after")
        )
        label = name if len(alike) > 1 else alike[0]["name"]
        rows.append([label, str(len(alike)), shape, *sizes, decision])
    terminal.say_table(rows, numeric=(1, 2, 3, 4))
    terminal.say(f"\n{summary(result, before, after)}")
    if found:
        searching.say(found)
    if launch:
        launching.say(launch, folded)


def summary(result: "Plan", before: int, after: int) -> str:
    from lowroll.utils.memory import format_bytes

    return (
        f"{len(result.quantized):,} tensors quantized, {len(result.kept):,} kept. "
        f"{format_bytes(before)} before, {format_bytes(after)} after ({after / before:.0%})."
    )


def folded(name: str) -> str:
    """The name with a star for the number of each layer and expert."""
    return _INDEX.sub("*", name)


def _tensors(result: "Plan") -> list[dict[str, Any]]:
    """Every tensor on disk. Those that make up one tensor in memory share its bytes by size."""
    from lowroll.formats.scheme import full_name

    tensors: dict[str, dict[str, Any]] = {}
    for entry in result.entries:
        before, after = entry.bytes_before, entry.bytes_after
        whole = max(1, sum(prod(piece.shape) for piece in entry.pieces))
        for piece in entry.pieces:
            # A tensor that loading splits comes up once for each of its entries.
            tensor = tensors.setdefault(
                piece.name,
                {
                    "name": piece.name,
                    "name_in_memory": entry.name,
                    "shape": piece.shape,
                    "quantized": entry.scheme is not None,
                    "format": full_name(entry.scheme),
                    "reason": entry.reason,
                    "bytes_before": 0,
                    "bytes_after": 0,
                },
            )
            tensor["bytes_before"] += before * prod(piece.shape) // whole
            tensor["bytes_after"] += after * prod(piece.shape) // whole
    return list(tensors.values())
