"""The weights that the kernels read: built from named tensors by the plan, and replaced whole."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError, listing, suggestion
from lowroll.formats import QuantizedTensor
from lowroll.kernels import Backend, Precision, Weight, check_finite, check_tensor
from lowroll.planning import Entry, Piece, Plan, Role


class Weights:
    """Every layer looks its weights up here, by their names in the stock model.

    Attributes:
        matrices: each matrix's parts, in the backend's layout: one, or gate and up.
        vectors: norms and biases, in fp32.
    """

    def __init__(self, plan: Plan, backend: Backend, quantize_activations: bool) -> None:
        self.plan, self.backend, self.quantize_activations = plan, backend, quantize_activations
        self.matrices: dict[str, list[Weight]] = {}
        self.vectors: dict[str, Tensor] = {}

    @property
    def nbytes(self) -> int:
        parts = {id(part): part for matrix in self.matrices.values() for part in matrix}
        held: list[Weight | Tensor] = [*parts.values(), *self.vectors.values()]
        return sum(each.nbytes for each in held)

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take a whole model, named as on disk or as in memory, one tensor at a time.

        The new weights are staged apart. If any is refused, the old ones stay as they were.
        """
        staging = _Staging(self)
        for item in tensors:
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise LowrollError(f"Expected (name, tensor) pairs, not {type(item).__name__}.")
            staging.receive(*item)
        staging.check_complete()
        self.matrices, self.vectors = staging.matrices, staging.vectors


class _Staging:
    def __init__(self, weights: Weights) -> None:
        self.plan, self.backend = weights.plan, weights.backend
        self.quantize_activations = weights.quantize_activations
        self.matrices: dict[str, list[Weight]] = {}
        self.vectors: dict[str, Tensor] = {}
        self.places: dict[str, tuple[Entry, Piece]] = {}
        self.filled: dict[str, np.ndarray] = {}
        self.tied: dict[str, tuple[str, Tensor]] = {}
        for entry in self.plan.entries:
            wholes = [Piece(name, entry.shape) for name in (entry.name, *entry.tied)]
            self.places |= {piece.name: (entry, piece) for piece in (*wholes, *entry.pieces)}
            experts = entry.part_shape[0] if entry.is_matrix else 1
            self.filled[entry.name] = np.zeros((experts, entry.parts), bool)

    def _region(self, entry: Entry, piece: Piece) -> np.ndarray:
        """A view of the flags, by expert and part, for what this piece holds."""
        experts, parts = (
            slice(None) if index is None else slice(index, index + 1)
            for index in (piece.expert, piece.part)
        )
        return self.filled[entry.name][experts, parts]

    def receive(self, name: str, tensor: Tensor) -> None:
        if not isinstance(name, str) or name not in self.places:
            raise LowrollError(
                f"Unknown tensor {name!r}: this {self.plan.model_type} model has none of that "
                f"name.{suggestion(name, self.places)}"
            )
        entry, piece = self.places[name]
        check_tensor(tensor, name)
        if tensor.shape != piece.shape:
            raise LowrollError(
                f"The tensor {name} has the shape {list(tensor.shape)}, but the model's "
                f"configuration calls for {list(piece.shape)}."
            )
        tensor = tensor.detach().cpu()
        if entry.tied and self._repeats_its_twin(entry, name, tensor):
            return
        region = self._region(entry, piece)
        if region.any():
            raise LowrollError(f"The tensor {name} was given twice.")
        if not entry.scheme:
            check_finite(tensor, name)
        if entry.is_matrix:
            self._write_matrix(entry, piece, tensor)
        else:
            self.vectors[entry.name] = tensor.to(torch.float32, copy=True).contiguous()
        region[:] = True

    def _repeats_its_twin(self, entry: Entry, name: str, tensor: Tensor) -> bool:
        first_name, first = self.tied.setdefault(entry.name, (name, tensor))
        if first_name != name and not torch.equal(first, tensor):
            check_finite(tensor, name)
            raise LowrollError(
                f"The configuration ties {name} to {first_name}, but their values differ. "
                "If they are meant to, set tie_word_embeddings to false."
            )
        return first_name != name

    def _write_matrix(self, entry: Entry, piece: Piece, tensor: Tensor) -> None:
        if entry.name not in self.matrices:
            kept_as = torch.float32 if entry.role is Role.ROUTER else torch.bfloat16
            rounds_input = self.quantize_activations and entry.scheme is not None
            precision = Precision(entry.scheme or kept_as, rounds_input)
            parts = [self.backend.allocate(entry.part_shape, precision) for _ in range(entry.parts)]
            self.matrices |= dict.fromkeys((entry.name, *entry.tied), parts)
        targets = self.matrices[entry.name]
        if piece.part is not None:
            targets = [targets[piece.part]]
        stack = tensor if tensor.ndim == 3 else tensor[None]
        for target, part in zip(targets, stack.chunk(len(targets), dim=1), strict=True):
            source: Tensor | QuantizedTensor = part
            if entry.scheme:
                source = self.backend.quantize(part, entry.scheme)
                if not source.scale.isfinite().all():
                    check_finite(tensor, piece.name)
            target.write(piece.expert or 0, source)

    def check_complete(self) -> None:
        missing = [
            piece.name
            for entry in self.plan.entries
            for piece in entry.pieces
            if not self._region(entry, piece).all()
        ]
        if missing:
            raise LowrollError(f"The weights are incomplete; missing: {listing(missing)}.")
