"""How other programs read a quantized checkpoint. docs/check.md tabulates their rules."""

from lowroll.checkpoint.targets.ignore_lists import READERS, Misreading, Mistake, misreadings

__all__ = ["READERS", "Misreading", "Mistake", "misreadings"]
