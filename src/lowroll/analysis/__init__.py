"""Measuring what a format costs: the audit, the search for a plan, and evaluation.

The modules at this level are what the audit and the search share: a model that runs any mix of
formats, the estimate of each group's share of the KL, and confidence intervals.
"""
