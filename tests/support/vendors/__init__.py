"""Shrunken checkpoints in their publishers' layouts. Nothing here uses lowroll or transformers."""

from vendors.releases import RELEASES
from vendors.writing import Written, at_full_size, save, write

__all__ = ["RELEASES", "Written", "at_full_size", "save", "write"]
