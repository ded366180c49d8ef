"""The boundary with the calling program: its torch modes, its forks and its warnings."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_INTERNAL_MODULES = ("lowroll", "contextlib")
_threads_started_in: int | None = None


@contextmanager
def isolated() -> Iterator[None]:
    """Run outside inference mode, autocast and any default device. This also decorates.

    Tensors made in inference mode could never be updated, and autocast would round what has to be
    fp32. Whether gradients are recorded stays as the caller has it.
    """
    _limit_threads_after_fork()
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            grad_enabled = torch.is_grad_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad_enabled))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def true_fp32() -> Iterator[None]:
    """Keep the CPU's fp32 matmuls in fp32. This also decorates.

    Under `torch.set_float32_matmul_precision("medium")`, oneDNN may compute them in BF16.
    """
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def warn(message: str) -> None:
    """Warn at the line that called lowroll, however many frames and decorators lie between."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _INTERNAL_MODULES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def _limit_threads_after_fork() -> None:
    """Go down to one thread in a forked child, where OpenMP would wait for its parent's threads."""
    global _threads_started_in
    _threads_started_in = _threads_started_in or os.getpid()
    if _threads_started_in != os.getpid() and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
        warn(
            "This process was forked, and OpenMP's threads do not survive that, so it now runs on "
            "one thread. For all of them, start it with multiprocessing's spawn method."
        )
