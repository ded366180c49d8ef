"""GSM8K, prompted and scored as lm-eval 0.4.13's task `gsm8k` does."""

import random
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download

from lowroll.errors import LowrollError, short_message
from lowroll.tasks.readers.prompts import read_rows

DATASET = "openai/gsm8k"
SHOTS = 5
STOPS = ("Question:", "</s>", "<|im_end|>")
FILTERS = ("flexible", "strict")
_SHOT_SEED = 1234
_STRICT = re.compile(r"#### (-?[0-9.,]+)")
_NUMBER_LIKE = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")
_NUMBER = re.compile(r"(?:(?<![0-9])-)?\$?(?:[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?|(?<![.\w])\.[0-9]+)")
_SUFFIXES = (".jsonl", ".parquet", ".json", ".csv", ".tsv")


@dataclass(frozen=True)
class Example:
    """A question and its worked solution, which ends in `#### N`."""

    question: str
    answer: str


def load(split: str, folder: Path | None) -> list[Example]:
    """Load a split from the Hub, or from the file in `folder` that is named after it."""
    path = _download(split) if folder is None else _find_file(split, folder.expanduser())
    questions = [row.prompt for row in read_rows(path, "question")]
    # Solutions are checked as prompts are, since a few-shot prompt holds them.
    answers = [row.prompt for row in read_rows(path, "answer")]
    problems = []
    for number, (question, answer) in enumerate(zip(questions, answers, strict=True), start=1):
        if not (isinstance(question, str) and isinstance(answer, str) and "#### " in answer):
            raise LowrollError(
                f"{path}: problem {number} needs text, and an answer that ends in '#### N'."
            )
        problems.append(Example(question, answer))
    return problems


def _download(split: str) -> Path:
    name = f"main/{split}-00000-of-00001.parquet"
    try:
        return Path(hf_hub_download(DATASET, name, repo_type="dataset"))
    except (hub.HTTPError, hub.EntryNotFoundError, OSError) as error:  # type: ignore[attr-defined]
        raise LowrollError(
            f"Cannot download {DATASET} ({short_message(error)}). --data names a folder with "
            "train.jsonl and test.jsonl."
        ) from error


def _find_file(split: str, folder: Path) -> Path:
    names = [split + suffix for suffix in _SUFFIXES] + [f"{split}-00000-of-00001.parquet"]
    for path in (parent / name for parent in (folder, folder / "main") for name in names):
        if path.is_file():
            return path
    raise LowrollError(
        f"Found no {split}.jsonl in {folder}, nor the same as {', '.join(_SUFFIXES[1:])}."
    )


def few_shot_prompts(problems: list[Example], train: list[Example], fixed_shots: bool) -> list[str]:
    """Build 5-shot prompts. The shots are the first five of `train`, or drawn anew for each."""
    if len(train) < SHOTS:
        raise LowrollError(
            f"The examples need {SHOTS} training problems, and there are {len(train)}."
        )
    rng = random.Random(_SHOT_SEED)
    texts = []
    for problem in problems:
        shots = train[:SHOTS] if fixed_shots else rng.sample(train, SHOTS)
        solved = (f"Question: {shot.question}\nAnswer: {shot.answer}\n\n" for shot in shots)
        texts.append(f"{''.join(solved)}Question: {problem.question}\nAnswer:")
    return texts


def final_number(answer: str) -> str:
    """Return the N of a solution's `#### N`, without commas or a dollar sign."""
    return answer.replace(",", "").replace("$", "").rpartition("#### ")[2].removesuffix(".")


def score(text: str, answer: str) -> dict[str, bool]:
    """Score a completion by each of lm-eval's `FILTERS`, to which 18.0 is not 18.

    The flexible one takes the last thing like a number, and the strict one the first `#### N`.
    """
    expected = final_number(answer)
    numbers = _NUMBER_LIKE.findall(text)
    marked = _STRICT.findall(text)
    return {
        "flexible": bool(numbers) and final_number(numbers[-1]) == expected,
        "strict": bool(marked) and final_number(marked[0]) == expected,
    }


def is_right(text: str, answer: str) -> bool:
    """Tell whether the text's last number is the answer. This is the reward in training.

    Unlike `score`, it takes no run of dots or commas for a number, and 18.00 is 18.
    """
    given = _NUMBER.findall(text)
    expected = _NUMBER.findall(final_number(answer))
    return bool(given and expected) and Decimal(final_number(given[-1])) == Decimal(expected[-1])
