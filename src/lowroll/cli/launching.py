"""The part of `lowroll plan --target` that says how to start the server."""

import json
import shlex
import warnings
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowroll.cli import terminal
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.compat.launch import Deployment
    from lowroll.planning import Plan, Precision

_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


def plan_to_launch(model: str, precision: "Precision", deployment: "Deployment") -> "Plan":
    """Plan for a deployment. A server's experts stay whole if they do not split over its ranks."""
    from lowroll.compat import checked_plan
    from lowroll.compat.shapes import SERVERS, ShapeError

    target = deployment.target
    plan = partial(checked_plan, model, precision, target, deployment.tp_size)
    try:
        return plan(deployment.expert_parallel)
    except ShapeError:
        if target in SERVERS:
            with suppress(ShapeError):
                return plan(expert_parallel=True)
        raise


def launch_document(
    model: str, plan: "Plan", deployment: "Deployment", convert_flags: list[str]
) -> dict[str, Any] | None:
    """Describe how to convert and serve a plan. Return None if no server is to, or can, load it.

    `convert_flags` are those that give `lowroll convert` the same plan.
    """
    from lowroll.compat.launch import launch_settings
    from lowroll.compat.shapes import SERVERS
    from lowroll.planning import Role

    quantizes_router = any(e.scheme and e.role is Role.ROUTER for e in plan.entries)
    if deployment.target not in SERVERS or quantizes_router:
        return None
    folder = f"{Path(model).name}-{plan.format}"
    try:
        settings = launch_settings(model, plan, deployment, folder)
    except LowrollError as error:
        warnings.warn(str(error), stacklevel=1)
        return None
    convert = ["lowroll", "convert", model, folder, *convert_flags]
    if any(entry.activations == "static" for entry in plan.entries):
        convert += ["--calibration", "PROMPTS"]
    return asdict(settings) | {"convert": convert if plan.quantized else None}


def precision_flags(format: str, activations: str | None, keep: list[str] | None) -> list[str]:
    """Write these settings as the flags of a command."""
    flags = ["--format", format]
    if activations:
        flags += ["--activations", activations]
    for pattern in keep or ():
        flags += ["--keep", pattern]
    return flags


def print_launch(document: dict[str, Any]) -> None:
    """Print what `launch_document` gave."""
    from lowroll.compat.launch import API_KEY
    from lowroll.compat.shapes import format_sizes
    from lowroll.planning.modules import fold_indices

    terminal.echo("\nTo serve it for RL:\n")
    for command in filter(None, (document["convert"], document["serve"])):
        words = (f'"{word}"' if word == API_KEY else shlex.quote(word) for word in command)
        terminal.echo(f"  {' '.join(words)}")
    terminal.echo()
    if config := document["quantization_config"]:
        brief = {key: "..." if key in _IGNORE_KEYS else value for key, value in config.items()}
        terminal.echo(f"Quantization config (whole with --json): {json.dumps(brief):.600}")
        kept = dict.fromkeys(map(fold_indices, document["kept"]))
        terminal.echo(f"Kept: {', '.join(kept)}")
    terminal.echo(f"Tensor-parallel sizes that work: {format_sizes(document['tensor_parallel'])}")
    if sizes := document["expert_parallel"]:
        terminal.echo(f"With experts whole on each rank: {format_sizes(sizes)}")
