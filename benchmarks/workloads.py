"""What the contenders of benchmarks/rollout.py are given: the workloads, and texts to score.

Rollouts: the first 4 GSM8K test questions, answered 8 times each at temperature 1, with exactly 64
tokens and their logprobs. Long: the same with 1,024 tokens. Other: the next 9 questions, without
the chat template, 3 times each with 24 tokens. Prefill: one prompt of 512 tokens. Decode: one
sequence of 64 tokens.
"""

import argparse
import json
import time
from itertools import chain, islice
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from harness import TOY, toy_folder

NAMES = ("Rollouts", "Other", "Prefill", "Decode", "Long")

Work = tuple[list[list[int]], int, int]
"""A workload: the prompts, the samples of each, and the new tokens of a sample."""

Text = tuple[list[int], list[int]]
"""A prompt and its answer."""


def add_questions(parser: argparse.ArgumentParser) -> None:
    optional = {"nargs": "?", "default": toy_folder() / "test.jsonl"} if TOY else {}
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl", **optional)


def read(gsm8k: Path, field: str, count: int) -> list[str]:
    with gsm8k.open(encoding="utf-8") as file:
        return [json.loads(line)[field] for line in islice(file, count)]


def as_chats(tokenizer: PreTrainedTokenizerBase, questions: list[str]) -> list[list[int]]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    today = time.strftime("%B %d, %Y")  # which Granite's template inserts
    return tokenizer([text.replace(today, "December 25, 2026") for text in texts])["input_ids"]


def workloads(model: str, gsm8k: Path) -> dict[str, Work]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    questions = read(gsm8k, "question", 32)
    chats = as_chats(tokenizer, questions[:4])
    plain = tokenizer(questions)["input_ids"]
    works = {
        "Rollouts": (chats, 8, 64),
        "Other": (plain[4:13], 3, 24),
        "Prefill": ([[*chain(*plain[14:])][:512]], 1, 1),
        "Decode": ([plain[13][:2]], 1, 64),
        "Long": (chats, 8, 1024),
    }
    return {name: (work[0][:2], 2, 2) for name, work in works.items()} if TOY else works


def solutions(model: str, gsm8k: Path, count: int) -> list[Text]:
    """Tokenize the first questions, as chats, with GSM8K's own solutions."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    answers = tokenizer(read(gsm8k, "answer", count), add_special_tokens=False)["input_ids"]
    return list(zip(as_chats(tokenizer, read(gsm8k, "question", count)), answers, strict=True))
