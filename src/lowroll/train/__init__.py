"""GRPO on low-precision rollouts. `loop.py` is the place to start reading."""
