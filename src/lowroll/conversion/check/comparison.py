"""Each weight against the one that it was made from, whatever the layout and format of either."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowroll.checkpoint.inventory import StoredWeight
from lowroll.conversion.check.report import Problem, Sighting
from lowroll.conversion.check.structure import ROUTING, layout_fault
from lowroll.conversion.check.subject import Subject, Values, located
from lowroll.conversion.check.values import ROUNDED_BIAS
from lowroll.errors import LowrollError
from lowroll.formats import E2M1, E4M3, QuantizedTensor
from lowroll.planning import Role
from lowroll.planning.wrappers import text_name

LARGE_ERROR = Problem(
    "large-error",
    "Weights differ from the source by far more than their format explains.",
    "Make sure that this is their source; if so, convert again.",
)
CHANGED = Problem(
    "changed-weight",
    "Weights that are not quantized differ from the source.",
    "Make sure that this is their source; if so, convert again.",
)
DROPPED = Problem(
    "dropped-prediction-layer",
    "The source has multi-token prediction layers, and these of their tensors are absent.",
    "Convert again from the source; lowroll carries them over.",
)

# The largest relative error of a matrix, and of any one row. Rounding gives a matrix about 0.027
# in E4M3 and up to 0.12 in E2M1; a row under one outlier may reach 0.125 and 0.37.
_LIMITS = {E4M3: (0.07, 0.15), E2M1: (0.25, 0.5)}
_BAND = 2**20  # values decoded at once


@dataclass(frozen=True)
class _Difference:
    """Of one matrix: each row's squared error and squared norm, and whether a cast explains it."""

    errors: Tensor
    norms: Tensor
    is_cast: bool

    @property
    def overall(self) -> float:
        return _relative(self.errors.sum().item(), self.norms.sum().item())

    @property
    def worst_row(self) -> float:
        """A row far smaller than the others may vanish under a scale that it shares with them."""
        sizes = self.norms.clamp(min=self.norms.mean().item())
        return (self.errors / sizes).nan_to_num(0.0, 1.0).max().sqrt().item()


def _relative(error: float, norm: float) -> float:
    return math.sqrt(error / norm) if norm else float(error > 0)


class Comparison:
    """Refuses a source that is unsound or of another model.

    Attributes:
        errors: the relative error of each weight compared so far.
    """

    def __init__(self, subject: Subject, source: Subject) -> None:
        _check_same_model(subject, source)
        with _blaming(source):
            source.checkpoint.inventory(source.layout)
        self.errors: dict[str, float] = {}
        self._subject, self._source = subject, source
        self._named = {stored.name: stored for stored in source.weights}
        self._placed = {
            (place.entry.name, expert, half): stored
            for stored in reversed(source.weights)
            if (place := stored.place)
            for expert in place.experts
            for half in place.halves
        }

    def dropped(self) -> Iterator[Sighting]:
        """Find what is gone of the source's prediction layers, however experts are laid out."""
        ours = {_up_to_experts(stray.name) for stray in self._subject.inventory.strays}
        for stray in self._source.inventory.strays:
            if self._source.extras.predicts(stray.name) and _up_to_experts(stray.name) not in ours:
                yield DROPPED.at(stray.name)

    def compare(self, stored: StoredWeight) -> Iterator[Sighting]:
        """For a weight that can be decoded. One that the source lacks is a stray, and is passed."""
        pairs = self._by_place(stored) if located(stored).place else self._by_name(stored)
        with _blaming(self._source):
            differences = [_difference(ours, theirs) for ours, theirs in pairs]
            norm = sum(each.norms.sum().item() for each in differences)
            if not math.isfinite(norm):
                raise LowrollError(f"Its {stored.name} holds NaN or infinity.")
        if differences:
            error = _relative(sum(each.errors.sum().item() for each in differences), norm)
            self.errors[stored.name] = error
            yield from _judge(stored, differences, error)

    def _by_place(self, stored: StoredWeight) -> Iterator[tuple[Values, Values]]:
        assert stored.place
        for expert, half, values in self._subject.matrices(stored):
            twin = self._placed.get((stored.place.entry.name, expert, half))
            if twin and located(twin).place:
                theirs = self._source.matrices(twin, range(expert, expert + 1))
                yield values, next(each.values for each in theirs if each.half == half)

    def _by_name(self, stored: StoredWeight) -> Iterator[tuple[Values, Values]]:
        twin = self._named.get(stored.name)
        if twin is None and stored.place and not stored.place.piece.rearranged:
            twin = self._placed.get((stored.place.entry.name, 0, 0))
        if twin and twin.codes and layout_fault(self._source, twin) is None:
            both = zip(self._subject.matrices(stored), self._source.matrices(twin), strict=False)
            for (*_, ours), (*_, theirs) in both:
                if ours.shape == theirs.shape and 0 not in ours.shape:
                    yield ours, theirs


