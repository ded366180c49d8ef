"""How CPU kernels are compiled, cached on disk and given threads."""

import functools
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lowroll.kernels import caching
from lowroll.kernels.cpu.threads import LAUNCHER, POOL, WORKERS, each, launch

Array = npt.NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# No fast-math: the compiler must not reorder a sum. Dividing by zero gives inf, as in torch.
_OPTIONS = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
_calling_thread = threading.local()
# Kernels take turns: each uses every core, and they share one `POOL`.
_running = threading.RLock()
_NOTHING = np.empty(0, np.float32)
task: Any = None
"""What `_copy_with` fills in."""


@functools.cache
def cache_folder() -> Path:
    """Numba notices a change to a kernel's own file, but not to one that it calls into."""
    return caching.cache_folder(Path(__file__).parent)


def _cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    with _running:
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
        try:
            return decorator(cache=True)(function)
        except RuntimeError:
            warnings.warn(
                f"{cache_folder()} cannot be written, so lowroll's kernels are compiled anew in "
                "every process. Set NUMBA_CACHE_DIR to a writable folder.",
                stacklevel=1,
            )
            return decorator(cache=False)(function)
        finally:
            numba.config.CACHE_DIR = usual


def _copy_with(template: Callable[..., Any], task: Any, name: str) -> Callable[..., Any]:
    """Numba could not cache a closure over `task`, so a copy finds it among its own globals."""
    copy = FunctionType(template.__code__, globals() | {"task": task})
    copy.__qualname__ = name
    return copy


def _for_each(items: int, *arguments: Any) -> None:
    each(task, items, arguments)


def _pass_on(arguments: Any) -> None:
    task(arguments)


@functools.cache
def _launcher() -> Any:
    signature = "void(int64, int64, int64)"
    return _cached(
        functools.partial(numba.cfunc, signature, parallel=True, error_model="numpy"), launch
    )


def _prepare_threads() -> None:
    """As many as torch uses, if Numba's pool has them."""
    asked = torch.get_num_threads()
    if getattr(_calling_thread, "asked", None) != asked:  # telling Numba takes longer than a norm
        _calling_thread.count = min(asked, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_calling_thread.count)
        POOL[LAUNCHER], _calling_thread.asked = _launcher().address, asked
        torch.set_num_threads(asked)  # when Numba starts its pool, it resets OpenMP's count
    POOL[WORKERS] = _calling_thread.count


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def _callable_from_python(function: Callable[..., Any], inside: Any) -> Any:
    dispatcher = _cached(functools.partial(numba.njit, **_OPTIONS), function)

    @functools.wraps(dispatcher, updated=())
    def alone(*arguments: Any) -> Any:
        with _running:
            _prepare_threads()
            return dispatcher(*arguments)

    vars(alone).update(_numba_type_=numba.typeof(inside), inside=inside)  # the type is a weak link
    return alone


def kernel(function: Function) -> Function:
    """Compile, at its first call, a function that Python calls. To other kernels it is a helper."""
    return cast(Function, _callable_from_python(function, helper(function)))


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """A kernel from the work on one item.

    In the place of the item, Python passes their number. Other kernels hand it to `each`.
    """
    one = helper(function)
    return _callable_from_python(_copy_with(_for_each, one, function.__name__), one)


def routine(emit: Callable[..., None], name: str) -> Any:
    """Compile an operation on an array of int64 by itself. Kernels call it at its `address`."""
    decorator = functools.partial(numba.cfunc, "void(CPointer(int64))")
    return _cached(decorator, _copy_with(_pass_on, emit, name))


def array(tensor: Tensor) -> Array:
    """A tensor's data as kernels need it: contiguous, and shared rather than copied if it is."""
    return tensor.contiguous().numpy()


def optional(tensor: Tensor | None) -> Array:
    """A small fp32 tensor's values in a row. None is an empty row, so one kernel takes both."""
    return _NOTHING if tensor is None else array(tensor).ravel()
