"""The parallel loop of every kernel.

One compiled function starts them for every kernel: a `prange` in each would double the time to
compile. A thread takes neighbouring items from a range of its own, and then helps the others.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lowroll.kernels.cpu.emit import I8, I64, Value, operation
from lowroll.kernels.cpu.simd import minimum

LAUNCHER, WORKERS = range(2)
_LINE = 8
POOL = np.zeros(_LINE * (1 + numba.config.NUMBA_NUM_THREADS), np.int64)
"""The launcher's address and the thread count, then a cache line for each thread's next item."""

# Cached code cannot hold an address, but it can ask for one by name when it is loaded.
_SYMBOL = "lowroll.pool"
binding.add_symbol(_SYMBOL, POOL.ctypes.data)


def _cell(anchor: Value, index: Value | int) -> Value:
    """Return the address of a number in `POOL`."""
    module = anchor.builder.module
    pool = module.globals.get(_SYMBOL) or ir.GlobalVariable(module, ir.ArrayType(I64, 0), _SYMBOL)
    return anchor.wrap(pool).at(index, I64)


@operation(types.int64)
def num_workers(items: Value) -> Value:
    """Return the number of threads that a loop over so many items runs on."""
    return minimum(items, _cell(items, WORKERS).read(I64))


@operation(types.none)
def _begin_at(worker: Value, item: Value) -> None:
    _cell(worker, (worker + 1) * _LINE).write(item)


@operation(types.int64)
def _take_from(worker: Value) -> Value:
    """Claim the next item of a worker's range, atomically."""
    counter = _cell(worker, (worker + 1) * _LINE)
    return worker.wrap(worker.builder.atomic_rmw("add", counter.ir, I64(1), "monotonic"))


@operation(types.none)
def _run(task: Value, frame: Value, item: Value) -> None:
    task.call_address(frame, item)


def launch(task: int, frame: int, items: int) -> None:
    """Call the function at the address `task` on each item, with work stealing among threads."""
    workers = num_workers(items)
    if workers < 2:
        for item in range(items):
            _run(task, frame, item)
        return
    for worker in range(workers):
        _begin_at(worker, worker * items // workers)
    for thread in numba.prange(workers):
        for turn in range(workers):
            owner = (np.int64(thread) + turn) % workers
            while True:  # Numba cannot type an assignment expression here
                taken = _take_from(owner)
                if taken >= (owner + 1) * items // workers:
                    break
                _run(task, frame, taken)


def _borrowed(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Copy a value, with arrays that count no references, which threads would contend for."""
    if isinstance(kind, types.BaseTuple):
        pairs = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        return context.make_tuple(builder, kind, [_borrowed(context, builder, *p) for p in pairs])
    if isinstance(kind, types.Array):
        view = context.make_array(kind)(context, builder, value)
        view.meminfo = cgutils.get_null_value(view.meminfo.type)
        return view._getvalue()
    return value


@intrinsic
def parallel_for(typing: Any, task: Any, items: Any, arguments: Any) -> Any:
    """Call the helper `task(item, *arguments)` for each item. It must not call this in turn."""
    signature = typing.resolve_function_type(task, (types.int64, *arguments), {})
    compiled = task.dispatcher.overloads[signature.args]

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        packed = _borrowed(context, builder, arguments, values[2])
        arguments_and_flag = cgutils.make_anonymous_struct(builder, [packed, I8(0)])
        frame = cgutils.alloca_once_value(builder, arguments_and_flag)
        shape = ir.FunctionType(ir.VoidType(), [frame.type, I64])
        entry = ir.Function(builder.module, shape, builder.module.get_unique_name("lowroll.task"))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        own, item = entry.args
        given = cgutils.unpack_tuple(inner, inner.load(cgutils.gep_inbounds(inner, own, 0, 0)))
        status, _ = context.call_internal_no_propagate(
            inner, compiled.fndesc, signature, [item, *given]
        )
        with inner.if_then(status.is_error, likely=False):
            inner.store(I8(1), cgutils.gep_inbounds(inner, own, 0, 1))
        inner.ret_void()

        count = Value(context, builder, values[1])
        addresses = (count.wrap(pointer).address() for pointer in (entry, frame))
        _cell(count, LAUNCHER).read(I64).call_address(*addresses, count)
        failed = builder.load(cgutils.gep_inbounds(builder, frame, 0, 1))
        with builder.if_then(cgutils.is_true(builder, failed), likely=False):
            # Tasks raise nothing themselves.
            context.call_conv.return_user_exc(builder, MemoryError, ("in a kernel's thread",))

    return types.none(task, types.int64, arguments), emit
