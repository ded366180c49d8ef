"""Tables of arguments, for a kernel that loops over many sets of them.

Numba takes longer to look at a nested tuple than a small layer takes to run. So Python flattens
each tuple to a row of int64 once, and a kernel rebuilds it after the pattern of another.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from lowroll.kernels.cpu.emit import I64, wrap_argument
from lowroll.kernels.cpu.jit import Array


def _flatten(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _flatten(item)
    elif isinstance(value, np.ndarray):
        assert value.ndim == 1
        assert value.flags.c_contiguous
        yield from (value.ctypes.data, len(value))
    elif isinstance(value, float):
        yield from struct.unpack("q", struct.pack("d", value))
    else:
        yield int(value)


def table_of(rows: Iterable[tuple[Any, ...]]) -> Array:
    """Flatten nested tuples of numbers and vectors. The caller must keep the vectors alive."""
    return np.array([[*_flatten(row)] for row in rows], np.int64)


def _borrow(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    """Make a contiguous array of memory that it does not own."""
    array = context.make_array(kind)(context, builder)
    strides = [I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data, shape, strides, strides[-1], meminfo=None)
    return array._getvalue()


@intrinsic
def read_row(typing: Any, row: Any, pattern: Any) -> Any:
    """Rebuild a tuple from its row of a table. It has the same types as `pattern`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start = wrap_argument(context, builder, row, values[0])
        numbers = (start.at(i, I64).read(I64).ir for i in itertools.count())

        def rebuild(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [rebuild(each) for each in kind])
            if isinstance(kind, types.Array):
                return _borrow(context, builder, kind, next(numbers), [next(numbers)])
            if isinstance(kind, types.Float):
                return builder.bitcast(next(numbers), context.get_value_type(kind))
            return context.cast(builder, next(numbers), types.int64, kind)

        return rebuild(pattern)

    return pattern(row, pattern), emit


@intrinsic
def array_at(typing: Any, address: Any, pattern: Any) -> Any:
    """View the memory at an address as a contiguous array of the type and shape of `pattern`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        shape = context.make_array(pattern)(context, builder, values[1]).shape
        return _borrow(context, builder, pattern, values[0], cgutils.unpack_tuple(builder, shape))

    return pattern(types.int64, pattern), emit
