"""The command `lowroll train`."""

import json
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.progress import Progress
from typer import Argument, Option

from lowroll.cli import options, terminal
from lowroll.cli.devices import note_idle_gpu
from lowroll.errors import LowrollError

if TYPE_CHECKING:
    from lowroll.train.config import Config

FORMAT_VERSION = 1
_METRIC_FORMATS = {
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
    device: Annotated[str | None, Option(help=options.DEVICES)] = None,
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
    from lowroll.train import config_loader, loop, plots, run_folder
    from lowroll.train.ray.driver import train_on_ray

    flags = {"rollout.format": format, "out": out, "cluster.ray": ray, "device": device}
    for key, value in flags.items():
        if value is not None:
            overrides.append(f"{key}={json.dumps(str(value), ensure_ascii=False)}")
    config = config_loader.load_config(Path(file) if file else None, overrides)
    run = train_on_ray if config.cluster.ray else loop.run_training
    bars = terminal.progress_bars()
    if os.environ.get("WORLD_SIZE") and os.environ.get("RANK", "0") != "0":  # only rank 0 reports
        bars.console.quiet = True
        warnings.simplefilter("ignore")
        run(config, _TerminalLogger(bars, config))
        return
    if "device" not in config.model_fields_set:
        note_idle_gpu()
    folder = Path(config.out).expanduser()
    try:
        with bars:
            metrics = run(config, _TerminalLogger(bars, config))
    except KeyboardInterrupt:
        terminal.echo_err(f"Interrupted. {_resume_hint(folder)}")
        raise
    plots.plot([folder], folder / run_folder.PLOT)
    if as_json:
        document = {"out": str(folder), "metrics": as_json_values(metrics)}
        terminal.echo_json({"format_version": FORMAT_VERSION, **document})
    else:
        steps = metrics[run_folder.STEP]
        terminal.echo(f"Trained for {steps} step{'s' * (steps != 1)}. The run is in {folder}.")


def _resume_hint(folder: Path) -> str:
    """Say what an interrupted run has kept, and what the same command would do now."""
    from lowroll.train import run_folder
    from lowroll.utils import runs

    rows = run_folder.read_metrics(folder)
    recorded = int(rows[-1][run_folder.STEP]) if rows else 0
    if latest := runs.latest(folder):
        return (
            f"The checkpoint {latest} is kept, and the metrics up to step {recorded}. The same "
            f"command resumes after step {runs.step_of(latest)}."
        )
    metrics = f" The metrics up to step {recorded} are kept in {folder}." if recorded else ""
    return (
        f"No checkpoint was written yet, so the same command starts again.{metrics} "
        "checkpoint.every sets how often one is."
    )


class _TerminalLogger:
    """A `RunLogger` with a bar for the run, a bar for the present stage and a line a step."""

    def __init__(self, bars: Progress, config: "Config") -> None:
        self._bars = bars
        self._run_bar = bars.add_task("Training", total=config.steps)
        self._stage_bar = bars.add_task("", total=None)
        reward = f"{config.task.name or 'prompts'}/reward"
        self._formats = _METRIC_FORMATS | {
            f"val-core/{reward}/mean@{config.eval.n}": "held out {:.3f}",
            f"val-aux/{reward}/stderr@{config.eval.n}": "standard error {:.3f}",
        }

    def begin(self, stage: str, total: int | None = None) -> None:
        self._bars.reset(self._stage_bar, description=stage, total=total or 1)

    def advance(self, amount: int = 1) -> None:
        self._bars.advance(self._stage_bar, amount)

    def log_metrics(self, metrics: dict[str, float]) -> None:
        step = int(metrics["training/global_step"])
        self._bars.update(self._run_bar, completed=step)
        parts = [form.format(metrics[key]) for key, form in self._formats.items() if key in metrics]
        self.log_message(f"Step {step}: {', '.join(parts)}")

    def log_message(self, text: str) -> None:
        self._bars.console.print(terminal.sanitize(text), soft_wrap=True)
