"""Choosing kernels for a model, and saying why the others do not fit."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

import torch

from lowroll.errors import LowrollError, check_choice, short_message
from lowroll.kernels.interface import Backend, FusedKernels, MoeKernels
from lowroll.kernels.supports import ASSUMED_FUNCTIONS, Requirements, Supports
from lowroll.utils.devices import DEVICE_CHOICES, resolve_device
from lowroll.utils.isolation import warn

ENTRY_POINTS = "lowroll.backends"


@dataclass(frozen=True, kw_only=True)
class MoeBackend:
    """Kernels for MoE blocks. A third party's is an entry point in the group `lowroll.backends`.

    Attributes:
        supports: what they honour.
        load: imports them, once they are chosen. docs/routing.md says what it must return.
        speed: a rough ratio to lowroll's CPU kernels. `auto` takes the highest that fits.
    """

    supports: Supports
    load: Callable[[], Any]
    speed: float = 1.0


@dataclass(frozen=True)
class Verdict:
    """A backend's fit to a model.

    `reasons` rule the backend out. `routing_reasons` rule out only its own routing.
    """

    backend: str
    reasons: tuple[str, ...]
    routing_reasons: tuple[str, ...]

    def document(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "reasons": self.reasons,
            "routing_reasons": self.routing_reasons,
        }


@dataclass(frozen=True)
class Kernels:
    """The chosen kernels: `moe` for routed experts, `router` to pick them, `base` for all else."""

    name: str
    base: Backend
    moe: MoeKernels
    router: Backend
    device: torch.device
    fused: FusedKernels | None = None


def load_backend(name: str) -> Backend:
    """Import a built-in backend. That waits until it is chosen, as Numba takes a while."""
    return import_module(f"lowroll.kernels.{name}")


def _is_gpu(device_type: str) -> bool:
    """Say whether a type of device is one whose kernels are Triton's."""
    return device_type != "cpu" and device_type in _BUILT_IN["triton"].supports.devices


def kernel_device(device: str | torch.device) -> torch.device:
    """Resolve a device name, and refuse a device for which lowroll has no kernels."""
    resolved = resolve_device(device)
    if resolved.type != "cpu" and not _is_gpu(resolved.type):
        raise LowrollError(f"lowroll has no kernels for {resolved}; choose {DEVICE_CHOICES}.")
    return resolved


def backend_for(device: torch.device) -> Backend:
    """Choose the kernels for some operations outside any engine, by the device of their tensors."""
    if _is_gpu(device.type) and find_spec("triton"):
        return load_backend("triton")
    return load_backend("cpu" if device.type == "cpu" else "reference")


def _built_in(name: str, speed: float, **supports: Any) -> MoeBackend:
    declared = Supports(functions=(*ASSUMED_FUNCTIONS, "gelu_tanh"), sparsemixer=True, **supports)
    return MoeBackend(supports=declared, load=lambda: load_backend(name), speed=speed)


_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_TRITON_SPEED, _TRITON_DEVICES = (0.0001, ("cuda", "cpu")) if _INTERPRETED else (1.0, ("cuda",))
_BUILT_IN = {
    "cpu": _built_in("cpu", 1.0, block_multiple=(64, 128)),
    "triton": _built_in("triton", _TRITON_SPEED, devices=_TRITON_DEVICES, block_multiple=(1, 128)),
    "reference": _built_in("reference", 0.001),
}


def _installed() -> dict[str, MoeBackend | str]:
    """Map each backend's name to the backend, or to why it could not be loaded."""
    backends: dict[str, MoeBackend | str] = dict(_BUILT_IN)
    for point in entry_points(group=ENTRY_POINTS):
        try:
            backend = point.load()
        except Exception as error:  # whatever another package's import raises
            backend = f"its entry point {point.value} cannot be loaded: {short_message(error)}"
        if not isinstance(backend, MoeBackend | str):
            backend = f"its entry point {point.value} is not a lowroll.MoeBackend"
        backends.setdefault(point.name, backend)
    return backends


def _distinct(lists: Iterable[list[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reason for reasons in lists for reason in reasons))


def _base_of(name: str, needs: Requirements) -> str:
    """Name the built-in backend that runs all but the experts."""
    return name if name in _BUILT_IN else "triton" if _is_gpu(needs.device) else "cpu"


def _judge(name: str, backend: MoeBackend | str, needs: Requirements) -> Verdict:
    if isinstance(backend, str):
        return Verdict(name, (backend,), ())
    supports = backend.supports
    base = _BUILT_IN[_base_of(name, needs)].supports
    reasons = [
        supports.against_device(needs.device),
        *map(supports.against_experts, needs.moes),
        *map(base.against_precision, needs.linears),
        [] if needs.moes or name in _BUILT_IN else ["it runs experts, and the model has none"],
    ]
    return Verdict(name, _distinct(reasons), _distinct(map(supports.against_routing, needs.moes)))


def judge_backends(needs: Requirements) -> list[Verdict]:
    """Judge every backend, the fastest first."""
    backends = sorted(_installed().items(), key=lambda item: -getattr(item[1], "speed", 0))
    return [_judge(name, backend, needs) for name, backend in backends]


def pick_backend(name: str, needs: Requirements) -> Verdict:
    """Pick a backend. A named one fits whole or is refused; `auto` may route outside its pick."""
    judged = {verdict.backend: verdict for verdict in judge_backends(needs)}
    check_choice("backend", name, ["auto", *judged])
    if name == "auto":
        if fitting := [verdict for verdict in judged.values() if not verdict.reasons]:
            return fitting[0]
        lines = (f"{v.backend}: {'; '.join(v.reasons)}." for v in judged.values())
        raise LowrollError(" ".join(["No backend can run this model.", *lines]))
    verdict = judged[name]
    if reasons := verdict.reasons + verdict.routing_reasons:
        remedy = "" if verdict.reasons else " The backend 'auto' would route outside it."
        raise LowrollError(
            f"The backend {name} cannot run this model: {'; '.join(reasons)}.{remedy}"
        )
    return verdict


def choose_kernels(name: str, needs: Requirements, device: str | torch.device = "cpu") -> Kernels:
    """Pick a backend for a model and load it."""
    verdict = pick_backend(name, needs)
    device = resolve_device(device)
    if name == "auto" and verdict.backend == "reference":
        reasons = "; ".join(_judge("cpu", _BUILT_IN["cpu"], needs).reasons)
        warn(f"Using the slow reference backend, not cpu: {reasons}.")
    backend = _installed()[verdict.backend]
    assert isinstance(backend, MoeBackend)
    base_name = _base_of(verdict.backend, needs)
    if base_name == "triton" and not find_spec("triton"):
        raise LowrollError(f"Kernels for {device} need Triton: install lowroll's `gpu` extra.")
    base = load_backend(base_name)
    moe = backend.load()
    router = base if verdict.routing_reasons else moe
    fused = moe if verdict.backend == "cpu" else None
    return Kernels(verdict.backend, base, moe, router, device, fused)
