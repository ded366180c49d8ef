"""`lowroll train`."""

import json
import os
import warnings
from pathlib import Path
from typing import Annotated

from rich.progress import Progress
from typer import Argument, Option

from lowroll.cli import options, terminal

FORMAT_VERSION = 1
_SHOWN = {
    "critic/score/mean": "reward {:.3f}",
    "response_length/mean": "length {:.1f}",
    "rollout_corr/k3_kl": "mismatch KL {:.3g}",
    "actor/grad_norm": "gradient {:.3g}",
    "timing_s/step": "{:.1f} s",
    "val-core/": "held out {:.3f}",
}


def train(
    file: Annotated[Path, Argument(metavar="CONFIG.toml", help="See docs/training.md.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as optimizer.lr=1e-5.")
    ] = None,
    format: Annotated[str | None, Option("--format", help="The same as rollout.format=.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. By default, runs/CONFIG.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster, or on a `local` one.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Train with GRPO on low-precision rollouts. The same command resumes a run."""
    from lowroll.offpolicy.metrics import as_json as as_json_values
    from lowroll.train import loop, on_ray, plots, records, settings

    flags = (("rollout.format", format), ("out", out), ("cluster.ray", ray))
    quoted = [
        f"{key}={json.dumps(str(v), ensure_ascii=False)}" for key, v in flags if v is not None
    ]
    config = settings.read_config(file, [*(overrides or ()), *quoted])
    run = on_ray.train if config.cluster.ray else loop.train
    if os.environ.get("WORLD_SIZE") and os.environ.get("RANK", "0") != "0":  # the first reports
        bars = terminal.progress_bars()
        bars.console.quiet = True
        warnings.simplefilter("ignore")
        run(config, _Display(bars, config.steps))
        return
    with terminal.progress_bars() as bars:
        last = run(config, _Display(bars, config.steps))
    folder = Path(config.out).expanduser()
    plots.plot([folder], folder / "plot.png")
    if as_json:
        document = {"out": str(folder), "metrics": as_json_values(last)}
        terminal.say_json({"format_version": FORMAT_VERSION, **document})
    else:
        terminal.say(f"Trained for {last[records.STEP]} steps. The run is in {folder}.")


class _Display:
    """A bar for the run, one for the work in hand, and a line for each step."""

    def __init__(self, bars: Progress, steps: int) -> None:
        self._bars, self._run = bars, bars.add_task("Training", total=steps)
        self._work = bars.add_task("", total=None)

    def begin(self, activity: str, total: int | None = None) -> None:
        self._bars.reset(self._work, description=activity, total=total or 1)

    def advance(self, amount: int) -> None:
        self._bars.advance(self._work, amount)

    def report(self, metrics: dict[str, float]) -> None:
        step = int(metrics["training/global_step"])
        self._bars.update(self._run, completed=step)
        words = [
            pattern.format(value)
            for prefix, pattern in _SHOWN.items()
            for name, value in metrics.items()
            if name.startswith(prefix)
        ]
        self._bars.console.print(f"Step {step}: {', '.join(words)}")
