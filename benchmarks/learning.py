"""When does the mismatch hurt, and what cures it? GRPO in ten arms, with five seeds each.

python benchmarks/learning.py FOLDER           # the experiment
python benchmarks/learning.py FOLDER --pilot   # the choice of learning rates, on other seeds

chains.py has the task, and learning.toml the settings. Each core takes one run at a time. The runs
and their plot go to FOLDER, and the same command resumes.
"""

import json
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import torch

import lowroll
from lowroll.train import config_loader, loop, run_folder
from lowroll.train.config import Config
from lowroll.utils import runs

import chains
import chains_model
import learning_report
from harness import TOY, SilentLogger

NVFP4 = "rollout.format=nvfp4 rollout.activations=dynamic"
LORA = 'lora.rank=8 lora.merge=false lora.targets=["self_attn","experts"]'
ARMS = {
    "BF16": "rollout.format=bf16",
    "FP8, router quantized": "rollout.format=fp8_block rollout.quantize_router=true",
    "FP8": "rollout.format=fp8_block",
    "FP8, TIS": "rollout.format=fp8_block mismatch.handling=tis",
    "NVFP4": NVFP4,
    "NVFP4, TIS": f"{NVFP4} mismatch.handling=tis",
    "NVFP4, replay": f"{NVFP4} mismatch.handling=replay",
    "NVFP4, score centering": f"{NVFP4} mismatch.handling=score_centering",
    "NVFP4, exact": f"{NVFP4} mismatch.handling=exact",
    "NVFP4, LoRA": f"{NVFP4} {LORA} optimizer.lr=1e-3",
}
PILOTS = {
    f"{name}, {lr}": f"rollout.format=bf16 {settings} optimizer.lr={lr}"
    for name, settings in (("BF16", ""), ("BF16 LoRA", LORA))
    for lr in ("2e-4", "5e-4", "1e-3")
}
SEEDS, PILOT_SEEDS = ((0, 1) if TOY else (0, 1, 2, 3, 4)), (100, 101)
PROMPTS = 4 if TOY else 2048  # to train on, and as many more to hold out
SIZES = "steps=1 rollout.prompts=2 rollout.n=2 rollout.max_tokens=8" if TOY else ""


def configure(folder: Path, name: str, settings: str, seed: int) -> Config:
    """Make the settings of one run."""
    paths = {
        "model": folder / "model",
        "out": folder / "-".join([*name.lower().replace(",", "").split(), str(seed)]),
        "task.prompts": folder / "train.jsonl",
        "task.eval_prompts": folder / "held_out.jsonl",
        "task.reward": f"{chains.__file__}:reward",
    }
    overrides = f"seed={seed} mismatch.handling=none {settings} {SIZES}".split()
    overrides += [f"{key}={value}" for key, value in paths.items()]
    return config_loader.load_config(Path(__file__).with_suffix(".toml"), overrides)


def held_out_reward(engine: lowroll.Engine, config: Config) -> float:
    """Sample once for every held-out prompt. The run itself evaluates on only a few of them."""
    lines = Path(config.task.eval_prompts).read_text().splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines]
    rollouts = engine.generate(prompts, max_tokens=config.rollout.max_tokens, seed=config.seed)
    return fmean(map(chains.reward, prompts, (rollout.text for rollout in rollouts)))


def run(config: Config) -> learning_report.Result:
    """Train, and evaluate the result in BF16 and in its rollout format, unless that is done."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "At step .* The mismatch may harm training")
    out = Path(config.out)
    loop.run_training(config, SilentLogger())
    checkpoint = runs.latest(out)
    if not (evaluated := out / f"{checkpoint.name}.json").exists():
        weights = {"model": checkpoint}
        if config.lora.rank:
            weights = {"model": config.model, "adapter": checkpoint}
        rewards = [
            held_out_reward(lowroll.Engine(**weights, **precision), config)
            for precision in ({"format": "bf16"}, config.rollout.engine_keywords)
        ]
        (draft := evaluated.with_suffix(".tmp")).write_text(json.dumps(rewards))
        draft.replace(evaluated)
    print("finished", out, file=sys.stderr)
    return learning_report.Result(run_folder.read_metrics(out), *json.loads(evaluated.read_text()))


def main(folder: Path, is_pilot: bool) -> None:
    torch.set_num_threads(1)
    if not (folder / "model").exists():
        folder.mkdir(parents=True, exist_ok=True)
        chains.write_prompts(folder, PROMPTS)
        chains_model.teach(folder / "draft", target=0 if TOY else 0.3)
        (folder / "draft").rename(folder / "model")
    arms, seeds = (PILOTS, PILOT_SEEDS) if is_pilot else (ARMS, SEEDS)
    configs = [configure(folder, *arm, seed) for seed in seeds for arm in arms.items()]
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        results = list((map if TOY else pool.map)(run, configs))
    by_arm = {name: results[index :: len(arms)] for index, name in enumerate(arms)}
    learning_report.plot(by_arm, folder / ("pilot.png" if is_pilot else "learning.png"))
    learning_report.show_tables(by_arm)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--pilot" in sys.argv)
