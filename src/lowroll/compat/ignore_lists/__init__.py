"""The ways in which other programs read an ignore list, with one module for each program."""

from lowroll.compat.ignore_lists.misreadings import (
    READERS,
    Misreading,
    Mistake,
    declared_kept,
    misreadings,
)
