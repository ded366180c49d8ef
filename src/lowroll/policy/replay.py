"""Routing replay: a stock model's MoE blocks take the experts that the engine chose.

Only the result of a block's top-k is replaced. The model's own code then weighs those experts by
its own scores, so every family keeps its arithmetic, and gradients reach the router.

The routes travel to each layer as a keyword. The pass that activation checkpointing repeats must
see the same ones, however many other passes have run since. Where it repeats a layer's hooks, it
repeats that keyword too. Where it does not, the gradient that reaches the layer brings them back.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowroll.errors import LowrollError
from lowroll.planning import expert_stacks, make_plan, meta_model, read_config
from lowroll.planning.wrappers import text_name
from lowroll.rollout import Rollout
from lowroll.weights.merging import hf_name

_KEYWORD = "lowroll_routes"


@dataclass
class _Routes:
    """`ids` is [rows × width, MoE layers, top_k]. `taken` holds the layers that used theirs."""

    ids: Tensor
    taken: set[int] = field(default_factory=set)


class _Replayer(TorchFunctionMode):
    """Hooks for one MoE block and for the layer that holds it. Without routes they do nothing."""

    def __init__(self, index: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.index, self.experts, self.top_k = index, experts, top_k
        self._routes: _Routes | None = None

    def before_layer(self, layer: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        self._routes = options.get(_KEYWORD)
        return arguments, {key: value for key, value in options.items() if key != _KEYWORD}

    def after_layer(self, layer: nn.Module, arguments: Any, result: Any) -> None:
        hidden = result[0] if isinstance(result, tuple) else result
        if hidden.requires_grad:
            hidden.register_hook(partial(self._restore, self._routes))

    def _restore(self, routes: _Routes | None, gradient: Tensor) -> None:
        self._routes = routes

    def before_block(self, *call: object) -> None:
        if self._routes:
            self.__enter__()

    def after_block(self, *call: object) -> None:
        if self._routes:
            self.__exit__(None, None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and self._routes:
            ids = self._routes.ids[:, self.index].to(args[0].device)
            if args[0].shape == (len(ids), self.experts):  # not a choice of groups, or within one
                self._routes.taken.add(self.index)
                return torch.return_types.topk((args[0].gather(-1, ids), ids))
        return result


def _replayers(model: Any) -> list[_Replayer]:
    """They are attached at the first replay, and stay for the backward passes to come."""
    if not hasattr(model, "_lowroll_replayers"):
        found: list[_Replayer] = []
        top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 0)
        plan = make_plan(meta_model(read_config(model)))
        blocks = {text_name(name): stacks for name, stacks in expert_stacks(plan).items()}
        for prefix, layer in model.named_modules():
            for key, block in layer.named_children():
                # A wrapped block has the name of its wrapper, which comes first.
                name = text_name(hf_name(f"{prefix}.{key}.")).removesuffix(".")
                if stacks := blocks.pop(name, None):
                    count = stacks[0].part_shape[0]
                    found.append(replayer := _Replayer(len(found), count, top_k))
                    layer.register_forward_pre_hook(replayer.before_layer, with_kwargs=True)
                    layer.register_forward_hook(replayer.after_layer)
                    block.register_forward_pre_hook(replayer.before_block)
                    block.register_forward_hook(replayer.after_block, always_call=True)
        model._lowroll_replayers = found
    return model._lowroll_replayers


def check_routes(model: nn.Module, rollouts: list[Rollout]) -> None:
    if not (blocks := _replayers(model)):
        raise LowrollError("Replay needs an MoE model, and this policy has no experts.")
    for index, rollout in enumerate(rollouts):
        routes, shape = rollout.experts, (len(rollout.fed_ids), len(blocks), blocks[0].top_k)
        if routes is None:
            raise LowrollError(f"Rollout {index} has no recorded experts to replay.")
        if routes.shape != shape or routes.is_floating_point():
            raise LowrollError(
                f"The experts of rollout {index} are {routes.dtype} {list(routes.shape)}, but this "
                f"policy needs integers {list(shape)}: tokens fed, MoE layers and top-k."
            )
        if not 0 <= routes.min() <= routes.max() < blocks[0].experts:
            raise LowrollError(
                f"Rollout {index} names an expert that is not among the {blocks[0].experts}."
            )


@contextmanager
def replaying(model: nn.Module, batch: list[Rollout], width: int) -> Iterator[dict[str, Any]]:
    """The keywords for a forward pass over these rollouts, padded on the right to `width`."""
    blocks = _replayers(model)
    ids = torch.arange(blocks[0].top_k, device="cpu").repeat(len(batch), width, len(blocks), 1)
    for row, rollout in zip(ids, batch, strict=True):
        assert rollout.experts is not None
        row[: len(rollout.experts)] = rollout.experts
    routes = _Routes(ids.flatten(0, 1))
    yield {_KEYWORD: routes}
    if len(routes.taken) < len(blocks):
        raise LowrollError(
            f"Only {len(routes.taken)} of the policy's {len(blocks)} MoE blocks replayed their "
            "routes: the others do not choose experts with torch's top-k."
        )
