"""Measuring what a format costs: the audit, the search for a plan, and evaluation."""
