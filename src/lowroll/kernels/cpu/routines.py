"""Calling a routine: code that is emitted for one format, and that kernels reach by its address.

So a kernel is compiled once for all formats, and only the routines of those in use are. A routine
takes its arguments as an array of int64. `jit.routine` compiles one.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lowroll.kernels.cpu.emit import I64, Value, wrap_argument


def read_arguments(arguments: Value, count: int) -> list[Value]:
    """Read a routine's arguments, inside it."""
    return [arguments.at(i, I64).read(I64) for i in range(count)]


def call_routine(address: Value, *values: Value) -> None:
    """Emit a call of a routine with these integers and pointers."""
    arguments = address.stack(I64, len(values))
    for i, value in enumerate(values):
        arguments.at(i, I64).write(value.address())
    address.call_address(arguments)


@intrinsic
def run_routine(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a routine from a kernel, with a tuple of integers and arrays."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        pairs = zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True)
        wrapped = (wrap_argument(context, builder, *pair) for pair in pairs)
        call_routine(Value(context, builder, values[0]), *wrapped)

    return types.none(types.int64, arguments), emit
