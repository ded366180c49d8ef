"""A task's accuracy in each format, and the paired differences between them."""

from lowroll.evaluation.run import Contender, evaluate, local, served
from lowroll.evaluation.summary import summarize

__all__ = ["Contender", "evaluate", "local", "served", "summarize"]
