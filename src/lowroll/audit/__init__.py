"""What each rollout format costs in mismatch, and gains in speed and memory."""

from lowroll.audit.report import ReportFolder
from lowroll.audit.results import Audit, Settings
from lowroll.audit.run import run_audit

__all__ = ["Audit", "ReportFolder", "Settings", "run_audit"]
