"""Conversion and checking of checkpoints for other engines. docs/checkpoints.md is the manual."""

from lowroll.conversion.converter import Conversion, convert
