"""A task's accuracy in each format, and the paired differences between them."""

from lowroll.evaluation.exams import Exam, Gsm8k, OwnTask, Scores
from lowroll.evaluation.run import Contender, evaluate, local, served
from lowroll.evaluation.summary import summarize, summarize_sources

__all__ = [
    "Contender",
    "Exam",
    "Gsm8k",
    "OwnTask",
    "Scores",
    "evaluate",
    "local",
    "served",
    "summarize",
    "summarize_sources",
]
