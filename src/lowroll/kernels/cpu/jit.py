"""Compiling CPU kernels, caching them on disk and giving them threads."""

import functools
import hashlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
import torch
from numba import types
from numba.core import sigutils
from numba.core.ccallback import CFunc
from torch import Tensor

from lowroll.kernels.cpu.disk_cache import KernelCache
from lowroll.kernels.cpu.emit import Value, operation
from lowroll.kernels.cpu.threads import LAUNCHER, POOL, WORKERS, launch, parallel_for

Array = npt.NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# No fast-math: the compiler must not reorder a sum. Dividing by zero gives inf, as in torch.
_OPTIONS = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
_calling_thread = threading.local()
# Kernels take turns: each uses every core, and they share one `POOL`.
_running = threading.RLock()
_KEPT_BYTES = 15 * 2**20
_EMPTY = np.empty(0, np.float32)
task: Any = None
"""A placeholder in the templates below, which `_copy_with` fills in."""


def _after_fork() -> None:
    """Replace the lock, which would never be released in the child if another thread held it."""
    global _running
    _running = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """Keep a first Ctrl-C until a kernel is compiled. LLVM's callbacks would swallow it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = []

    def hold(*arguments: Any) -> None:
        held.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


@_holding_ctrl_c()
def _at_address(function: Callable[..., Any], signature: str, **options: Any) -> Any:
    """Compile a function that is called through its `address`."""
    compiled: Any = CFunc(function, sigutils.normalize_signature(signature), {}, options)
    compiled._cache = KernelCache(function)
    compiled.compile()
    return compiled


def _copy_with(template: Callable[..., Any], task: Any, name: str) -> Callable[..., Any]:
    """Copy a function, with `task` among its globals. Numba could not cache a closure."""
    copy = FunctionType(template.__code__, globals() | {"task": task})
    copy.__qualname__ = name
    return copy


def _for_each(items: int, *arguments: Any) -> None:
    parallel_for(task, items, arguments)


def _pass_on(arguments: Any) -> None:
    task(arguments)


@functools.cache
def _launcher() -> Any:
    # glibc keeps freed blocks up to the size of the largest so far. Without this one, which is
    # never touched, a step's arrays would be mapped and zeroed anew, in a tenth of its time.
    np.empty(_KEPT_BYTES, np.uint8)
    return _at_address(launch, "void(int64, int64, int64)", parallel=True, error_model="numpy")


def _prepare_threads() -> None:
    """Give kernels as many threads as torch uses, if Numba's pool has them."""
    asked = torch.get_num_threads()
    if getattr(_calling_thread, "asked", None) != asked:  # telling Numba takes longer than a norm
        _calling_thread.count = min(asked, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_calling_thread.count)
        POOL[LAUNCHER] = _launcher().address
        _calling_thread.asked = asked
        torch.set_num_threads(asked)  # when Numba starts its pool, it resets OpenMP's count
    POOL[WORKERS] = _calling_thread.count


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """Mark a large helper with one caller. By itself, it would be compiled twice over."""
    return numba.njit(inline="always")(function)


def _raised_by_a_signal(error: BaseException) -> BaseException:
    """Find what a signal's handler raised as a kernel returned. Numba wraps it in SystemErrors."""
    while isinstance(error, SystemError) and error.__cause__:
        error = error.__cause__
    return error


def _callable_from_python(function: Callable[..., Any], as_helper: Any) -> Any:
    """Compile a function for Python to call under the lock. Other kernels get `as_helper`."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    dispatcher.compile = _holding_ctrl_c()(dispatcher.compile)

    @functools.wraps(dispatcher, updated=())
    def locked(*arguments: Any) -> Any:
        with _running:
            try:
                _prepare_threads()
                return dispatcher(*arguments)
            except SystemError as error:
                raise _raised_by_a_signal(error) from None

    # Numba's type refers to its function weakly, so the function is kept here too.
    vars(locked).update(_numba_type_=numba.typeof(as_helper), as_helper=as_helper)
    return locked


def kernel(function: Function) -> Function:
    """Compile, at its first call, a function that Python calls. To other kernels it is a helper."""
    return cast(Function, _callable_from_python(function, helper(function)))


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Make a kernel from a function that does one work item.

    In place of the item, Python passes the number of items. Other kernels hand the function to
    `parallel_for`.
    """
    one = helper(function)
    module = function.__module__.rpartition(".")[2]
    return _callable_from_python(_copy_with(_for_each, one, f"{module}.{function.__name__}"), one)


@functools.cache
def _compiled_routine(emit: Callable[..., None], *settings: object) -> Any:
    @operation(types.none)
    def specialized(arguments: Value) -> None:
        emit(*settings, arguments)

    name = f"{emit.__name__}_{hashlib.sha256(repr(settings).encode()).hexdigest()[:16]}"
    return _at_address(_copy_with(_pass_on, specialized, name), "void(CPointer(int64))")


def routine(emit: Callable[..., None], *settings: object) -> int:
    """Compile `emit(*settings, arguments)` once, and return the address at which kernels call it.

    The settings' `repr` names it on disk, so it must say all about them.
    """
    with _running:  # a second copy would be freed while its address is in use
        return _compiled_routine(emit, *settings).address


def array(tensor: Tensor) -> Array:
    """Return a tensor's data as a contiguous array, which is a copy only if it has to be."""
    return tensor.contiguous().numpy()


def optional(tensor: Tensor | None) -> Array:
    """Flatten a small fp32 tensor. None becomes an empty array, so that one kernel takes both."""
    return _EMPTY if tensor is None else array(tensor).ravel()
