"""Readers of the files that users bring: prompts, their columns, and rollouts."""
