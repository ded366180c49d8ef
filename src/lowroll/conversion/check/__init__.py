"""The check of anyone's checkpoint, which finds all that is wrong in one pass over its tensors."""

from lowroll.conversion.check.checker import check
from lowroll.conversion.check.report import CheckReport, Finding
