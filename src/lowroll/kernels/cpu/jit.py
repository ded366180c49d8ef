"""How CPU kernels are compiled, cached on disk and given threads."""

import functools
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lowroll.kernels import caching

Array = npt.NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# No fast-math: the compiler must not reorder a sum. Dividing by zero gives inf, as in torch.
_OPTIONS = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
_calling_thread = threading.local()
# Kernels take turns: each uses every core, and without OpenMP two at once end the process.
_running = threading.Lock()
_NOTHING = np.empty(0, np.float32)


@functools.cache
def cache_folder() -> Path:
    """Numba notices a change to a kernel's own file, but not to one that it calls into."""
    return caching.cache_folder(Path(__file__).parent)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def parallel_helper(function: Function) -> Function:
    return numba.njit(no_cpython_wrapper=True, parallel=True, **_OPTIONS)(function)


def kernel(*, parallel: bool = False) -> Callable[[Function], Function]:
    """Compile, at its first call, a function that Python calls."""

    def decorate(function: Function) -> Function:
        dispatcher = numba.njit(parallel=parallel, **_OPTIONS)(function)
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_folder())
        try:
            dispatcher.enable_caching()
        except RuntimeError:
            warnings.warn(
                f"{cache_folder()} cannot be written, so lowroll's kernels are compiled anew in "
                "every process. Set NUMBA_CACHE_DIR to a writable folder.",
                stacklevel=1,
            )
        finally:
            numba.config.CACHE_DIR = usual

        @functools.wraps(dispatcher, updated=())
        def alone(*arguments: Any) -> Any:
            with _running:
                return dispatcher(*arguments)

        return cast(Function, alone)

    return decorate


def threads() -> int:
    """The threads for a kernel about to run: as many as torch uses, if Numba's pool has them."""
    count = min(asked := torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_calling_thread, "count", None) != count:  # telling Numba takes longer than a norm
        numba.set_num_threads(count)
        torch.set_num_threads(asked)  # when Numba starts its pool, it resets OpenMP's count
        _calling_thread.count = count
    return count


def array(tensor: Tensor) -> Array:
    """A tensor's data as kernels need it: contiguous, and shared rather than copied if it is."""
    return tensor.contiguous().numpy()


def optional(tensor: Tensor | None) -> Array:
    """A small fp32 tensor's values in a row. None is an empty row, so one kernel takes both."""
    return _NOTHING if tensor is None else array(tensor).ravel()
