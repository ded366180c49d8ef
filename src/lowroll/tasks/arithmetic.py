"""Sums such as `23+48=`: a task that needs no data, and that a small model can learn."""

import random
import re

_NUMBER = re.compile(r"\s*([0-9]+)")
_MAX_PROBLEMS = 100_000


def problems(largest: int) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return the train and test splits of (prompt, answer), for terms from 0 to `largest`."""
    count = (largest + 1) ** 2
    drawn = random.Random(0).sample(range(count), min(count, _MAX_PROBLEMS))
    terms = (divmod(index, largest + 1) for index in drawn)
    sums = [(f"{a}+{b}=", str(a + b)) for a, b in terms]
    num_test = len(sums) // 5
    return sums[num_test:], sums[:num_test]


def is_right(text: str, answer: str) -> bool:
    """Tell whether the text begins with the answer's number."""
    found = _NUMBER.match(text)
    return bool(found and found[1] == answer)
