"""What each rollout format costs in mismatch, and gains in speed and memory."""

from lowroll.analysis.audit.auditor import run_audit
from lowroll.analysis.audit.report import ReportFolder, table_rows
from lowroll.analysis.audit.results import AuditSettings
