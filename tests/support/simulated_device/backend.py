"""The device's kernels, which lowroll takes for Triton's.

Each operation of `Backend`, and each method of a weight, is one launch: the reference backend runs
on the inner tensors, and whatever it does there is hidden from the device's rules.
"""

import copy
import dataclasses
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch
from torch import Tensor

from lowroll.kernels import Backend, reference, selection

from simulated_device import recording
from simulated_device.tensors import (
    DEVICE,
    HOST,
    SimulatedTensor,
    is_on_device,
    refuse,
    wait_for_device,
)


def _map(function, value):
    """Apply a function to each tensor and weight within tuples, lists and dataclasses."""
    if isinstance(value, Tensor | SimulatedWeight):
        return function(value)
    if isinstance(value, tuple | list):
        items = [_map(function, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and _leaves(vars(value)):
        fields = (field.name for field in dataclasses.fields(value))
        return dataclasses.replace(value, **{f: _map(function, getattr(value, f)) for f in fields})
    return value


def _leaves(value):
    leaves = []
    _map(lambda leaf: leaves.append(leaf) or leaf, value)
    return leaves


def _operand(name, x):
    """Return what a kernel reads of a tensor or a weight, which must be on the device."""
    is_weight = isinstance(x, SimulatedWeight)
    if x.device.type != DEVICE.type and (is_weight or x.numel()):
        refuse(f"The kernel {name} cannot read an argument on {x.device}.")
    if is_weight:
        return x.as_launched()
    return (x.inner if is_on_device(x) else x).detach()


def launch(name, function, /, *args, **kwargs):
    """Run a function of host tensors as one kernel, whose results are new tensors on the device."""
    args, kwargs = _map(partial(_operand, name), (args, kwargs))

    def run():
        with recording.recording_into(None):
            return function(*args, **kwargs)

    result = _map(lambda x: x.clone(memory_format=torch.contiguous_format), run())
    if recording.is_capturing():
        recording.record(lambda: _leaves(run()), [x.detach() for x in _leaves(result)])
    return _map(SimulatedTensor, result)


class SimulatedWeight:
    """A reference weight that lies, as Triton's does, on torch's default device."""

    def __init__(self, shape, storage, quantizer=None):
        self.device = torch.get_default_device()
        self.quantizer = quantizer
        self._adapter = None
        with HOST:
            self._plain = reference.allocate(shape, storage)

    def as_launched(self):
        """Return the weight as a launch holds it: values by address, a static scale by value."""
        plain = copy.copy(self._plain)
        plain.adapter = _map(partial(_operand, "with an adapter"), self._adapter)
        if quantizer := self.quantizer:
            if not quantizer.is_observing:
                quantizer = dataclasses.replace(quantizer, static=copy.copy(quantizer.static))
            plain.quantizer = lambda x: quantizer(SimulatedTensor(x)).inner
        return plain

    def adapted(self, adapter):
        """Share this weight's values, with an adapter that each launch reads by address."""
        other = copy.copy(self)
        other._adapter = adapter
        return other

    def write(self, first, source):
        wait_for_device("new weights")
        self._plain.write(first, _map(lambda x: x.detach().to(HOST, copy=True), source))

    def assign(self, other):
        for index in range(len(self._plain.matrices)):
            self.write(index, other._plain.read(index))

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(member := getattr(self._plain, name)):
            return partial(launch, name, getattr(type(self._plain), name), self)
        return member


def install():
    """Put these kernels in the place of Triton's."""
    kernels = module_from_spec(ModuleSpec("lowroll.kernels.triton", None))
    for name in dir(Backend):
        if not name.startswith("_"):
            setattr(kernels, name, partial(launch, name, getattr(reference, name)))
    kernels.allocate = SimulatedWeight
    sys.modules[kernels.__name__] = kernels

    triton = selection._BUILT_IN["triton"]
    supports = dataclasses.replace(triton.supports, devices=(DEVICE.type,))
    selection._BUILT_IN["triton"] = dataclasses.replace(triton, supports=supports)
    selection.find_spec = lambda name: kernels.__spec__
