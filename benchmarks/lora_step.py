"""A GRPO step with LoRA on Granite and GSM8K: `lowroll train` in NVFP4 against TRL with peft.

python benchmarks/lora_step.py GSM8K [--prompts 2] [--samples 8] [--tokens 64] [--steps 2]

GSM8K is a folder with train.jsonl and test.jsonl. Both train adapters of one rank on attention's
four projections, on the same prompts. Every sample has the same length, and the rewards are 0 and 1
in turn, so none lacks an advantage. TRL runs in each of `--trl`'s settings, and its fastest is the
baseline. Each row is a process, whose first step is not timed. The peak is its resident memory,
with loading, and for lowroll with a checkpoint.

`--qwen-shape` runs lowroll alone on all of Qwen3-30B-A3B, with random weights in NVFP4. That takes
18 GB in TMPDIR.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import fmean
from unittest import mock

from harness import (
    FAIR_MALLOC,
    GRANITE,
    TOY,
    SilentLogger,
    measure_apart,
    peers,
    report,
    show,
    toy_folder,
)

EXAMPLE = Path(__file__).parents[1] / "examples/gsm8k.toml"
QWEN_SHAPE = Path(__file__).with_name("qwen_shape.py")
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
TRL_SETTINGS = ["bfloat16", "float32", "bfloat16+checkpointing", "float32+checkpointing"]
ACTIVATIONS = {"none": "lowroll nvfp4", "int8": "lowroll nvfp4, INT8 inputs"}
PHASES = {"gen": "Sample", "update_actor": "Update"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", metavar="GSM8K", **({"nargs": "?", "default": str(toy_folder())} if TOY else {}))
    add("--prompts", type=int, default=2, help="prompts in a step")
    add("--samples", type=int, default=2 if TOY else 8, help="samples of each prompt")
    add("--tokens", type=int, default=3 if TOY else 64, help="tokens in each sample")
    add("--steps", type=int, default=1 if TOY else 2, help="timed steps, after the first")
    add("--rank", type=int, default=16)
    add("--activations", nargs="+", choices=ACTIVATIONS, default=[*ACTIVATIONS][: 1 if TOY else 2])
    add("--trl", nargs="*", choices=TRL_SETTINGS, default=TRL_SETTINGS[: 1 if TOY else 2])
    add("--trl-batch", type=int, default=2 if TOY else 8, help="samples in TRL's micro-batch")
    add("--qwen-shape", action="store_true")
    add("--model", default=GRANITE, help=argparse.SUPPRESS)
    add("--measure", help=argparse.SUPPRESS)
    add("--chats", help=argparse.SUPPRESS)
    return parser.parse_args()


def run_config(options: argparse.Namespace, *overrides: str):
    """Return the example's settings, at the benchmark's sizes."""
    from lowroll.train.config_loader import load_config

    settings = {
        "model": options.model,
        "task.data": options.data,
        "steps": options.steps + 1,
        "rollout.prompts": options.prompts,
        "rollout.n": options.samples,
        "rollout.max_tokens": options.tokens,
        "lora.rank": options.rank,
        "lora.targets": TARGETS,
        "eval.every": 0,
    }
    return load_config(
        EXAMPLE, [*(f"{k}={json.dumps(v)}" for k, v in settings.items()), *overrides]
    )


def measure_lowroll(options: argparse.Namespace) -> None:
    from lowroll import Engine
    from lowroll.tasks import gsm8k
    from lowroll.train import loop, models, run_folder

    class FixedLength(Engine):
        def generate(self, *arguments, **settings):
            return super().generate(*arguments, **settings, ignore_eos=True)

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(models, "Engine", FixedLength),
        mock.patch.object(gsm8k, "is_right", side_effect=cycle([False, True])),
    ):
        config = run_config(options, f"rollout.activations={options.measure}", f"out={out}")
        loop.run_training(config, SilentLogger())
        rows = run_folder.read_metrics(Path(out))[1:]
    assert all(row["train/useful_groups"] == 1 and row["actor/grad_norm"] > 0 for row in rows)
    samples = options.prompts * options.samples
    lengths = (row["prompt_length/mean"] + row["response_length/mean"] for row in rows)
    report(
        tokens=round(samples * sum(lengths)),
        **{name: fmean(row[f"timing_s/{name}"] for row in rows) for name in (*PHASES, "step")},
    )


def measure_trl(options: argparse.Namespace) -> None:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    ends, sampling = [], []

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments, **settings):
            ends.append(time.perf_counter())

    class Timed(trl.GRPOTrainer):
        def _generate(self, prompts):
            started = time.perf_counter()
            result = super()._generate(prompts)
            sampling.append(time.perf_counter() - started)
            return result

    def in_turn(completions, **_):
        return [float(index % 2) for index in range(len(completions))]

    config = json.loads(Path(options.chats).read_text())
    dtype, _, checkpointing = options.measure.partition("+")
    accumulation, left_over = divmod(options.prompts * options.samples, options.trl_batch)
    assert not left_over, "--trl-batch must divide a step's samples"
    with tempfile.TemporaryDirectory() as out:
        args = trl.GRPOConfig(
            out,
            use_cpu=True,
            model_init_kwargs={"dtype": dtype},
            bf16=dtype == "bfloat16",  # or else peft's fp32 adapters would compute in fp32
            gradient_checkpointing=bool(checkpointing),
            pad_to_multiple_of=None,  # which by default pads to 128 tokens, for cuDNN's sake
            per_device_train_batch_size=options.trl_batch,
            gradient_accumulation_steps=accumulation,
            num_generations=options.samples,
            max_completion_length=options.tokens,
            generation_kwargs={"min_new_tokens": options.tokens},
            max_steps=options.steps + 1,
            learning_rate=config["lr"],
            router_aux_loss_coef=0.0,
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        adapters = LoraConfig(r=options.rank, lora_alpha=config["alpha"], target_modules=TARGETS)
        dataset = Dataset.from_dict({"prompt": config["chats"]})
        trainer = Timed(GRANITE, in_turn, args, dataset, callbacks=[Clock()], peft_config=adapters)
        trainer.train()
    first, *rows = trainer.state.log_history[: options.steps + 1]
    assert all(row["frac_reward_zero_std"] == 0 and row["grad_norm"] > 0 for row in rows)
    step, gen = (ends[-1] - ends[0]) / options.steps, fmean(sampling[1:])
    tokens = round(rows[-1]["num_tokens"] - first["num_tokens"])
    report(tokens=tokens, gen=gen, update_actor=step - gen, step=step)


def write_chats(options: argparse.Namespace, path: Path) -> None:
    """Write the prompts that `lowroll train` will draw, in its order, and what else TRL copies."""
    from lowroll.train.task import open_task

    config = run_config(options)
    with open_task(config) as task:
        problems = task.draw(0, config.steps * options.prompts)
    chats = [[{"role": "user", "content": problem.row.prompt}] for problem in problems]
    document = {"chats": chats, "lr": config.optimizer.lr, "alpha": config.lora.alpha}
    path.write_text(json.dumps(document))


def trl_python() -> Path | None:
    """Install TRL and return its Python. The toy only imports a TRL that is there already."""
    if not TOY:
        return peers.TRL.install() / "bin/python"
    sys.path += map(str, peers.TRL.folder.glob("lib/*/site-packages"))
    return peers.TRL.python


def main(options: argparse.Namespace, *given: object) -> None:
    results = {
        ACTIVATIONS[each]: measure_apart(*given, "--measure", each, label=ACTIVATIONS[each])
        for each in options.activations
    }
    theirs = {}
    if options.trl and (python := trl_python()):
        with tempfile.TemporaryDirectory() as folder:
            write_chats(options, chats := Path(folder, "chats.json"))
            for each in options.trl:
                arguments = *given, "--measure", each, "--chats", chats
                label = f"TRL {each}"
                theirs[label] = measure_apart(*arguments, label=label, python=python, **FAIR_MALLOC)
    results = theirs | results
    tokens = {name: result["tokens"] for name, result in results.items()}
    assert len(set(tokens.values())) == 1, f"The work differs, in tokens: {tokens}"
    baseline = min((result["step"] for result in theirs.values()), default=None)
    show(
        ["Seconds", *PHASES.values(), "Step", "Speed to TRL's best", "Peak GiB"],
        *(
            [
                name,
                *(f"{result[phase]:.1f}" for phase in (*PHASES, "step")),
                f"{baseline / result['step']:.2f}×" if baseline else "",
                f"{result['peak']:.2f}",
            ]
            for name, result in results.items()
        ),
    )


if __name__ == "__main__":
    options = parse_options()
    if options.qwen_shape and not options.measure:
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "model")
            measure_apart(model, script=QWEN_SHAPE)  # whose memory is then free again
            options.trl, options.activations = [], options.activations[:1]
            main(options, *sys.argv[1:], "--model", model)
    elif not options.measure:
        main(options, *sys.argv[1:])
    elif options.measure in ACTIVATIONS:
        measure_lowroll(options)
    else:
        measure_trl(options)
