"""Reward functions in lowroll's, verl's and TRL's forms, run in processes of their own.

This file imports nothing, so that a worker starts without torch.
"""
