"""The rules by which one target loads a module of one shape, at one tensor-parallel size."""

import math
from dataclasses import dataclass, replace

from lowroll.compat.loaders import partial_blocks
from lowroll.formats import Scheme
from lowroll.planning.modules import TensorSplit

_FAILS = "loading fails"
_TRITON_ONLY = "only the Triton kernels run them, with each scale repeated over smaller blocks"
_SMALLEST_TRITON_BLOCK = 32
_MARLIN_TILE = 64
_NO_BLOCKS = "fp8_channel and fp8_tensor have no blocks."
_KEEP_OR_CHANGE = f"Keep these layers, or change the format: {_NO_BLOCKS}"


@dataclass(frozen=True)
class ModuleShape:
    """All that the rules ask about a module.

    Attributes:
        name: the last component of its name.
        split: how tensor parallelism divides it.
        rows: the rows of each matrix that is fused into it. For experts, the inner width.
        columns: its input's width.
        scheme: how it is quantized; None if it is kept.
        mixed: whether its matrices differ in format.
        heads: for attention, the heads in each matrix, queries first.
        padded: whether servers pad each rank's share to whole groups, as they do for gpt-oss.
        whole_experts: under expert parallelism, the number of experts that the ranks divide.
        whole_in_vllm: whether vLLM takes all of its rows for one matrix.
    """

    name: str
    split: TensorSplit
    rows: tuple[int, ...]
    columns: int
    scheme: Scheme | None
    mixed: bool = False
    heads: tuple[int, ...] = ()
    padded: bool = False
    whole_experts: int = 0
    whole_in_vllm: bool = False

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that must stay together. A side that spans all need not."""
        rows, columns = self.scheme.block if self.scheme else (1, 1)
        return rows or 1, columns or 1


@dataclass(frozen=True)
class ShapeFault:
    """A broken rule: what is wrong, what the target then does, and what helps."""

    cause: str
    outcome: str = _FAILS
    remedy: str = ""


def shape_fault(shape: ModuleShape, target: str, tp_size: int, dialect: str) -> ShapeFault | None:
    """Find the first of a target's rules that a module breaks."""
    is_server = target != "transformers"
    is_experts = shape.split is TensorSplit.EXPERTS
    is_deepseek_fp8 = dialect == "fp8" and shape.scheme is not None and shape.scheme.is_block_fp8
    if shape.mixed and (is_server or is_experts):
        return ShapeFault(
            f"The matrices that run fused as {shape.name} differ in format",
            remedy="Quantize all of them alike, or keep all.",
        )
    if target == "vllm" and shape.whole_in_vllm:
        shape = replace(shape, rows=(sum(shape.rows),))
    if not is_server and is_deepseek_fp8 and (fault := _dequantizing_fault(shape)):
        return fault
    if not is_server and tp_size == 1:
        return None
    if shape.whole_experts % tp_size:
        return ShapeFault(f"{shape.whole_experts} experts do not divide among {tp_size} ranks")
    if is_experts:
        tp_size = 1 if shape.whole_experts else tp_size
        return _experts_fault(shape, tp_size, is_deepseek_fp8 and _refines(shape, target, tp_size))
    is_strict = target == "sglang" and dialect == "fp8"
    fault = _split_fault(shape, tp_size) or _fusion_fault(shape, is_strict)
    return fault or (_marlin_fault(shape, tp_size) if target == "sglang" else None)


