"""The reward functions and helpers that the tests of `lowroll train` share."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

REWARDS = """
def vowels(prompt, text, answer):
    return sum(map(text.count, "aeiou" + answer)) + len(text) % 2

def constant(prompt, text, answer):
    return 0.1

def raises(prompt, text, answer):
    return 1 / 0

def nan(prompt, text, answer):
    return float("nan")

def lone(text):
    return 0

def checksum(prompt, text, answer):
    return sum(text.encode()) % 101
"""


def read_lines(path):
    """Parse a JSON Lines file."""
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def checkpoint_tensors(run):
    """Load every tensor of a run's last checkpoint, with those of the optimizer."""
    last = max(Path(run).glob("checkpoints/step-*"))
    return {k: v for file in last.rglob("*.safetensors") for k, v in load_file(file).items()}


def untimed(rows):
    return [{k: v for k, v in row.items() if not k.startswith("timing_s")} for row in rows]


def first_gradient(train, *overrides):
    """Run one step, and return its gradient and metrics. Adam's first moment is a tenth of it."""
    out = f"gradient-{len(list(Path().glob('gradient-*')))}"
    rows = train("steps=1", "eval.every=0", "optimizer.dtype=float32", *overrides, out=out)
    means = [
        v.flatten() for k, v in sorted(checkpoint_tensors(out).items()) if k.startswith("mean.")
    ]
    return torch.cat(means) * 10, rows[-1]


def distance(a, b):
    return float((a - b).norm() / b.norm())
