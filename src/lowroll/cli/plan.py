"""`lowroll plan`."""

import re
from math import prod
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lowroll.cli import options, terminal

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
    every: Annotated[bool, Option("--all", help="Give each layer and expert a row.")] = False,
    as_json: options.Json = False,
) -> None:
    """List which tensors are quantized or kept, and why. Needs only the model's config.json."""
    from lowroll import planning
    from lowroll.memory import readable

    result = planning.plan(
        model,
        format,
        activations=activations,
        keep=keep,
        quantize_router=quantize_router,
        target=target,
        tensor_parallel=tensor_parallel,
    )
    tensors = _tensors(result)
    before, after = result.bytes_before, result.bytes_after
    if as_json:
        header = {"format_version": FORMAT_VERSION, "model": model, "format": result.format}
        terminal.say_json(
            {**header, "bytes_before": before, "bytes_after": after, "tensors": tensors}
        )
        return

    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for tensor in tensors:
        name = tensor["name"] if every else folded(tensor["name"])
        decision = f"{result.format if tensor['quantized'] else 'kept'}: {tensor['reason']}"
        groups.setdefault((name, "×".join(map(str, tensor["shape"])), decision), []).append(tensor)
    rows = [["tensor", "count", "shape", "before", "after", "decision"]]
    for (name, shape, decision), alike in groups.items():
        sizes = (readable(sum(t[key] for t in alike)) for key in ("bytes_before", "bytes_after"))
        label = name if len(alike) > 1 else alike[0]["name"]
        rows.append([label, str(len(alike)), shape, *sizes, decision])
    terminal.say_table(rows, numeric=(1, 2, 3, 4))
    terminal.say(
        f"\n{len(result.quantized):,} tensors quantized, {len(result.kept):,} kept. "
        f"{readable(before)} before, {readable(after)} after ({after / before:.0%})."
    )


def folded(name: str) -> str:
    """The name with a star for the number of each layer and expert."""
    return _INDEX.sub("*", name)


def _tensors(result: "Plan") -> list[dict[str, Any]]:
    """Every tensor on disk. Those that make up one tensor in memory share its bytes by size."""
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
                    "reason": entry.reason,
                    "bytes_before": 0,
                    "bytes_after": 0,
                },
            )
            tensor["bytes_before"] += before * prod(piece.shape) // whole
            tensor["bytes_after"] += after * prod(piece.shape) // whole
    return list(tensors.values())
