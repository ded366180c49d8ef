"""The task of the learning experiment: chains of letters under two rules.

A prompt is 6 random letters or digits, and its answer 100 more. By the first rule, a fixed random
table allows 8 of the 62 after each pair of those 1 and 3 places back. By the second, none follows
itself. Each one that breaks a rule halves the reward. So, as in real answers, most tokens are a
free choice, and yet every one matters.

The demonstrations keep only the first rule, which leaves the second to RL.
"""

import json
import string
from pathlib import Path

import numpy as np

LETTERS = string.ascii_letters + string.digits
PROMPT_LENGTH, ANSWER_LENGTH, LAG = 6, 100, 3
PREFERENCES = (0.2, 0.2, 0.15, 0.15, 0.1, 0.1, 0.05, 0.05)
"""How often the teacher takes each of the allowed letters."""
ALLOWED = np.random.default_rng(0).random((len(LETTERS),) * 3).argsort()[..., : len(PREFERENCES)]
"""The letters that may follow, by the letter `LAG` places back and the last one."""


def reward(prompt: str, text: str) -> float:
    """Halve the reward for each letter of the answer that breaks a rule."""
    ids = np.array([LETTERS.index(letter) for letter in prompt + text])
    places = np.arange(len(prompt), len(ids))
    earlier, last, letter = ids[places - LAG], ids[places - 1], ids[places]
    is_allowed = (ALLOWED[earlier, last] == letter[:, None]).any(1)
    return 0.5 ** int(np.sum(~is_allowed | (letter == last)))


def demonstrations(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw prompts with answers that keep the first rule, as ids [count, prompt and answer]."""
    ids = rng.integers(len(LETTERS), size=(count, PROMPT_LENGTH + ANSWER_LENGTH))
    choices = rng.choice(len(PREFERENCES), size=ids.shape, p=PREFERENCES)
    for place in range(PROMPT_LENGTH, ids.shape[1]):
        ids[:, place] = ALLOWED[ids[:, place - LAG], ids[:, place - 1], choices[:, place]]
    return ids


def write_prompts(folder: Path, count: int) -> None:
    """Write train.jsonl and held_out.jsonl, each with `count` prompts that end in their own way."""
    rng = np.random.default_rng(1)
    endings = rng.choice(len(LETTERS) ** LAG, (2, count), replace=False)
    for name, numbers in zip(("train", "held_out"), endings, strict=True):
        beginnings = rng.integers(len(LETTERS), size=(count, PROMPT_LENGTH - LAG))
        ids = np.column_stack([beginnings, *np.unravel_index(numbers, (len(LETTERS),) * LAG)])
        rows = ({"prompt": "".join(LETTERS[i] for i in row)} for row in ids)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
