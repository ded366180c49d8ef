"""`lowroll.route`: the checks around a backend's routing."""

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.kernels.probes import routing_probe
from lowroll.kernels.quantizing import check_finite, check_tensor
from lowroll.kernels.selection import backend_for
from lowroll.routing import Routing
from lowroll.utils.isolation import isolated


@isolated()
def route(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Choose experts. Returns their ids (int64) and weights (fp32), [..., top_k], best first.

    Args:
        logits: [..., experts] in bf16, fp16 or fp32.
        routing: the method.
        bias: [experts], exactly if the routing has a `bias_space`. It is used in fp32.
    """
    if not isinstance(routing, Routing):
        raise LowrollError(f"Expected a Routing, not {type(routing).__name__}.")
    check_tensor(logits, "the logits")
    if logits.ndim == 0:
        raise LowrollError("The logits must be [..., experts], not one number.")
    *tokens, experts = logits.shape
    routing.check_experts(experts)
    check_finite(logits, "the logits")
    if (bias is None) != (routing.bias_space is None):
        raise LowrollError(
            "This routing needs a bias."
            if bias is None
            else "A bias was given, so the routing's bias_space must be 'score' or 'logit'."
        )
    if bias is not None:
        check_tensor(bias, "the bias")
        if bias.shape != (experts,):
            raise LowrollError(f"The bias is {list(bias.shape)}, but there are {experts} experts.")
        check_finite(bias, "the bias")
        bias = bias.detach().to(logits.device, torch.float32)
    backend = backend_for(logits.device, routing_probe(routing, experts))
    ids, weights = backend.route(logits.detach().float().reshape(-1, experts), routing, bias)
    return ids.view(*tokens, routing.top_k), weights.view(*tokens, routing.top_k)
