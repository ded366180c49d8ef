"""Does GRPO learn as well from low-precision rollouts? Six settings, three seeds each.

python benchmarks/learning.py FOLDER

The model is examples/tiny_adder.py's and the settings examples/tiny_adder.toml's, on one thread.
The runs and their plot go to FOLDER, and the same command resumes.
"""

import runpy
import sys
from pathlib import Path
from statistics import fmean, stdev

import torch

from lowroll.train import config_loader, loop, plots, run_folder

from harness import TOY, SilentLogger, show

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = (0, 1) if TOY else (0, 1, 2)
SIZES = ("steps=1", "rollout.prompts=2", "eval.limit=2") if TOY else ()
SETTINGS = {
    "BF16": ("bf16", "none", "false"),
    "FP8, router quantized": ("fp8_block", "none", "true"),
    "FP8": ("fp8_block", "none", "false"),
    "FP8, TIS": ("fp8_block", "tis", "false"),
    "NVFP4, TIS": ("nvfp4", "tis", "false"),
    "NVFP4, exact": ("nvfp4", "exact", "false"),
}
KEYS = ("rollout.format", "mismatch.handling", "rollout.quantize_router")
HELD_OUT = "val-core/arithmetic/reward/mean@8"


def summary(name: str, runs: list[Path]) -> list[str]:
    """Make the table's row for one setting, from the runs of its seeds."""
    histories = [run_folder.read_metrics(run) for run in runs]
    columns = (
        [rows[0][HELD_OUT] for rows in histories],
        [rows[-1][HELD_OUT] for rows in histories],
        [fmean(row["critic/score/mean"] for row in rows[1:][-10:]) for rows in histories],
    )
    kl = fmean(row["rollout_corr/k3_kl"] for rows in histories for row in rows[1:])
    return [name, *(f"{fmean(x):.3f} ± {stdev(x):.3f}" for x in columns), f"{kl:.2g}"]


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    if not (model := folder / "adder").exists():
        teach = runpy.run_path(str(EXAMPLES / "tiny_adder.py"))["teach"]
        if TOY:
            teach(str(model), 0.001)
        else:
            teach(str(model))
    runs = {
        name: [folder / "-".join((*values, str(seed))) for seed in SEEDS]
        for name, values in SETTINGS.items()
    }
    for name, values in SETTINGS.items():
        for seed, out in zip(SEEDS, runs[name], strict=True):
            overrides = [f"{key}={value}" for key, value in zip(KEYS, values, strict=True)]
            overrides += [f"model={model}", f"out={out}", f"seed={seed}", *SIZES]
            print("running", out, file=sys.stderr)
            config = config_loader.load_config(EXAMPLES / "tiny_adder.toml", overrides)
            loop.run_training(config, SilentLogger())
    plots.plot([run for folders in runs.values() for run in folders], folder / "learning.png")
    header = ["Rollouts", "Held out, first", "Held out, last", "Last 10 steps", "Mismatch KL"]
    show(header, *(summary(name, folders) for name, folders in runs.items()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
