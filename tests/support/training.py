"""The reward functions and helpers that the tests of `lowroll train` share."""

import json
from pathlib import Path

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
