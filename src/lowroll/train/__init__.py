"""GRPO on low-precision rollouts. Start reading at `Run.step` in loop.py."""
