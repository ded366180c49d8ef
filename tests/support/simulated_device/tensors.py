"""Tensors on torch's spare device type. Each keeps its values in a tensor on the host."""

import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from simulated_device import recording

aten = torch.ops.aten

_NAME = "sim"
torch.utils.rename_privateuse1_backend(_NAME)
DEVICE = torch.device(_NAME, 0)
HOST = torch.device("cpu")

_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COMPARE_METADATA = {"is_set_to", "_has_compatible_shallow_copy_type", "is_same_size"}
_library = torch.library.Library("aten", "IMPL")  # whose kernels last as long as it does
_backward_errors = []


class DeviceError(RuntimeError):
    """Something that CUDA would refuse."""


class SimulatedTensor(Tensor):
    """A tensor on the device. `inner` has its values, with the same strides and aliases."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        return cls._make_wrapper_subclass(
            cls, inner.shape, **layout, dtype=inner.dtype, device=DEVICE
        )

    def __init__(self, inner):
        self.inner = inner
        torch._C._set_conj(self, inner.is_conj())  # Llama 4 rotates with complex numbers.

    def __repr__(self):
        return f"SimulatedTensor({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    # With these two, `Module.to` changes a parameter in place, so that ties hold as on a GPU.
    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return SimulatedTensor(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, *args, **(kwargs or {}))


def is_on_device(x):
    return isinstance(x, SimulatedTensor)


def refuse(message):
    """Raise a DeviceError. In a backward pass, where torch would abort, it is raised afterwards."""
    if torch._C._current_graph_task_id() == -1:
        raise DeviceError(message)
    _backward_errors.append(DeviceError(message))


def wait_for_device(reason):
    """Note that the host waits for the device, or copies to it, which no graph can hold."""
    if recording.is_capturing():
        refuse(f"The host cannot wait during a capture, as it would for {reason}.")


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _check(operation, args, kwargs):
    """Apply CUDA's rules for tensors on the host, and for operations that wait."""
    name = operation.overloadpacket.__name__
    on_host = [x for x in _tensors_in((args, kwargs)) if not is_on_device(x)]
    if name in _COPIES:
        if args[0].numel() and (on_host or kwargs.get("device", DEVICE).type == "cpu"):
            wait_for_device("a copy")
        return
    if name in _INDEXING and is_on_device(args[0]):
        indices = _tensors_in(args[1])
        fills = name != "index" and len(indices) == 1 and args[2].is_cpu and not args[2].ndim
        if any(x.is_cpu or (x.dtype is torch.bool and not fills) for x in indices):
            wait_for_device("a mask, or indices on the host")
        on_host = [x for x in args[2:3] if not is_on_device(x)]
    elif _READS_VALUES & set(operation.tags) and kwargs.get("output_size") is None:
        wait_for_device(operation)
    # A single number on the host may be read, but not written.
    written = kwargs.get("out", args[0]) if operation._schema.is_mutable else None
    if any(x.ndim or x is written for x in on_host) or kwargs.get("generator") is not None:
        refuse(f"Expected all tensors on one device, but {operation} got {DEVICE} and cpu.")


def _inner(x):
    return x.inner if is_on_device(x) else x


def _as_captured(x):
    """Fix what a graph holds of an operand: its address and shape, or a host number's value."""
    return x.inner.detach() if is_on_device(x) else x.clone()


def _dispatch(operation, *args, **kwargs):
    """Run one of torch's operations on the inner tensors."""
    name = operation.overloadpacket.__name__
    if name in _COMPARE_METADATA:
        return all(map(is_on_device, args)) and operation(*map(_inner, args))
    if name == "_foreach_copy_":  # between devices, CUDA's copies one tensor at a time
        for target, source in zip(*args[:2], strict=True):
            target.copy_(source)
        return None
    _check(operation, args, kwargs)
    stays = (kwargs.get("device") or DEVICE).type == _NAME
    if stays and "device" in kwargs:
        kwargs["device"] = HOST

    def run(operands):
        return _HOST_VERSIONS.get(name, operation)(*operands[0], **operands[1])

    is_work = not (operation.is_view or torch.Tag.inplace_view in operation.tags or "empty" in name)
    is_recorded = is_work and recording.is_capturing()
    captured = tree_map_only(Tensor, _as_captured, (args, kwargs)) if is_recorded else None
    result = run(tree_map_only(Tensor, _inner, (args, kwargs)))
    if is_recorded:
        outputs = [x.detach() for x in _tensors_in(result)]
        recording.record(lambda: _tensors_in(run(captured)), outputs)

    operands = _tensors_in((args, kwargs)) if operation._schema.is_mutable else []
    written = {id(_inner(x)): x for x in operands}

    def outer(inner):
        if id(inner) not in written:
            return SimulatedTensor(inner) if stays else inner
        x = written[id(inner)]
        if (x.shape, x.stride()) != (inner.shape, inner.stride()):
            with torch._C._DisableTorchDispatch():
                x.data = SimulatedTensor(inner)
        return x

    return tree_map_only(Tensor, outer, result)


def _copy_literal(source, target, non_blocking=False):
    """Fill the result of `torch.tensor(values, device=...)`, which bypasses tensor subclasses."""
    return _dispatch(aten.copy_.default, target, source)


def _histc(x, *bins):
    return torch.histc(x.double(), *bins).to(x.dtype)


# These take types on CUDA that they do not take on the CPU.
_HOST_VERSIONS = {"histc": _histc}


def _raising_afterwards(run_backward):
    @functools.wraps(run_backward)
    def run(*args, **kwargs):
        gradients = run_backward(*args, **kwargs)
        if _backward_errors and torch._C._current_graph_task_id() == -1:
            first = _backward_errors[0]
            _backward_errors.clear()
            raise first
        return gradients

    return run


def install():
    """Register the device. torch builds its other factories on the two that are given here."""
    _setup_privateuseone_for_python_backend(_NAME)
    for factory in (aten.empty.memory_format, aten.empty_strided.default):
        _library.impl(factory, functools.partial(_dispatch, factory), "PrivateUse1")
    _library.impl("_copy_from", _copy_literal, "PrivateUse1")
    torch.autograd.set_multithreading_enabled(False)
    torch.autograd._engine_run_backward = _raising_afterwards(torch.autograd._engine_run_backward)
    # Activation checkpointing restores autocast, which asks the device for its types.
    getattr(torch, _NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
