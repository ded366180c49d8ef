"""A task's accuracy in each format, and the paired differences between them."""

from lowroll.analysis.evaluation.evaluator import evaluate, local_model, served_model
from lowroll.analysis.evaluation.tasks import EvalTask, Gsm8kTask, RewardTask
