"""The reward functions and helpers that the tests of `lowroll train` share."""

import json
from pathlib import Path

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
