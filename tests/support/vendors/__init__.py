"""Shrunken checkpoints in their publishers' layouts. Nothing here uses lowroll or transformers."""

from vendors.releases import RELEASES
from vendors.writing import Written, count_tensors, save, write

__all__ = ["RELEASES", "Written", "count_tensors", "save", "write"]
