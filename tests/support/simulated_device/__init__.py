"""A second device for machines without a GPU. Its values are real, and its rules are CUDA's.

It cannot be removed from a process, so its tests run in one of their own, with SIMULATED_DEVICE=1.
It has no streams, no memory limit and no collectives, and it runs no Triton code.
"""

from simulated_device import backend, graphs, tensors
from simulated_device.tensors import DEVICE, DeviceError, SimulatedTensor

__all__ = ["DEVICE", "DeviceError", "SimulatedTensor", "install"]


def install():
    """Give torch the device, and give lowroll its kernels and its graphs."""
    tensors.install()
    backend.install()
    graphs.install()
