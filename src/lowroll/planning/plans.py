"""The plan: what happens to each tensor, and why."""

import math
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import torch

from lowroll.formats import Scheme, scheme_for

HEAD_SCHEME = scheme_for("int8")
"""The scheme of an LM head that is quantized on request."""
HEAD_SUFFIX = "+int8_head"
"""What such a head adds to the name of a plan's format."""


class Role(Enum):
    """The job of a tensor in its model. Plans give the value as a reason, and store the name."""

    LINEAR = "linear layer"
    EXPERTS = "expert weights"
    ROUTER = "router, which chooses the experts"
    ROUTER_BIAS = "router bias, which chooses the experts"
    ROUTER_PART = "part of the router, which chooses the experts"
    SHARED_GATE = "shared-expert gate"
    EMBEDDING = "embedding"
    HEAD = "LM head"
    CONVOLUTION = "convolution"
    NORM = "norm"
    BIAS = "bias"
    TOWER = "outside the language model"
    OTHER = "not a linear layer's weight"


class Caution(Enum):
    """What a tensor's role does not say about quantizing it. Its reason begins with the value."""

    INDEXER = "indexer, which chooses the tokens to attend to"
    FEEDS_INDEXER = "linear layer, which also feeds the indexer"
    FUSED_INDEXER = "indexer, which vLLM fuses with attention's projections"
    UNTRACED = "linear layer, which could not be traced to rule out a top-k"
    NOT_SERVED_QUANTIZED = "linear layer, which servers do not quantize"

    @property
    def keeps(self) -> bool:
        """Whether such a tensor is kept. The others are quantized, and flagged by their reason."""
        return self in (Caution.INDEXER, Caution.NOT_SERVED_QUANTIZED)


@dataclass(frozen=True)
class CheckpointTensor:
    """A tensor on disk, and where it lies in the tensor that transformers holds in memory.

    The fields are also the stored keys of a plan document.

    Attributes:
        name: its name on disk.
        shape: its shape on disk.
        expert: the one expert that it holds; None if it holds all, or is no expert's.
        part: 0 if it holds only the gate of a fused tensor, 1 if only the up projection.
        rearranged: whether loading does more with it than `expert` and `part` say: transposes it,
            reorders its rows, or splits it. One that is split belongs to several entries.
    """

    name: str
    shape: tuple[int, ...]
    expert: int | None = None
    part: int | None = None
    rearranged: bool = False


@dataclass(frozen=True)
class Entry:
    """The decision for one tensor of the model in memory.

    Attributes:
        name: its name in the model's `state_dict`.
        shape: its shape there.
        dtype: its type before quantizing.
        role: what it does.
        scheme: how it is quantized; None if it is kept.
        reason: why.
        pieces: the checkpoint tensors that hold it.
        group: the first of the entries that servers fuse it with, or its own name. Those read the
            same input, and share any scale that covers a whole matrix or input.
        activations: how its input is rounded: `none`, `dynamic`, `static` or `int8`.
        tied: other names for the same tensor.
        parts: 2 where gate and up are fused. They never share a block.
        transposed: whether its matrices are stored [K, N] rather than [N, K].
        interleaved: whether gate and up alternate along N, gate even. If not, gate comes first.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    scheme: Scheme | None
    reason: str
    pieces: tuple[CheckpointTensor, ...]
    group: str
    activations: str = "none"
    tied: tuple[str, ...] = ()
    parts: int = 1
    transposed: bool = False
    interleaved: bool = False

    @property
    def caution(self) -> Caution | None:
        """The caution that its reason gives, if any."""
        return next((each for each in Caution if self.reason.startswith(each.value)), None)

    @property
    def job(self) -> str:
        """What it does, in the words with which a reason begins."""
        return (self.caution or self.role).value

    @property
    def is_matrix(self) -> bool:
        """Whether an engine holds it as a weight of its kernels, not as a plain tensor."""
        return self.role in (Role.LINEAR, Role.EXPERTS, Role.ROUTER, Role.EMBEDDING, Role.HEAD)

    @property
    def part_shape(self) -> tuple[int, int, int]:
        """The shape of one part of a matrix, as [E, N, K]. E is 1 unless it is a stack."""
        *stack, rows, columns = self.shape
        if self.transposed:
            rows, columns = columns, rows
        return math.prod(stack), rows // self.parts, columns

    @property
    def kept_as(self) -> torch.dtype:
        """The type that an engine holds a matrix in, if it is not quantized."""
        return torch.float32 if self.role is Role.ROUTER else torch.bfloat16

    @property
    def bytes_before(self) -> int:
        """The size in the model's own type."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def bytes_after(self) -> int:
        """The size as planned. Kept matrices are BF16; routers and vectors keep their type."""
        if self.scheme:
            return self.parts * self.scheme.nbytes(self.part_shape)
        if self.is_matrix and self.role is not Role.ROUTER:
            return math.prod(self.shape) * torch.bfloat16.itemsize
        return self.bytes_before


@dataclass(frozen=True)
class Plan:
    """The decision for each of a model's tensors: quantized or kept, and why. `plan` makes it.

    The `format` of a checkpoint that holds several is their names joined by `+`. It ends in
    `+int8_head` if the LM head is held in INT8.
    """

    model_type: str
    format: str
    entries: tuple[Entry, ...]

    def __repr__(self) -> str:
        counts = f"{len(self.quantized)} tensors quantized, {len(self.kept)} kept"
        return f"<Plan for {self.model_type} in {self.format}: {counts}>"

    @property
    def head(self) -> Entry | None:
        """The LM head's entry, which is the embedding's if the two are tied."""
        heads = [entry for entry in self.entries if entry.role is Role.HEAD]
        heads += [entry for entry in self.entries if entry.role is Role.EMBEDDING and entry.tied]
        return next(iter(heads), None)

    @property
    def int8_head(self) -> Entry | None:
        """The LM head's entry if that is held in INT8, as `quantize_head` asks."""
        head = self.head
        return head if head and head.scheme == HEAD_SCHEME else None

    @cached_property
    def quantized(self) -> dict[str, str]:
        """The reason for each quantized tensor, by its name on disk."""
        return {t.name: e.reason for e in self.entries if e.scheme for t in e.pieces}

    @cached_property
    def kept(self) -> dict[str, str]:
        """The reason for each kept tensor, by its name on disk."""
        return {t.name: e.reason for e in self.entries if not e.scheme for t in e.pieces}

    @property
    def bytes_before(self) -> int:
        """The size of all tensors in the model's own type."""
        return sum(entry.bytes_before for entry in self.entries)

    @property
    def bytes_after(self) -> int:
        """The size of all tensors as planned, with their scales."""
        return sum(entry.bytes_after for entry in self.entries)
