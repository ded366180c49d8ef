"""Resolving the device that a user names, and preparing it for use."""

import torch

from lowroll.errors import LowrollError

DEVICE_CHOICES = "cpu, cuda, cuda:N or auto"


def has_gpu() -> bool:
    """Say whether torch sees a GPU that its driver can run."""
    return torch.cuda.is_available()


def device_name(device: object) -> str:
    """Return a device's name. "auto" becomes "cuda" if there is a GPU, and otherwise "cpu"."""
    if str(device) == "auto":
        return "cuda" if has_gpu() else "cpu"
    return str(device)


def device_type(device: object) -> str:
    """Return the type of a device or of its name, such as "cuda" for "cuda:1"."""
    return device_name(device).partition(":")[0]


def resolve_device(device: str | torch.device) -> torch.device:
    """Resolve a device name, adding the index of a GPU. Refuse one that this machine lacks."""
    try:
        named = torch.device(device_name(device) if isinstance(device, str) else device)
    except (RuntimeError, TypeError) as error:
        raise LowrollError(f"Unknown device {device!r}; choose {DEVICE_CHOICES}.") from error
    if named.type != "cuda":
        return torch.device("cpu") if named.type == "cpu" else named
    count = torch.cuda.device_count() if has_gpu() else 0
    if count <= (named.index or 0):
        cause = f"sees {count} GPUs" if torch.version.cuda else "was built without CUDA"
        raise LowrollError(f"Cannot use {named}: torch {torch.__version__} {cause}.")
    return torch.device("cuda", torch.cuda.current_device() if named.index is None else named.index)


def settle_cpu_math() -> None:
    """Make MKL's first call from one thread.

    If two threads make it at once, one of them may get `cos`, `exp` or `sqrt` to 11 bits (PyTorch
    issue 188792). One process in a few hundred would have another rotary table, or another step.
    """
    torch.ones(1, dtype=torch.float32, device="cpu").exp()
