"""A weight as kernels take it: its view, the recipe for its input, and its adapter."""

from typing import Any

from lowroll.kernels.cpu.activations import InputRecipe
from lowroll.kernels.cpu.adapters import AdapterView
from lowroll.kernels.cpu.jit import helper
from lowroll.kernels.cpu.panels import WeightView

Operand = tuple[Any, ...]
"""What `unpack` returns, as plain tuples, which Numba takes faster than named ones."""


@helper
def unpack(operand: Operand) -> tuple[WeightView, InputRecipe, AdapterView]:
    """Give an operand's fields their names again."""
    return WeightView(*operand[0]), InputRecipe(*operand[1]), AdapterView(*operand[2])
