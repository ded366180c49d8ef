"""The comparison of each weight with its source, whatever the dialect and format of either."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowroll.checkpoint import StoredWeight
from lowroll.conversion.check import issues
from lowroll.conversion.check.checked import CheckedCheckpoint, Values, without_opaque_mapping
from lowroll.conversion.check.issues import Issue
from lowroll.conversion.check.structure import ROUTING_ROLES, check_headers
from lowroll.errors import LowrollError
from lowroll.formats import E2M1, E4M3, INT4, INT8, QuantizedTensor
from lowroll.planning import Plan, Role
from lowroll.planning.multimodal import multimodal_type, text_name

# The largest relative error of a matrix, and of any one row. Rounding gives a matrix about 0.027
# in E4M3 and up to 0.12 in 4 bits; a row under one outlier may reach 0.125 and 0.37. INT8 gives
# about 0.01, but where one scale covers a row of 8,192, an outlier may cost it 0.34.
_ERROR_LIMITS = {E4M3: (0.07, 0.15), INT8: (0.07, 0.35), E2M1: (0.25, 0.5), INT4: (0.25, 0.5)}
_VALUES_PER_STEP = 2**20  # bounds the memory that decoding takes


@dataclass(frozen=True)
class _MatrixDiff:
    """The difference between one matrix and its source.

    Attributes:
        errors: the squared error of each row.
        norms: the squared norm of each row of the source.
        is_cast: whether a cast of the source to the matrix's dtype explains it.
    """

    errors: Tensor
    norms: Tensor
    is_cast: bool

    @property
    def worst_row(self) -> float:
        """The largest relative error of a row.

        A row counts as of at least average size, as a tiny one may vanish under a shared scale.
        """
        norms = self.norms.clamp(min=self.norms.mean().item())
        return (self.errors / norms).nan_to_num(0.0, 1.0).max().sqrt().item()


def _relative_error(diffs: list[_MatrixDiff]) -> float:
    error = sum(diff.errors.sum().item() for diff in diffs)
    norm = sum(diff.norms.sum().item() for diff in diffs)
    return math.sqrt(error / norm) if norm else float(error > 0)


class SourceComparison:
    """A checkpoint and its source. A source that is invalid or of another model is refused.

    Attributes:
        errors: the relative error of each weight compared so far.
    """

    def __init__(self, ckpt: CheckedCheckpoint, source: CheckedCheckpoint) -> None:
        check_same_model(ckpt.bf16_plan, source.bf16_plan, ckpt.location, source.config_path)
        with _blame_source(source):
            source.reader.inventory(source.bf16_plan)
        self.errors: dict[str, float] = {}
        self._ckpt = ckpt
        self._source = source
        self._source_by_name = {weight.name: weight for weight in source.weights}
        self._source_by_position = {
            (text_name(name), expert, part): weight
            for weight in reversed(source.weights)  # so that the first of any tied weights counts
            if (mapping := weight.mapping)
            for name in (mapping.entry.name, *mapping.entry.tied)
            for expert in mapping.experts
            for part in mapping.parts
        }

    def check_mtp_layers(self) -> Iterator[Issue]:
        """Find what is gone of the source's MTP layers, however experts are stacked."""
        present = {_name_up_to_experts(weight.name) for weight in self._ckpt.inventory.unexpected}
        for name in (weight.name for weight in self._source.inventory.unexpected):
            if self._source.extras.is_mtp(name) and _name_up_to_experts(name) not in present:
                yield issues.DROPPED_MTP_LAYER.at(name)

    def compare(self, weight: StoredWeight) -> Iterator[Issue]:
        """Compare a weight that can be decoded. An unexpected one that the source lacks passes."""
        has_position = without_opaque_mapping(weight).mapping is not None
        pairs = self._pair_by_position(weight) if has_position else self._pair_by_name(weight)
        with _blame_source(self._source):
            diffs = [_diff_matrix(ours, theirs) for ours, theirs in pairs]
            if not all(diff.norms.isfinite().all() for diff in diffs):
                raise LowrollError(f"Its {weight.name} holds NaN or infinity.")
        if diffs:
            self.errors[weight.name] = error = _relative_error(diffs)
            yield from _check_error(weight, diffs, error)

    def _pair_by_position(self, weight: StoredWeight) -> Iterator[tuple[Values, Values]]:
        """Yield each matrix with the source's for the same entry, expert and part."""
        assert weight.mapping
        for expert, part, ours in self._ckpt.matrices(weight):
            original = self._source_by_position.get(
                (text_name(weight.mapping.entry.name), expert, part)
            )
            if original and without_opaque_mapping(original).mapping:
                matrices = self._source.matrices(original, range(expert, expert + 1))
                yield ours, next(matrix.values for matrix in matrices if matrix.part == part)

    def _pair_by_name(self, weight: StoredWeight) -> Iterator[tuple[Values, Values]]:
        """Yield each matrix with the source's of the same name and shape."""
        original = self._source_by_name.get(weight.name)
        if original is None and weight.mapping and not weight.mapping.tensor.rearranged:
            original = self._source_by_position.get((text_name(weight.mapping.entry.name), 0, 0))
        if original and original.codes and check_headers(self._source, original) is None:
            pairs = zip(self._ckpt.matrices(weight), self._source.matrices(original), strict=False)
            for ours, theirs in pairs:
                if ours.values.shape == theirs.values.shape and 0 not in ours.values.shape:
                    yield ours.values, theirs.values


