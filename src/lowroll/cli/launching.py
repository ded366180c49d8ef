"""What `lowroll plan --target` says about starting that server."""

import json
import shlex
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowroll.cli import terminal
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.planning import Plan


@dataclass(frozen=True)
class Ways:
    """A plan, and how `convert` can be told it: by its `file`, or by the same options."""

    model: str
    plan: "Plan"
    file: Path | None
    format: str
    activations: str | None
    keep: list[str] | None

    def launch(self, target: str | None, ranks: int) -> dict[str, Any] | None:
        from lowroll.compat.launch import launch
        from lowroll.compat.shapes import SERVERS
        from lowroll.planning import Role

        if target not in SERVERS or any(
            e.scheme and e.role is Role.ROUTER for e in self.plan.entries
        ):
            return None
        folder = f"{Path(self.model).name}-{self.plan.format}"
        try:
            found = launch(self.model, self.plan, target, ranks, folder)
        except LowrollError as error:
            warnings.warn(str(error), stacklevel=1)
            return None
        convert = [
            "lowroll",
            "convert",
            self.model,
            folder,
            "--format",
            str(self.file or self.format),
        ]
        if not self.file:
            convert += ["--activations", self.activations] if self.activations else []
            convert += [word for pattern in self.keep or () for word in ("--keep", pattern)]
        if any(entry.activations == "static" for entry in self.plan.entries):
            convert += ["--calibration", "PROMPTS"]
        return found.document() | {"convert": convert if self.plan.quantized else None}


def say(launch: dict[str, Any], folded: Callable[[str], str]) -> None:
    from lowroll.compat.launch import KEY
    from lowroll.compat.shapes import counts

    terminal.say("\nTo serve it for RL:\n")
    for command in filter(None, (launch["convert"], launch["serve"])):
        words = (f'"{word}"' if word == KEY else shlex.quote(word) for word in command)
        terminal.say(f"  {' '.join(words)}")
    terminal.say()
    if declared := launch["quantization_config"]:
        lists = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
        brief = {key: "..." if key in lists else value for key, value in declared.items()}
        terminal.say(f"Quantization config (whole with --json): {json.dumps(brief):.600}")
        terminal.say(f"Kept: {', '.join(dict.fromkeys(map(folded, launch['kept'])))}")
    terminal.say(f"Tensor-parallel sizes that work: {counts(launch['tensor_parallel'])}")
    if launch["expert_parallel"]:
        terminal.say(f"With experts whole on each rank: {counts(launch['expert_parallel'])}")
