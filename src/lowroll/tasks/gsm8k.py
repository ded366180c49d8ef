"""GSM8K, prompted and scored as lm-eval 0.4.13's task `gsm8k` does."""

import random
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from huggingface_hub import errors as hub
from huggingface_hub import hf_hub_download

from lowroll.errors import LowrollError, short_message
from lowroll.tasks.readers.prompts import read_prompts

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
class Problem:
    """`answer` is the whole solution, which ends in `#### N`."""

    question: str
    answer: str


def load(split: str, folder: Path | None) -> list[Problem]:
    """From the Hub, or from a file in the folder that is named after the split."""
    path = _from_hub(split) if folder is None else _in_folder(split, folder.expanduser())
    questions, answers = (read_prompts(path, column) for column in ("question", "answer"))
    problems = []
    for number, (question, answer) in enumerate(zip(questions, answers, strict=True), start=1):
        if not (isinstance(question, str) and isinstance(answer, str) and "#### " in answer):
            raise LowrollError(
                f"{path}: problem {number} needs text, and an answer that ends in '#### N'."
            )
        problems.append(Problem(question, answer))
    return problems


def _from_hub(split: str) -> Path:
    try:
        return Path(
            hf_hub_download(DATASET, f"main/{split}-00000-of-00001.parquet", repo_type="dataset")
        )
    except (hub.HTTPError, hub.EntryNotFoundError, OSError) as error:  # type: ignore[attr-defined]
        raise LowrollError(
            f"Cannot download {DATASET} ({short_message(error)}). --data names a folder with "
            "train.jsonl "
            "and test.jsonl."
        ) from error


def _in_folder(split: str, folder: Path) -> Path:
    names = [split + suffix for suffix in _SUFFIXES] + [f"{split}-00000-of-00001.parquet"]
    for path in (place / name for place in (folder, folder / "main") for name in names):
        if path.is_file():
            return path
    raise LowrollError(
        f"Found no {split}.jsonl in {folder}, nor the same as {', '.join(_SUFFIXES[1:])}."
    )


def prompts(problems: list[Problem], train: list[Problem], fixed_shots: bool) -> list[str]:
    """Each after five solved examples: the first five of `train`, or five drawn anew for each."""
    if len(train) < SHOTS:
        raise LowrollError(
            f"The examples need {SHOTS} training problems, and there are {len(train)}."
        )
    draws, texts = random.Random(_SHOT_SEED), []
    for problem in problems:
        shots = train[:SHOTS] if fixed_shots else draws.sample(train, SHOTS)
        solved = (f"Question: {shot.question}\nAnswer: {shot.answer}\n\n" for shot in shots)
        texts.append(f"{''.join(solved)}Question: {problem.question}\nAnswer:")
    return texts


def final_number(answer: str) -> str:
    """Give the N of a solution's `#### N`, without commas or a dollar sign."""
    return answer.replace(",", "").replace("$", "").rpartition("#### ")[2].removesuffix(".")


def score(text: str, answer: str) -> dict[str, bool]:
    """Flexible takes the last thing like a number, strict the first `#### N`. 18.0 is not 18."""
    found = _NUMBER_LIKE.findall(text)[-1:], _STRICT.findall(text)[:1]
    return {
        name: list(map(final_number, each)) == [final_number(answer)]
        for name, each in zip(FILTERS, found, strict=True)
    }


def is_right(text: str, answer: str) -> bool:
    """Tell whether the text's last number is the answer. This is the reward in training.

    Unlike `score`, it takes no run of dots or commas for a number, and 18.00 is 18.
    """
    given, right = (_NUMBER.findall(each)[-1:] for each in (text, final_number(answer)))
    return bool(given and right) and Decimal(final_number(given[0])) == Decimal(right[0])
