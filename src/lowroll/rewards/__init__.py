"""Running reward functions. Nothing here imports torch, so that workers start quickly."""
