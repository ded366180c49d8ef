"""A task's accuracy in each format, and the paired differences between them."""

from lowroll.analysis.evaluation.evaluator import Contender, evaluate, local, served
from lowroll.analysis.evaluation.exams import Exam, Gsm8k, OwnTask, Scores
from lowroll.analysis.evaluation.summary import summarize, summarize_sources