def _marlin_fault(shape: ModuleShape, tp_size: int) -> ShapeFault | None:
    """Check that a rank's share of a layer in groups of integers fits one of Marlin's tiles.

    Those are 64 by 128, either way round, and only rows are padded. vLLM has other kernels too.
    """
    if not (shape.scheme and shape.scheme.is_integer and shape.scheme.is_grouped):
        return None
    rows, columns = sum(shape.rows), shape.columns
    if shape.split is TensorSplit.COLUMNS:
        columns //= tp_size
    elif shape.split is not TensorSplit.NONE:
        heads = shape.heads or [tp_size] * len(shape.rows)
        rows = sum(r // min(tp_size, count) for r, count in zip(shape.rows, heads, strict=True))
    tiles = math.ceil(rows / _MARLIN_TILE) * (columns // _MARLIN_TILE)
    if columns % _MARLIN_TILE == 0 and tiles % 2 == 0:
        return None
    return ShapeFault(
        f"A rank's {rows}×{columns} of {shape.name} fit none of Marlin's tiles",
        remedy="Keep these layers.",
    )


def _dequantizing_fault(shape: ModuleShape) -> ShapeFault | None:
    """Check for partial blocks, which transformers cannot dequantize."""
    block_rows, block_columns = shape.block
    sides = [(rows, block_rows) for rows in shape.rows] + [(shape.columns, block_columns)]
    if not (raises := partial_blocks(sides)):
        return None
    size, side = max(raises, key=lambda pair: raises[pair])  # A failure comes before a misreading.
    outcome = "fails" if raises[size, side] else "silently gives wrong weights"
    cause = f"A side of {size} in {shape.name} ends in a partial block of {side}"
    return ShapeFault(cause, f"dequantizing, as on a CPU, {outcome}", _KEEP_OR_CHANGE)


def _experts_fault(shape: ModuleShape, tp_size: int, refines: bool) -> ShapeFault | None:
    """Check that each rank's share of the experts' inner width is whole blocks."""
    (width,) = shape.rows
    remedy = "Expert parallelism splits no expert." if tp_size > 1 else _NO_BLOCKS
    if width % tp_size:
        return ShapeFault(f"Experts of width {width} {_do_not_split(1, tp_size)}", remedy=remedy)
    # The down projection may end in a partial block as long as it is not split.
    side = math.lcm(*shape.block) if tp_size > 1 else shape.block[0]
    if shape.padded or width // tp_size % side == 0:
        return None
    cause = f"Experts of width {width} {_do_not_split(side, tp_size)}"
    return ShapeFault(cause, _TRITON_ONLY if refines else _FAILS, remedy)


def _refines(shape: ModuleShape, target: str, tp_size: int) -> bool:
    """Say whether a server falls back on FP8 blocks small enough to divide a rank's share."""
    (width,) = shape.rows
    share = width // tp_size
    if target == "vllm":
        return math.gcd(*shape.block, share, shape.columns) >= _SMALLEST_TRITON_BLOCK
    is_aligned = math.gcd(width, shape.columns) % math.lcm(*shape.block) == 0
    is_large_enough = math.gcd(shape.block[1], share) >= _SMALLEST_TRITON_BLOCK
    return target == "sglang" and is_aligned and is_large_enough


def _split_fault(shape: ModuleShape, tp_size: int) -> ShapeFault | None:
    """Check that each rank's share of a linear layer is whole heads and whole blocks."""
    if tp_size == 1:
        return None
    for index, heads in enumerate(shape.heads):
        # With fewer KV heads than ranks, each is copied to several.
        if heads % tp_size and (index == 0 or tp_size % heads):
            kind = "KV" if index else "attention"
            return ShapeFault(f"{heads} {kind} heads {_do_not_split(1, tp_size)}")
    block_rows, block_columns = shape.block
    if shape.split is TensorSplit.COLUMNS and shape.columns % (tp_size * block_columns):
        subject = f"The {shape.columns} columns of {shape.name}"
        return ShapeFault(f"{subject} {_do_not_split(block_columns, tp_size)}")
    if shape.split in (TensorSplit.ROWS, TensorSplit.HEADS):
        for index, rows in enumerate(shape.rows):
            shares = min(tp_size, shape.heads[index]) if shape.heads else tp_size
            if rows % (shares * block_rows):
                subject = f"The {rows} rows in {shape.name}"
                return ShapeFault(f"{subject} {_do_not_split(block_rows, tp_size)}")
    return None


def _fusion_fault(shape: ModuleShape, is_strict: bool) -> ShapeFault | None:
    """Check for a partial block within a fused layer, which would shift all scales after it.

    A strict loader does not even allow one in the last matrix, unless it runs the layer unsplit.
    """
    block_rows, _ = shape.block
    checks_last = is_strict and len(shape.rows) > 1 and shape.split is not TensorSplit.NONE
    for rows in shape.rows if checks_last else shape.rows[:-1]:
        if rows % block_rows:
            return ShapeFault(
                f"A matrix of {rows} rows is fused into {shape.name}, but ends in a partial block "
                f"of {block_rows}",
                remedy=_KEEP_OR_CHANGE,
            )
    return None


def _do_not_split(side: int, tp_size: int) -> str:
    into = f"into whole blocks of {side} " if side > 1 else ""
    return f"do not split {into}over {tp_size} tensor-parallel rank{'s' if tp_size > 1 else ''}"
