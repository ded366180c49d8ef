"""`lowroll train`."""

import json
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.progress import Progress
from typer import Argument, Option

from lowroll.cli import options, terminal
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.train.config import Config

FORMAT_VERSION = 1
_SHOWN = {
    "critic/score/mean": "reward {:.3f}",
    "response_length/mean": "length {:.1f}",
    "rollout_corr/k3_kl": "mismatch KL {:.3g}",
    "actor/grad_norm": "gradient {:.3g}",
    "timing_s/step": "{:.1f} s",
}


def train(
    file: Annotated[
        str | None, Argument(metavar="[CONFIG.toml]", help="The settings, as listed below.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="More settings, such as steps=20."),
    ] = None,
    format: Annotated[
        str | None, Option("--format", help=f"{options.FORMATS}, bf16 or a plan's .json.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run's folder. By default, runs/CONFIG.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster, or on a `local` one.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Train with GRPO on low-precision rollouts. The same command resumes a run."""
    overrides = list(overrides or ())
    if file is None:
        raise LowrollError(
            "Give a TOML file or settings, as in: lowroll train model=NAME task.name=gsm8k"
        )
    if "=" in file and not os.path.exists(file):  # noqa: PTH110 (Path's raises on long names)
        overrides.insert(0, file)
        file = None
    from lowroll.offpolicy.metrics import as_json as as_json_values
    from lowroll.train import loop, plots, records, settings
    from lowroll.train.ray import driver

    flags = (("rollout.format", format), ("out", out), ("cluster.ray", ray))
    quoted = [
        f"{key}={json.dumps(str(v), ensure_ascii=False)}" for key, v in flags if v is not None
    ]
    config = settings.read_config(Path(file) if file else None, [*overrides, *quoted])
    run = driver.train if config.cluster.ray else loop.train
    if os.environ.get("WORLD_SIZE") and os.environ.get("RANK", "0") != "0":  # the first reports
        bars = terminal.progress_bars()
        bars.console.quiet = True
        warnings.simplefilter("ignore")
        run(config, _Display(bars, config))
        return
    folder = Path(config.out).expanduser()
    try:
        with terminal.progress_bars() as bars:
            last = run(config, _Display(bars, config))
    except KeyboardInterrupt:
        terminal.tell(f"Interrupted. {_what_is_kept(folder)}")
        raise
    plots.plot([folder], folder / records.PLOT)
    if as_json:
        document = {"out": str(folder), "metrics": as_json_values(last)}
        terminal.say_json({"format_version": FORMAT_VERSION, **document})
    else:
        terminal.say(f"Trained for {last[records.STEP]} steps. The run is in {folder}.")


def _what_is_kept(folder: Path) -> str:
    from lowroll.train import checkpoints, records

    rows = records.read_metrics(folder)
    recorded = int(rows[-1][records.STEP]) if rows else 0
    if latest := checkpoints.Checkpoints(folder, 1).latest:
        return (
            f"The checkpoint {latest} is kept, and the metrics up to step {recorded}. The same "
            f"command resumes after step {checkpoints.step_of(latest)}."
        )
    metrics = f" The metrics up to step {recorded} are kept in {folder}." if recorded else ""
    return (
        f"No checkpoint was written yet, so the same command starts again.{metrics} "
        "checkpoint.every sets how often one is."
    )


class _Display:
    """A bar for the run, one for the work in hand, and a line for each step."""

    def __init__(self, bars: Progress, config: "Config") -> None:
        self._bars, self._run = bars, bars.add_task("Training", total=config.steps)
        held_out = f"val-core/{config.task.name or 'prompts'}/reward/mean@{config.eval.n}"
        self._shown = _SHOWN | {held_out: "held out {:.3f}"}
        self._work = bars.add_task("", total=None)

    def begin(self, activity: str, total: int | None = None) -> None:
        self._bars.reset(self._work, description=activity, total=total or 1)

    def advance(self, amount: int) -> None:
        self._bars.advance(self._work, amount)

    def report(self, metrics: dict[str, float]) -> None:
        step = int(metrics["training/global_step"])
        self._bars.update(self._run, completed=step)
        words = [form.format(metrics[key]) for key, form in self._shown.items() if key in metrics]
        self.tell(f"Step {step}: {', '.join(words)}")

    def tell(self, text: str) -> None:
        self._bars.console.print(terminal.inert(text), soft_wrap=True)
