"""The self-test: each kernel against its reference, once for each GPU model and set of versions."""

import functools
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
import triton

from lowroll.errors import LowrollError, short_message
from lowroll.kernels import triton as backend
from lowroll.kernels.caching import cache_folder
from lowroll.kernels.cases import KernelCase
from lowroll.kernels.triton import runtime

_passed: set[Path] = set()


@functools.cache
def _folder(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return cache_folder("triton", f"{name} {torch.__version__} {triton.__version__}")


@torch.no_grad()
def self_test(cases: Iterable[KernelCase], device: torch.device) -> None:
    """Refuse the backend if any kernel fails. Only a pass is remembered, as an empty file."""
    if (sm := runtime.capability(device)) < 80:
        raise LowrollError(f"The Triton kernels need sm_80 or later, and {device} is sm_{sm}.")
    faults = []
    for case in {case.name: case for case in cases}.values():
        mark = _folder(device) / hashlib.sha256(case.name.encode()).hexdigest()[:16]
        if mark in _passed or mark.exists():
            continue
        try:
            fault = case.fault(backend, device)
        except Exception as error:  # whatever the compiler or the driver raises
            fault = f"it raised {type(error).__name__}: {short_message(error)}"
        if fault:
            faults.append(f"{case.name}: {fault}")
            continue
        _passed.add(mark)
        with suppress(OSError):  # then the next process checks it again
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    if faults:
        raise LowrollError(
            f"The backend triton is refused on {device}, where these kernels fail their check: "
            f"{'; '.join(faults)}. Try another release of Triton than {triton.__version__}."
        )
