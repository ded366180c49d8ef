"""The device that a command runs on, and what a user is told about the GPU."""

import sys

from typer import Context

from lowroll.cli import terminal
from lowroll.errors import short_message


def choose_device(context: Context, device: str) -> str:
    """Check a command's `--device`, and return its name with `auto` settled."""
    from lowroll.kernels import kernel_device
    from lowroll.utils.devices import device_name

    kernel_device(device)
    source = context.get_parameter_source("device")
    if source is not None and source.name == "DEFAULT":
        note_idle_gpu()
    return device_name(device)


def note_idle_gpu() -> None:
    """Say that there is a GPU, if there is. It is for a command that defaulted to the CPU."""
    from lowroll.utils.devices import has_gpu

    if has_gpu():
        terminal.echo_err("Running on the CPU and leaving the GPU idle; --device cuda uses it.")


def out_of_gpu_memory(error: RuntimeError) -> str | None:
    """Word torch's error for a GPU that is full. Any other error gives None."""
    torch = sys.modules.get("torch")
    # The driver itself reports a GPU that is too full to start on.
    is_from_driver = "CUDA error: out of memory" in str(error)
    if not (is_from_driver or (torch and isinstance(error, torch.OutOfMemoryError))):
        return None
    # torch gives the sizes in its first three sentences, and then advice on its allocator.
    sizes = ". ".join(short_message(error).split(". ")[:3]).rstrip(".")
    cause = "CUDA error: out of memory" if is_from_driver else sizes
    return (
        f"Not enough memory on the GPU ({cause}). Choose a smaller model, format, KV cache or "
        "batch, or stop the GPU's other processes."
    )
