"""Checking a declared routing against the model's own code, on random numbers.

The whole block is run, not just its router: some apply their scale afterwards, and the order of a
router's results changes between releases. Its experts are replaced by cheap linear ones.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError, short_message
from lowroll.kernels import reference
from lowroll.routing import Routing

_TOKENS = 64
_NEAR_TIES = 1


class _Experts(nn.Module):
    """Expert e multiplies its input by row e of a table."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = table

    def forward(self, x: Tensor, ids: Tensor | None = None, weights: Any = None) -> Tensor:
        if ids is None:  # every expert is handed every token, already weighted
            return (x.unflatten(0, (len(self.table), -1)) * self.table[:, None]).flatten(0, 1)
        return x * (self.table[ids] * weights[..., None]).sum(1)


class _Silent(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


@torch.no_grad()
def check_routing(
    block: nn.Module, routing: Routing, router: Any, linear_bias: Any, bias: str | None
) -> bool:
    """Refuse a block that routes otherwise. Returns whether it returns more than its result.

    The last three arguments name, within the block, the router's matrix, the bias that its linear
    layer may have, and the routing's bias.
    """
    random, block = torch.Generator().manual_seed(0), copy.copy(block)
    own = block.state_dict(keep_vars=True)
    experts, hidden = own[router].shape

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")

    x, table = draw(_TOKENS, hidden), _Experts(draw(experts, hidden))
    tensors = {router: draw(experts, hidden) * hidden**-0.5}
    tensors |= {name: draw(experts) * 0.2 for name in (linear_bias, bias) if name in own}
    block._modules = dict(block._modules)
    for name, child in block.named_children():
        if name == "experts":
            block.add_module(name, table)
        elif list(child.parameters()) and not router.startswith(f"{name}."):
            block.add_module(name, _Silent())

    declared = f"{type(block).__name__} does not route as lowroll declares it ({routing})"
    try:
        theirs = torch.func.functional_call(block, tensors, x[None])
    except Exception as error:  # a new release may have changed the block in any way
        raise LowrollError(
            f"Unsupported architecture: {declared}: {short_message(error)}"
        ) from error
    result = (theirs[0] if isinstance(theirs, tuple) else theirs).view_as(x)
    logits = nn.functional.linear(x, tensors[router], tensors.get(linear_bias))
    ours = table(x, *reference.route(logits, routing, tensors.get(bias)))
    wrong = int((~((result - ours).norm(dim=1) <= 1e-4 * ours.norm(dim=1))).sum())
    if wrong > _NEAR_TIES or (bias is None) != (routing.bias_space is None):
        raise LowrollError(
            f"Unsupported architecture: {declared}: {wrong} of {_TOKENS} random tokens differ."
        )
    return isinstance(theirs, tuple)
