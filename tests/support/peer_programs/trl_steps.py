"""Run two steps of real TRL in several settings, and print each one's log.

python trl_steps.py MODEL
"""

import json
import sys
from dataclasses import replace

import trl
from datasets import Dataset
from peft import LoraConfig

import lowroll
from lowroll.integrations.trl import GRPOTrainer


class Shifted(lowroll.Engine):
    """An engine that reports every logprob 1 too high."""

    def generate(self, *arguments, **options):
        rollouts = super().generate(*arguments, **options)
        return [replace(rollout, logprobs=rollout.logprobs + 1) for rollout in rollouts]


def train(**options):
    """Take two steps, and return the log of each with the engine's final version."""
    args = trl.GRPOConfig(
        "out",
        use_cpu=True,
        bf16=False,
        max_steps=2,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=8,
        temperature=0.8,
        router_aux_loss_coef=0.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        model_init_kwargs={"dtype": "float32"},
    )
    trainer = GRPOTrainer(
        sys.argv[1],
        lambda completions, **_: [float(len(text.encode())) for text in completions],
        args,
        Dataset.from_dict({"prompt": ["a", "bc d", "efg", "hello there"]}),
        **options,
    )
    trainer.train()
    return [row | {"version": trainer.engine.version} for row in trainer.state.log_history[:2]]


results = {
    "plain": train(correction={}),
    "tis": train(),
    "shifted": train(engine=Shifted(sys.argv[1], "fp8_block")),
    "shifted, plain": train(engine=Shifted(sys.argv[1], "fp8_block"), correction={}),
    "exact": train(exact=True),
    "exact, LoRA": train(exact=True, peft_config=LoraConfig(target_modules=["q_proj", "o_proj"])),
}
print("RESULT", json.dumps(results))