def _up_to_experts(name: str) -> str:
    return text_name(name).partition(".experts.")[0]


@contextmanager
def _blaming(source: Subject) -> Iterator[None]:
    try:
        yield
    except LowrollError as error:
        raise LowrollError(f"Cannot compare with the source {source.location}. {error}") from error


def _check_same_model(subject: Subject, source: Subject) -> None:
    ours, theirs = ({e.name: list(e.shape) for e in s.layout.entries} for s in (subject, source))
    kinds = source.layout.model_type, subject.layout.model_type
    if kinds[0] != kinds[1]:
        reason = f"it is a {kinds[0]} model, not {kinds[1]}"
    elif name := next((n for n in ours | theirs if ours.get(n) != theirs.get(n)), None):
        reason = f"its {name} is {theirs.get(name, 'absent')}, not {ours.get(name, 'absent')}"
    else:
        return
    raise LowrollError(
        f"{source.config_path} describes another model than {subject.location}: {reason}."
    )


def _judge(
    stored: StoredWeight, differences: list[_Difference], error: float
) -> Iterator[Sighting]:
    name, role = stored.name, stored.place and stored.place.entry.role
    if stored.quantized:
        assert stored.rule
        matrix_limit, row_limit = _LIMITS[stored.rule.scheme.element]
        if (worst := max(each.overall for each in differences)) > matrix_limit:
            yield LARGE_ERROR.at(name, f"{name} is off by {worst:.1%}.")
        elif (worst := max(each.worst_row for each in differences)) > row_limit:
            yield LARGE_ERROR.at(name, f"A row of {name} is off by {worst:.1%}.")
    elif error and (role in ROUTING or not all(each.is_cast for each in differences)):
        problem = ROUNDED_BIAS if role is Role.ROUTER_BIAS else CHANGED
        yield problem.at(name, f"{name} differs from the source by {error:.3g} of its norm.")


def _difference(ours: Values, theirs: Values) -> _Difference:
    _, rows, columns = ours.shape
    quantized = [each for each in (ours, theirs) if isinstance(each, QuantizedTensor)]
    height = math.lcm(*(each.scheme.block[0] or 1 for each in quantized))
    step = height * max(1, _BAND // (height * columns))
    errors, norms, is_cast = [], [], isinstance(ours, Tensor)
    for start in range(0, rows, step):
        a, b = (_rows(each, start, start + step) for each in (ours, theirs))
        if is_cast and isinstance(ours, Tensor):
            # Another dequantizer may round its product once more than ours does.
            slack = torch.finfo(ours.dtype).eps if quantized else 0.0
            is_cast = torch.allclose(a, b.to(ours.dtype).float(), rtol=slack, atol=0.0)
        # In fp64, since a wrong scale can make the squares overflow fp32.
        errors.append(torch.linalg.vector_norm(a - b, dim=1, dtype=torch.float64) ** 2)
        norms.append(torch.linalg.vector_norm(b, dim=1, dtype=torch.float64) ** 2)
    largest = torch.finfo(torch.float32).max ** 2
    return _Difference(torch.cat(errors).nan_to_num(largest, largest), torch.cat(norms), is_cast)


def _rows(values: Values, start: int, stop: int) -> Tensor:
    """Some rows of a [1, N, K], in fp32. `start` lies on a block's edge."""
    if isinstance(values, Tensor):
        return values[0, start:stop].float()
    scale = values.scale
    if height := values.scheme.block[0]:
        scale = scale[:, start // height : -(-stop // height)]
    return replace(values, codes=values.codes[:, start:stop], scale=scale).dequantize()[0]
