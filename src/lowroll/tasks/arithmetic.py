"""Sums such as `23+48=`: a task that needs no data, and that a small model can learn."""

import random
import re

_NUMBER = re.compile(r"\s*([0-9]+)")
_MOST_PROBLEMS = 100_000


def problems(largest: int) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Prompts with their answers, for terms from 0 to `largest`: to train on, and held out."""
    count = (largest + 1) ** 2
    drawn = random.Random(0).sample(range(count), min(count, _MOST_PROBLEMS))
    every = [(f"{a}+{b}=", str(a + b)) for a, b in (divmod(n, largest + 1) for n in drawn)]
    return every[len(every) // 5 :], every[: len(every) // 5]


def is_right(text: str, answer: str) -> bool:
    """Whether the text begins with that number."""
    found = _NUMBER.match(text)
    return bool(found and found[1] == answer)
