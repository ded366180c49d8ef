"""How other programs read a quantized checkpoint. docs/checkpoints.md tabulates their rules."""

from lowroll.compat.ignore_lists.misreadings import (
    READERS,
    Misreading,
    Mistake,
    declared_kept,
    misreadings,
)
from lowroll.compat.loaders import Gap, gap_in
