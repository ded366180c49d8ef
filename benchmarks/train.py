"""A full-parameter GRPO step on Granite and GSM8K: exact mode against transformers with TIS.

python benchmarks/train.py GSM8K [STEPS]

GSM8K is a folder with train.jsonl and test.jsonl. Each mode is one process that runs
examples/gsm8k_full.toml with 2 prompts a step. Their first steps have the same rollouts. The peak
is the process's resident memory, with loading and a checkpoint.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from harness import GRANITE, TOY, SilentLogger, measure_apart, report, show, toy_folder

EXAMPLE = Path(__file__).parents[1] / "examples/gsm8k_full.toml"
PHASES = {"gen": "Sample", "update_actor": "Update", "update_weights": "Sync", "step": "Step"}


def measure(handling: str, data: str, steps: str) -> None:
    from lowroll.train import config_loader, loop, run_folder

    with tempfile.TemporaryDirectory() as out:
        overrides = [f"mismatch.handling={handling}", f"task.data='{data}'", f"out={out}"]
        overrides += [f"steps={steps}", "rollout.prompts=2", "eval.every=0"]
        if TOY:
            overrides += [f"model='{GRANITE}'", "rollout.n=2", "rollout.max_tokens=4"]
        loop.run_training(config_loader.load_config(EXAMPLE, overrides), SilentLogger())
        rows = run_folder.read_metrics(Path(out))
    means = {name: fmean(row[name] for row in rows) for name in rows[0]}
    report(**means)


def main(data: str, steps: str = "2") -> None:
    results = {mode: measure_apart("--measure", mode, data, steps) for mode in ("tis", "exact")}
    show(
        ["Seconds", *PHASES.values(), "To TIS", "Mismatch KL", "Peak GiB"],
        *(
            [
                name,
                *(f"{result[f'timing_s/{phase}']:.1f}" for phase in PHASES),
                f"{result['timing_s/step'] / results['tis']['timing_s/step']:.2f}×",
                f"{result['rollout_corr/k3_kl']:.2g}",
                f"{result['peak']:.1f}",
            ]
            for name, result in results.items()
        ),
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    elif TOY:
        main(str(toy_folder()), steps="1")
    else:
        main(*sys.argv[1:])
