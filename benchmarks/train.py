"""A full-parameter GRPO step on Granite and GSM8K: exact mode beside the stock model with TIS.

python benchmarks/train.py GSM8K [STEPS]

GSM8K is a folder with train.jsonl and test.jsonl. Each mode is one process that runs
examples/gsm8k.toml with 2 prompts a step. Their first steps have the same rollouts. The peak is the
process's resident memory, with loading and a checkpoint.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from harness import GRANITE, TOY, Quiet, measure_apart, report, show, toy_folder

EXAMPLE = Path(__file__).parents[1] / "examples/gsm8k.toml"
PHASES = {"gen": "Sample", "update_actor": "Update", "update_weights": "Sync", "step": "Step"}


def measure(handling: str, data: str, steps: str) -> None:
    from lowroll.train import loop, records, settings

    with tempfile.TemporaryDirectory() as out:
        overrides = [f"mismatch.handling={handling}", f"task.data='{data}'", f"out={out}"]
        overrides += [f"steps={steps}", "rollout.prompts=2", "eval.every=0"]
        overrides += [f"model='{GRANITE}'", "rollout.n=2", "rollout.max_tokens=4"] if TOY else []
        loop.train(settings.read_config(EXAMPLE, overrides), Quiet())
        rows = records.read_metrics(Path(out))
    means = {name: fmean(row[name] for row in rows) for name in rows[0]}
    report(**means)


def main(data: str, steps: str = "2") -> None:
    results = {each: measure_apart("--measure", each, data, steps) for each in ("tis", "exact")}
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
    else:
        main(*[str(toy_folder()), "1"] if TOY else sys.argv[1:])
