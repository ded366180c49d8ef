"""Checking a declared routing against the model's own code, on random numbers.

The whole block is run, not just its router: some apply their scale afterwards, and the order of a
router's results changes between releases. Its experts are replaced by cheap linear ones.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError, short_message
from lowroll.kernels import reference
from lowroll.routing import Routing
from lowroll.utils.isolation import true_fp32

_TOKENS = 64
_TOLERATED_TOKENS = 1  # A near tie between two experts may round either way.


class RouterKeys(NamedTuple):
    """The names of a router's tensors within its block.

    Attributes:
        weight: its matrix.
        linear_bias: the bias that its linear layer may have.
        bias: the bias that the routing adds, if there is one.
        table: each token id's experts, if they are looked up.
    """

    weight: str
    linear_bias: str
    bias: str | None
    table: str | None


class _DiagonalExperts(nn.Module):
    """A stand-in for experts, in which expert e multiplies its input by row e of a table."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = table

    def forward(self, x: Tensor, topk_ids: Any = None, topk_weights: Any = None) -> Tensor:
        if topk_ids is None:  # Every expert is handed every token, already weighted.
            return (x.unflatten(0, (len(self.table), -1)) * self.table[:, None]).flatten(0, 1)
        return x * (self.table[topk_ids] * topk_weights[..., None]).sum(1)


class _ZeroOutput(nn.Module):
    """A stand-in for a shared expert."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


@torch.no_grad()
@true_fp32()
def check_routing(block: nn.Module, routing: Routing, keys: RouterKeys) -> bool:
    """Refuse a block that routes otherwise than declared. Say whether the block returns a tuple."""
    router, linear_bias, bias, table = keys
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    state = block.state_dict(keep_vars=True)
    num_experts, hidden = state[router].shape
    x = randn(_TOKENS, hidden)
    experts = _DiagonalExperts(randn(num_experts, hidden))
    tensors = {router: randn(num_experts, hidden) * hidden**-0.5}
    for name in (linear_bias, bias):
        if name and name in state:
            tensors[name] = randn(*state[name].shape) * 0.2
    logits = nn.functional.linear(x, tensors[router], tensors.get(linear_bias))
    choice = reference.route(logits, routing, tensors[bias].flatten() if bias else None)
    inputs = [x[None]]
    if table:  # It is made to agree with the top-k, so that the weights can be compared.
        tensors[table] = choice[0]
        inputs.append(torch.arange(_TOKENS, device="cpu")[None])

    # The stand-ins go into a shallow copy that has its own dictionary of children.
    block = copy.copy(block)
    block._modules = dict(block._modules)
    for name, child in block.named_children():
        if name == "experts":
            block.add_module(name, experts)
        elif list(child.parameters()) and not router.startswith(f"{name}."):
            # A linear layer leads into the experts' latent space or out of it, or else is a gate.
            block.add_module(name, nn.Identity() if isinstance(child, nn.Linear) else _ZeroOutput())

    refusal = (
        f"Unsupported architecture: {type(block).__name__} does not route as lowroll declares it "
        f"({routing})"
    )
    try:
        output = torch.func.functional_call(block, tensors, tuple(inputs))
    except Exception as error:  # a new release may have changed the block in any way
        raise LowrollError(f"{refusal}: {short_message(error)}") from error
    actual = (output[0] if isinstance(output, tuple) else output).view_as(x)
    expected = experts(x, *choice)
    is_close = (actual - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)
    wrong = _TOKENS - int(is_close.sum())
    if wrong > _TOLERATED_TOKENS or (bias is None) != (routing.bias_space is None):
        raise LowrollError(f"{refusal}: {wrong} of {_TOKENS} random tokens differ.")
    return isinstance(output, tuple)