def _name_up_to_experts(name: str) -> str:
    return text_name(name).partition(".experts.")[0]


@contextmanager
def _blame_source(source: CheckedCheckpoint) -> Iterator[None]:
    try:
        yield
    except LowrollError as error:
        raise LowrollError(f"Cannot compare with the source {source.location}. {error}") from error


def check_same_model(plan: Plan, source_plan: Plan, location: str, source: object) -> None:
    """Refuse a source of another type or with other shapes. The last two arguments name the two.

    Either may hold its own copy of a tied head, and either may be the other's text part.
    """
    has_towers = source_plan.model_type == plan.model_type
    ours, theirs = (
        {
            text_name(name): list(entry.shape)
            for entry in each.entries
            if has_towers or entry.role is not Role.TOWER
            for name in (entry.name, *entry.tied)
        }
        for each in (plan, source_plan)
    )
    if multimodal_type(source_plan.model_type) != multimodal_type(plan.model_type):
        reason = f"it is a {source_plan.model_type} model, not {plan.model_type}"
    elif name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
        reason = f"its {name} is {theirs.get(name, 'absent')}, not {ours.get(name, 'absent')}"
    else:
        return
    raise LowrollError(f"{source} describes another model than {location}: {reason}.")


def _check_error(weight: StoredWeight, diffs: list[_MatrixDiff], error: float) -> Iterator[Issue]:
    """Find an error beyond the format's. A kept weight may only be cast, and a router not even."""
    name = weight.name
    if weight.quantized:
        assert weight.rule
        matrix_limit, row_limit = _ERROR_LIMITS[weight.rule.scheme.element]
        if (worst := max(_relative_error([diff]) for diff in diffs)) > matrix_limit:
            yield issues.LARGE_ERROR.at(name, f"{name} is off by {worst:.1%}.")
        elif (worst := max(diff.worst_row for diff in diffs)) > row_limit:
            yield issues.LARGE_ERROR.at(name, f"A row of {name} is off by {worst:.1%}.")
    elif error and (weight.role in ROUTING_ROLES or not all(diff.is_cast for diff in diffs)):
        is_bias = weight.role is Role.ROUTER_BIAS
        issue_type = issues.ROUNDED_BIAS if is_bias else issues.CHANGED_WEIGHT
        yield issue_type.at(name, f"{name} differs from the source by {error:.3g} of its norm.")


def _diff_matrix(ours: Values, theirs: Values) -> _MatrixDiff:
    """Compare two matrices [1, N, K], a band of whole blocks at a time."""
    _, rows, columns = ours.shape
    quantized = [values for values in (ours, theirs) if isinstance(values, QuantizedTensor)]
    height = math.lcm(*(values.scheme.block[0] or 1 for values in quantized))
    step = height * max(1, _VALUES_PER_STEP // (height * columns))
    errors, norms = [], []
    is_cast = isinstance(ours, Tensor)
    for start in range(0, rows, step):
        actual = _read_rows(ours, start, start + step)
        expected = _read_rows(theirs, start, start + step)
        if is_cast and isinstance(ours, Tensor):
            # Another dequantizer may round its product once more than ours does.
            rtol = torch.finfo(ours.dtype).eps if quantized else 0.0
            is_cast = torch.allclose(actual, expected.to(ours.dtype).float(), rtol=rtol, atol=0.0)
        # The norms are in fp64, since a wrong scale can make the squares overflow fp32.
        errors.append(torch.linalg.vector_norm(actual - expected, dim=1, dtype=torch.float64) ** 2)
        norms.append(torch.linalg.vector_norm(expected, dim=1, dtype=torch.float64) ** 2)
    largest = torch.finfo(torch.float32).max ** 2
    return _MatrixDiff(torch.cat(errors).nan_to_num(largest, largest), torch.cat(norms), is_cast)


def _read_rows(values: Values, start: int, stop: int) -> Tensor:
    """Return some rows of a matrix [1, N, K] in fp32. `start` lies on a block's edge."""
    if isinstance(values, Tensor):
        return values[0, start:stop].float()
    scale = values.scale
    if height := values.scheme.block[0]:
        scale = scale[:, start // height : -(-stop // height)]
    return replace(values, codes=values.codes[:, start:stop], scale=scale).dequantize()[0]
