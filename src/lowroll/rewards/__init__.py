"""Reward functions: lowroll's, verl's and TRL's, run in processes of their own.

This file imports nothing, so that a worker starts without torch.
"""
