"""The self-test: an operation is checked against its reference when it first meets a new shape.

Kernels are compiled for a model's widths, so the check runs at those widths and in every tile. It
therefore runs the very binaries that the model will. A pass is remembered for that model of GPU and
that set of versions.
"""

import functools
import hashlib
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton

from lowroll.errors import LowrollError, short_message
from lowroll.kernels import triton as backend
from lowroll.kernels.caching import cache_folder
from lowroll.kernels.cases import KernelCase
from lowroll.kernels.triton import runtime

Operation = TypeVar("Operation", bound=Callable[..., Any])

_passed: set[Hashable] = set()
_thread = threading.local()


def is_checked(device: torch.device) -> bool:
    """Say whether kernels are checked on a device. The interpreter would take minutes."""
    return device.type == "cuda"


def checked(make_case: Callable[..., KernelCase], describe: Callable[..., Any]) -> Any:
    """Make a decorator that checks an operation before its first call of each kind.

    `describe` takes the operation's arguments, and returns those of `make_case`.
    """

    def decorate(operation: Operation) -> Any:
        @functools.wraps(operation)
        def run(first: Any, *args: Any, **kwargs: Any) -> Any:
            sizes = describe(first, *args, **kwargs)
            key = make_case, sizes, first.device
            if key not in _passed and is_checked(first.device) and not vars(_thread):
                self_test(make_case(*sizes), first.device)
                _passed.add(key)
            return operation(first, *args, **kwargs)

        return run

    return decorate


@functools.cache
def _folder(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return cache_folder("triton", f"{name} {torch.__version__} {triton.__version__}")


def self_test(case: KernelCase, device: torch.device) -> None:
    """Refuse the backend if a case fails. Only a pass is remembered, as an empty file."""
    if (sm := runtime.capability(device)) < 80:
        raise LowrollError(f"The Triton kernels need sm_80 or later, and {device} is sm_{sm}.")
    mark = _folder(device) / hashlib.sha256(case.name.encode()).hexdigest()[:16]
    if mark.exists():
        return
    _thread.case = case  # its own calls are not checked again
    try:
        with torch.no_grad(), torch.device("cpu"):
            fault = case.fault(backend, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever the compiler or the driver raises
        fault = f"it raised {type(error).__name__}: {short_message(error)}"
    finally:
        del _thread.case
    if fault:
        raise LowrollError(
            f"The backend triton is refused on {device}, where a kernel fails its check: "
            f"{case.name}: {fault}. Try another release of Triton than {triton.__version__}."
        )
    with suppress(OSError):  # then the next process checks it again
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
