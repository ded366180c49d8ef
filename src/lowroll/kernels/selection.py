"""Choosing kernels for a model, and saying why the others do not fit."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

import torch

from lowroll.errors import LowrollError, check_choice, short_message
from lowroll.kernels.interface import Backend, FusedKernels, MoeKernels
from lowroll.kernels.probes import Probe, probes_for
from lowroll.kernels.supports import Requirements, Supports
from lowroll.utils.devices import resolve_device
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
    """`reasons` rule a backend out. `routing_reasons` rule out only its own routing."""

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
    """The choice: `moe` for routed experts, `router` to choose them, and `base` for all else."""

    name: str
    base: Backend
    moe: MoeKernels
    router: Backend
    device: torch.device
    fused: FusedKernels | None = None


def select_backend(name: str) -> Backend:
    """One of our own. Each is imported only when it is chosen: Numba takes a while."""
    return import_module(f"lowroll.kernels.{name}")


def _vetted_triton(probes: Iterable[Probe], device: torch.device) -> Backend:
    if not find_spec("triton"):
        raise LowrollError(f"Kernels for {device} need Triton: install lowroll's `gpu` extra.")
    import_module("lowroll.kernels.triton.vetting").vet(probes, device)
    return select_backend("triton")


def backend_for(device: torch.device, *probes: Probe) -> Backend:
    """Choose the kernels for some operations outside any engine, by the device of their tensors."""
    if device.type == "cuda" and find_spec("triton"):
        return _vetted_triton(probes, device)
    return select_backend("cpu" if device.type == "cpu" else "reference")


_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_OWN = {
    "cpu": MoeBackend(
        supports=Supports(block_multiple=(64, 128)), load=partial(select_backend, "cpu")
    ),
    "triton": MoeBackend(
        supports=Supports(devices=("cuda", *["cpu"] * _INTERPRETED), block_multiple=(1, 128)),
        load=partial(select_backend, "triton"),
        speed=0.0001 if _INTERPRETED else 1.0,
    ),
    "reference": MoeBackend(
        supports=Supports(), load=partial(select_backend, "reference"), speed=0.001
    ),
}


def _installed() -> dict[str, MoeBackend | str]:
    """Every backend, or why it could not be loaded."""
    found: dict[str, MoeBackend | str] = dict(_OWN)
    for point in entry_points(group=ENTRY_POINTS):
        try:
            backend = point.load()
        except Exception as error:  # whatever another package's import raises
            backend = f"its entry point {point.value} cannot be loaded: {short_message(error)}"
        if not isinstance(backend, MoeBackend | str):
            backend = f"its entry point {point.value} is not a lowroll.MoeBackend"
        found.setdefault(point.name, backend)
    return found


def _distinct(lists: Iterable[list[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reason for reasons in lists for reason in reasons))


def _base_of(name: str, needs: Requirements) -> str:
    """Whose kernels do all but the experts."""
    return name if name in _OWN else "triton" if needs.device == "cuda" else "cpu"


def _judge(name: str, backend: MoeBackend | str, needs: Requirements) -> Verdict:
    if isinstance(backend, str):
        return Verdict(name, (backend,), ())
    supports, base = backend.supports, _OWN[_base_of(name, needs)].supports
    reasons = [
        supports.against_device(needs.device),
        *map(supports.against_experts, needs.moes),
        *map(base.against_precision, needs.linears),
        [] if needs.moes or name in _OWN else ["it runs experts, and the model has none"],
    ]
    return Verdict(name, _distinct(reasons), _distinct(map(supports.against_routing, needs.moes)))


def verdicts(needs: Requirements) -> list[Verdict]:
    """Of every backend, the fastest first."""
    backends = sorted(_installed().items(), key=lambda item: -getattr(item[1], "speed", 0))
    return [_judge(name, backend, needs) for name, backend in backends]


def decide(name: str, needs: Requirements) -> Verdict:
    """A named backend fits whole or is refused. `auto` may route outside the one that it takes."""
    judged = {verdict.backend: verdict for verdict in verdicts(needs)}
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
    verdict, device = decide(name, needs), resolve_device(device)
    if verdict.backend == "reference" != name:
        reasons = "; ".join(_judge("cpu", _OWN["cpu"], needs).reasons)
        warn(f"Using the slow reference backend, not cpu: {reasons}.")
    backend = _installed()[verdict.backend]
    assert isinstance(backend, MoeBackend)
    own = _base_of(verdict.backend, needs)
    base = _vetted_triton(probes_for(needs), device) if own == "triton" else select_backend(own)
    moe = backend.load()
    router = base if verdict.routing_reasons else moe
    return Kernels(
        verdict.backend, base, moe, router, device, fused=moe if verdict.backend == "cpu" else None
    )
