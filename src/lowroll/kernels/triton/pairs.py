"""Which rows a tile takes. A pair is a token with one matrix of a stack, such as an expert.

Pairs either take a stack's matrices in turn, or have been sorted by a `Dispatch`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.triton.runtime import ceil_div


class Dispatch(NamedTuple):
    """The pairs of a token and an expert, sorted by expert and cut into tiles.

    Attributes:
        order: [pairs], their indices.
        bounds: [E + 1], where each expert's begin in `order`.
        spans: [tiles, 3], each tile's expert, where it begins, and where that expert's pairs end.
        tokens: the pairs in a tile.
    """

    order: Tensor
    bounds: Tensor
    spans: Tensor
    tokens: int


def cut_into_tiles(
    x: Tensor, count: int, dispatch: Dispatch | None, size: int
) -> tuple[int, dict[str, Any]]:
    """Cut the pairs of x with `count` matrices into tiles of so many.

    Returns the number of tiles, and a kernel's arguments for `locate` and `pairs_at`. Pair p reads
    the row p // TOP_K of x.
    """
    if dispatch:
        top_k = len(dispatch.order) // max(1, len(x))
        layout = {"order": dispatch.order, "spans": dispatch.spans, "rows": 0}
        constants = {"COUNT": None, "TOP_K": top_k, "SPAN": dispatch.tokens, "TOKENS": size}
        return len(dispatch.spans) * dispatch.tokens // size, layout | constants
    layout = {"order": None, "spans": None, "rows": len(x) // count}
    constants = {"COUNT": count, "TOP_K": 1, "SPAN": None, "TOKENS": size}
    return ceil_div(len(x) // count, size) * count, layout | constants


@triton.jit
def locate(
    tile: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's matrix, its first place among that matrix's pairs, and where those end.

    Without `spans`, each of COUNT matrices has as many `rows`. Each span has up to SPAN pairs.
    """
    if spans is None:
        return tile % COUNT, tile // COUNT * TOKENS, rows
    else:
        span = spans + tile // (SPAN // TOKENS) * 3
        first = tl.load(span + 1) + tile % (SPAN // TOKENS) * TOKENS
        return tl.load(span), first, tl.load(span + 2)


@triton.jit
def pairs_at(
    places: tl.tensor, matrix: tl.tensor, end: tl.tensor, order: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Return the pairs at a tile's places. Those past the end repeat the last, and need no mask."""
    places = tl.minimum(places, end - 1)
    return places * COUNT + matrix if order is None else tl.load(order + places)
