"""Writing a model as a checkpoint that other engines load. docs/checkpoints.md is the manual."""

from lowroll.conversion.converter import Conversion, convert
