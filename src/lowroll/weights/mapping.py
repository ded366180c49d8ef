"""The names under which a checkpoint may hold a model's tensors, and where each belongs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from lowroll.planning import CheckpointTensor, Entry, Plan, Role
from lowroll.planning.modules import module_of
from lowroll.planning.wrappers import text_name


@dataclass(frozen=True)
class WeightMapping:
    """Where a named tensor lies in an entry, and whether its matrices are [K, N] on disk."""

    entry: Entry
    piece: CheckpointTensor
    transposed: bool = False

    @property
    def is_stack(self) -> bool:
        return self.entry.is_matrix and len(self.piece.shape) == 3

    @property
    def experts(self) -> range:
        """Those that it holds. Whatever is not a stack of experts counts as expert 0."""
        first = self.piece.expert or 0
        return range(first, first + (self.piece.shape[0] if self.is_stack else 1))

    @property
    def halves(self) -> range:
        """Those that it holds: 0 is the gate, or all of an unfused matrix; 1 the up projection."""
        half = self.piece.part
        return range(self.entry.parts) if half is None else range(half, half + 1)


def parent_of(name: str) -> str:
    """The module that holds a layer, given the layer's weight."""
    return module_of(name).rpartition(".")[0]


def saved_mappings(entry: Entry) -> list[WeightMapping]:
    """As transformers saves the entry."""
    return [WeightMapping(entry, piece, entry.transposed) for piece in entry.pieces]


def experts_module(entry: Entry) -> str:
    """What servers call the module that holds these experts."""
    piece = entry.pieces[0]
    parent = parent_of(piece.name)
    if piece.expert is not None:
        return parent.replace(f".experts.{piece.expert}", ".experts")
    return parent if parent.endswith(".experts") else f"{parent}.experts"


def unstacked_mappings(entry: Entry, module: str) -> Iterator[WeightMapping]:
    """An [N, K] matrix for each expert and projection, as llm-compressor names them."""
    count, *shape = entry.part_shape
    leaf = module_of(entry.name).rpartition(".")[2]
    for expert in range(count):
        for half, projection in enumerate(("gate_proj", "up_proj") if entry.parts == 2 else [leaf]):
            name = f"{module}.{expert}.{projection}.weight"
            yield WeightMapping(
                entry,
                CheckpointTensor(name, tuple(shape), expert, half if entry.parts == 2 else None),
            )


class WeightMap:
    """Finds a tensor's place by any accepted name.

    It may be named as on disk or as in memory, with experts taken apart, and as in a multimodal
    model or in its text part.
    """

    def __init__(self, plan: Plan) -> None:
        self._exact: dict[str, WeightMapping] = {}
        for entry in plan.entries:
            found: list[WeightMapping] = []
            if entry.role is Role.EXPERTS:
                for module in {experts_module(entry), parent_of(entry.name)}:
                    found += unstacked_mappings(entry, module)
            for name in (entry.name, *entry.tied):
                found.append(
                    WeightMapping(entry, CheckpointTensor(name, entry.shape), entry.transposed)
                )
            self._exact |= {place.piece.name: place for place in (*found, *saved_mappings(entry))}

    @cached_property
    def _in_text_part(self) -> dict[str, WeightMapping]:
        return {text_name(name): place for name, place in self._exact.items()}

    def get(self, name: str) -> WeightMapping | None:
        return self._exact.get(name) or self._in_text_part.get(text_name(name))

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None
