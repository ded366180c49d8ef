"""Run two steps of real TRL in several settings, and print each one's log.

python trl_steps.py MODEL QUANTIZED_MODEL TOOL_USER
"""

import json
import sys
from dataclasses import replace

import torch
import trl
from datasets import Dataset
from peft import LoraConfig

import lowroll
from lowroll.integrations.trl import GRPOTrainer

from chats import add

PROMPTS = ["a", "bc d", "efg", "hello there"]


class Shifted(lowroll.Engine):
    """An engine that reports every logprob 1 too high."""

    def generate(self, *arguments, **options):
        rollouts = super().generate(*arguments, **options)
        return [replace(rollout, logprobs=rollout.logprobs + 1) for rollout in rollouts]


class Counter:
    """An environment in TRL's convention, which owns a reward."""

    def reset(self, **row):
        self.total = 0
        return " Count."

    def add(self, a: int) -> int:
        """Add to the total.

        Args:
            a: a number.
        """
        self.total += a
        return self.total

    def get_reward(self):
        return float(self.total)


def length(completions, **_):
    return [float(len(str(each).encode())) for each in completions]


def build(model=sys.argv[1], out="out", settings=(), prompts=PROMPTS, **options):
    args = trl.GRPOConfig(
        out,
        use_cpu=True,
        bf16=False,
        max_steps=2,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        temperature=0.8,
        router_aux_loss_coef=0.0,
        logging_steps=1,
        report_to="none",
        model_init_kwargs={"dtype": "float32"} if isinstance(model, str) else None,
        **{"save_strategy": "no", "max_completion_length": 8, **dict(settings)},
    )
    return GRPOTrainer(model, length, args, Dataset.from_dict({"prompt": prompts}), **options)


def train(*arguments, resume=None, **options):
    """Take two steps, and return the log of each with the engine's final version."""
    trainer = build(*arguments, **options)
    trainer.train(resume)
    return [row | {"version": trainer.engine.version} for row in trainer.state.log_history[:2]]


def on_packed_weights(out, seed, resume=None):
    """Train a `lora_policy` on a quantized checkpoint, which transformers could not load."""
    engine = lowroll.Engine(sys.argv[2])
    torch.manual_seed(seed)
    policy = lowroll.lora_policy(engine, rank=4, targets=["q_proj", "experts"])
    settings = {"beta": 0.1, "save_strategy": "steps", "save_steps": 1}
    return train(policy, out, settings, engine=engine, resume=resume)


def with_tools(model=sys.argv[3], **options):
    """Train on chats. A later turn's prompt leaves less room than `max_completion_length`."""
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    settings = {"max_completion_length": 72, "top_k": 20}
    return train(model, settings=settings, prompts=chats, **options)


def refusal(*arguments, **options):
    try:
        build(*arguments, **options)
    except lowroll.LowrollError as error:
        return str(error)


own = lowroll.Engine(sys.argv[2])
adapters = lowroll.lora_policy(own)
refusals = [
    refusal(adapters),
    refusal(adapters, engine=own, peft_config=LoraConfig()),
    refusal(adapters, settings={"top_entropy_quantile": 0.5}, engine=own),
]
tool_user = lowroll.Engine(sys.argv[3], "int8_channel")
results = {
    "tools": with_tools(tools=[add], exact=True),
    "environment": with_tools(
        lowroll.lora_policy(tool_user, rank=4), engine=tool_user, environment_factory=Counter
    ),
    "packed": on_packed_weights("whole", seed=0),
    "packed, resumed": on_packed_weights("resumed", seed=1, resume="whole/checkpoint-1"),
    "packed, another engine": train(adapters, engine=lowroll.Engine(sys.argv[1], "int8_channel")),
    "plain": train(correction={}),
    "tis": train(),
    "shifted": train(engine=Shifted(sys.argv[1], "fp8_block")),
    "shifted, plain": train(engine=Shifted(sys.argv[1], "fp8_block"), correction={}),
    "exact": train(exact=True),
    "exact, LoRA": train(exact=True, peft_config=LoraConfig(target_modules=["q_proj", "o_proj"])),
}
print("RESULT", json.dumps([results, refusals]))
