"""What one target does with a module of one shape, at one tensor-parallel size."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from lowroll.formats import FP32, Scheme

_FAILS = "loading fails"
_TRITON = "only the Triton kernels run them, with each scale repeated over smaller blocks"
_SMALLEST_TRITON_BLOCK = 32
_NO_BLOCKS = "fp8_channel and fp8_tensor have no blocks"


class Split(Enum):
    """What tensor parallelism divides among the ranks."""

    NONE = auto()
    ROWS = auto()
    HEADS = auto()  # rows, by whole heads
    COLUMNS = auto()
    EXPERTS = auto()  # the inner width: the rows of gate and up, and the columns of down


@dataclass(frozen=True)
class Shape:
    """All that the rules ask about a module.

    Attributes:
        name: the last component of its name.
        rows: those of each matrix that is fused into it. For experts, the inner width.
        columns: its input's width.
        mixed: whether its matrices differ in format.
        heads: for attention, the heads in each matrix, queries first.
        padded: whether servers pad each rank's share to whole groups, as they do for gpt-oss.
    """

    name: str
    split: Split
    rows: tuple[int, ...]
    columns: int
    scheme: Scheme | None
    mixed: bool = False
    heads: tuple[int, ...] = ()
    padded: bool = False

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that must stay together. A side that spans all need not."""
        rows, columns = self.scheme.block if self.scheme else (1, 1)
        return rows or 1, columns or 1

    @property
    def is_block_fp8(self) -> bool:
        return bool(self.scheme and self.scheme.scale_type is FP32 and self.scheme.block[1])


@dataclass(frozen=True)
class Setting:
    target: str
    ranks: int
    dialect: str


@dataclass(frozen=True)
class Fault:
    cause: str
    outcome: str = _FAILS
    remedy: str = ""


def fault_in(shape: Shape, setting: Setting) -> Fault | None:
    is_server, is_experts = setting.target != "transformers", shape.split is Split.EXPERTS
    if shape.mixed and (is_server or is_experts):
        return Fault(
            f"The matrices that run fused as {shape.name} differ in format",
            remedy="Quantize all of them alike, or keep all.",
        )
    if not is_server and (fault := _when_dequantized(shape, setting.dialect)):
        return fault
    if not is_server and setting.ranks == 1:
        return None
    if is_experts:
        return _in_experts(shape, setting)
    return _in_heads(shape, setting.ranks) or _in_linear(shape, setting)


def _when_dequantized(shape: Shape, dialect: str) -> Fault | None:
    """transformers takes a block's side to be the matrix's side over the number of scales."""
    if dialect != "fp8" or not shape.is_block_fp8:
        return None
    sides = [*((rows, shape.block[0]) for rows in shape.rows), (shape.columns, shape.block[1])]
    ragged = [(size, side) for size, side in sides if size > side and size % side]
    if not ragged:
        return None
    raises = [(size, side) for size, side in ragged if size % math.ceil(size / side)]
    size, side = (raises or ragged)[0]
    return Fault(
        f"A side of {size} in {shape.name} ends in a partial block of {side}",
        "dequantizing, as on a CPU, " + ("fails" if raises else "silently gives wrong weights"),
        f"Keep these layers, or change the format: {_NO_BLOCKS}.",
    )


def _in_experts(shape: Shape, setting: Setting) -> Fault | None:
    (width,), ranks = shape.rows, setting.ranks
    remedy = "Expert parallelism splits no expert." if ranks > 1 else ""
    if width % ranks:
        cause = f"Experts of width {width} do not split over {_over(ranks)}"
        return Fault(cause, remedy=remedy)
    # The down projection may end in a partial block as long as it is not split.
    side = math.lcm(*shape.block) if ranks > 1 else shape.block[0]
    if shape.padded or width // ranks % side == 0:
        return None
    return Fault(
        f"Experts of width {width} do not split into whole blocks of {side} over {_over(ranks)}",
        _TRITON if _refines(shape, setting) else _FAILS,
        remedy or f"{_NO_BLOCKS}.",
    )


def _refines(shape: Shape, setting: Setting) -> bool:
    """Whether the server falls back on blocks small enough to divide a rank's share."""
    if setting.dialect != "fp8" or not shape.is_block_fp8:
        return False
    (width,), hidden, (block_rows, block_columns) = shape.rows, shape.columns, shape.block
    share = width // setting.ranks
    if setting.target == "vllm":
        return math.gcd(block_rows, block_columns, share, hidden) >= _SMALLEST_TRITON_BLOCK
    aligned = math.gcd(width, hidden) % math.lcm(*shape.block) == 0
    fine_enough = math.gcd(block_columns, share) >= _SMALLEST_TRITON_BLOCK
    return setting.target == "sglang" and aligned and fine_enough


def _in_heads(shape: Shape, ranks: int) -> Fault | None:
    for index, heads in enumerate(shape.heads):
        # With fewer KV heads than ranks, each is copied to several.
        if heads % ranks and (index == 0 or ranks % heads):
            kind = "KV" if index else "attention"
            return Fault(f"{heads} {kind} heads do not split over {_over(ranks)}")
    return None


def _in_linear(shape: Shape, setting: Setting) -> Fault | None:
    ranks, (block_rows, block_columns) = setting.ranks, shape.block
    if shape.split is Split.COLUMNS and ranks > 1:
        return _uneven(shape.columns, f"columns of {shape.name}", block_columns, ranks, ranks)
    if shape.split in (Split.ROWS, Split.HEADS) and ranks > 1:
        for index, rows in enumerate(shape.rows):
            shares = min(ranks, shape.heads[index]) if shape.heads else ranks
            if fault := _uneven(rows, f"rows in {shape.name}", block_rows, shares, ranks):
                return fault
    # Scales are concatenated with the matrices, so a partial block would shift all that follow.
    # SGLang does not even allow one in the last, unless it runs the layer as a single matrix.
    merged = len(shape.rows) > 1 and shape.split is not Split.NONE
    strict = merged and (setting.target, setting.dialect) == ("sglang", "fp8")
    for rows in shape.rows if strict else shape.rows[:-1]:
        if rows % block_rows:
            return Fault(
                f"A matrix of {rows} rows is fused into {shape.name}, but ends in a partial block "
                f"of {block_rows}",
                remedy=f"Keep these layers, or change the format: {_NO_BLOCKS}.",
            )
    return None


def _uneven(size: int, what: str, side: int, shares: int, ranks: int) -> Fault | None:
    if size % (shares * side) == 0:
        return None
    into = f"into whole blocks of {side} " if side > 1 else ""
    return Fault(f"The {size} {what} do not split {into}over {_over(ranks)}")


def _over(ranks: int) -> str:
    return f"{ranks} tensor-parallel rank{'s' if ranks > 1 else ''}"
