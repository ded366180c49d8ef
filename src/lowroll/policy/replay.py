"""Routing replay: a transformers model's MoE blocks take the experts that the engine chose.

Only the result of a block's top-k is replaced. The model's own code then weighs those experts by
its own scores, so every family keeps its arithmetic, and gradients reach the router. A top-k
outside the blocks, such as that of sparse attention's indexer, is left alone.

The routes travel to each layer as a keyword. The pass that activation checkpointing repeats must
see the same ones, however many other passes have run since. Where it repeats a layer's hooks, it
repeats that keyword too. Where it does not, the gradient that reaches the layer brings them back.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from lowroll.errors import LowrollError
from lowroll.planning import Role, expert_stacks, make_plan, read_config
from lowroll.planning.routers import module_signature, selects_by_max
from lowroll.rollout import Rollout
from lowroll.weights.merging import hf_name

_ROUTES_KWARG = "lowroll_routes"
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk")


@dataclass
class _Routes:
    """The routes of one forward pass.

    Attributes:
        topk_ids: [rows × width, MoE layers, top_k].
        replayed: the indices of the MoE layers that have used theirs, or need none.
    """

    topk_ids: Tensor
    replayed: set[int]


@dataclass(eq=False)
class _Replayer(TorchFunctionMode):
    """The hooks of one MoE block and of the layer that holds it. Without routes they do nothing.

    While the block runs, this is also the torch function mode that intercepts its top-k.

    Attributes:
        by_max: whether the router picks its experts one by one, each as a maximum, as sparsemixer
            does. In training it also samples by maxima, which then all give the recorded expert.
        by_table: whether a token's id settles its experts, so that there is no choice to replay.
    """

    index: int
    num_experts: int
    top_k: int
    by_max: bool
    by_table: bool
    _routes: _Routes | None = None
    _picks: int = 0

    def before_layer(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Take the routes out of the layer's keywords."""
        self._routes = kwargs.get(_ROUTES_KWARG)
        return args, {key: value for key, value in kwargs.items() if key != _ROUTES_KWARG}

    def after_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        """Have the routes restored when the backward pass reaches this layer."""
        hidden_states = output[0] if isinstance(output, tuple) else output
        if hidden_states.requires_grad:
            hidden_states.register_hook(partial(self._restore, self._routes))

    def _restore(self, routes: _Routes | None, gradient: Tensor) -> None:
        self._routes = routes

    def before_block(self, *call: object) -> None:
        if self._routes:
            self._picks = 0
            self.__enter__()

    def after_block(self, *call: object) -> None:
        if self._routes:
            self.__exit__(None, None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        selections = (torch.max, Tensor.max) if self.by_max else (torch.topk, Tensor.topk)
        if self.by_max and func in (torch.scatter, Tensor.scatter):  # It masks the last pick out.
            self._picks += 1
        if func not in selections or not isinstance(result, tuple) or not self._routes:
            return result
        scores = args[0]
        topk_ids = self._routes.topk_ids[:, self.index].to(scores.device)
        # Any other shape is a choice of groups, or within one.
        if scores.shape != (len(topk_ids), self.num_experts):
            return result
        if self.by_max:
            topk_ids = topk_ids[:, self._picks, None]
        if not self.by_max or self._picks == self.top_k - 1:
            self._routes.replayed.add(self.index)
        values = scores.gather(-1, topk_ids)
        if self.by_max:  # which may drop the last dimension
            return torch.return_types.max((values.view_as(result[0]), topk_ids.view_as(result[1])))
        return torch.return_types.topk((values, topk_ids))


def _replayers(model: Any) -> list[_Replayer]:
    """Return a replayer for each MoE block, in order.

    They are attached at the first replay, and stay for the backward passes to come.
    """
    if hasattr(model, "_lowroll_replayers"):
        return model._lowroll_replayers
    # `meta_model` would refuse a class of the caller's own, and the transformers that verl needs.
    config = read_config(model)
    with torch.device("meta"):
        hf_model = type(model)(config).eval()
    by_name = dict(_planned_replayers(hf_model))
    replayers = list(by_name.values())
    for prefix, layer in model.named_modules():
        for key, block in layer.named_children():
            # A wrapped block has the same name as its wrapper, which comes first and is hooked.
            name = hf_name(f"{prefix}.{key}.").removesuffix(".")
            if replayer := by_name.pop(name, None):
                layer.register_forward_pre_hook(replayer.before_layer, with_kwargs=True)
                layer.register_forward_hook(replayer.after_layer)
                block.register_forward_pre_hook(replayer.before_block)
                block.register_forward_hook(replayer.after_block, always_call=True)
    model._lowroll_replayers = replayers
    return replayers


def _planned_replayers(hf_model: PreTrainedModel) -> Iterator[tuple[str, _Replayer]]:
    """Yield each block's replayer, after the name of the module whose choice it replaces."""
    plan = make_plan(hf_model)
    config = hf_model.config.get_text_config()
    routing = [entry for entry in plan.entries if entry.role in (Role.ROUTER, Role.ROUTER_PART)]
    by_max: dict[Hashable, bool] = {}
    for index, (name, stacks) in enumerate(expert_stacks(plan).items()):
        own = [entry for entry in routing if entry.name.startswith(f"{name}.")]
        if isinstance(hf_model.get_submodule(name), GradientCheckpointingLayer):
            # The layer's attention may take a top-k too, so only its router is intercepted.
            name += "." + own[0].name.removeprefix(f"{name}.").partition(".")[0]
        module = hf_model.get_submodule(name)
        if (signature := module_signature(module)) not in by_max:
            by_max[signature] = selects_by_max(module, config.hidden_size)
        by_table = any(not entry.dtype.is_floating_point for entry in own)
        num_experts = stacks[0].part_shape[0]
        yield name, _Replayer(index, num_experts, _top_k(config), by_max[signature], by_table)


def _top_k(config: PreTrainedConfig) -> int:
    """Read the number of experts that each token goes to, which must be one for all layers."""
    setting: Any = next(filter(None, (getattr(config, key, None) for key in _TOP_K_KEYS)), [])
    if len(values := set(setting) if isinstance(setting, list | tuple) else {setting}) != 1:
        raise LowrollError(
            f"Replay needs one top-k for all layers, under {' or '.join(_TOP_K_KEYS)}, but this "
            f"{config.model_type} model has {sorted(values) or 'none'}."
        )
    return values.pop()


def check_routes(model: nn.Module, rollouts: list[Rollout]) -> None:
    """Refuse rollouts whose recorded experts are missing, or do not fit this model."""
    if not (blocks := _replayers(model)):
        raise LowrollError("Replay needs an MoE model, and this policy has no experts.")
    for index, rollout in enumerate(rollouts):
        shape = (len(rollout.fed_ids), len(blocks), blocks[0].top_k)
        if (routes := rollout.experts) is None:
            raise LowrollError(f"Rollout {index} has no recorded experts to replay.")
        if routes.shape != shape or routes.is_floating_point():
            raise LowrollError(
                f"The experts of rollout {index} are {routes.dtype} {list(routes.shape)}, but this "
                f"policy needs integers {list(shape)}: tokens fed, MoE layers and top-k."
            )
        if not 0 <= routes.min() <= routes.max() < blocks[0].num_experts:
            raise LowrollError(
                f"Rollout {index} names an expert that is not among the {blocks[0].num_experts}."
            )


@contextmanager
def replaying(model: nn.Module, batch: list[Rollout], width: int) -> Iterator[dict[str, Any]]:
    """Yield the keywords for a forward pass over these rollouts, padded on the right to `width`."""
    blocks = _replayers(model)
    # Padding goes to the first top_k experts.
    ids = torch.arange(blocks[0].top_k, device="cpu").repeat(len(batch), width, len(blocks), 1)
    for row, rollout in zip(ids, batch, strict=True):
        assert rollout.experts is not None
        row[: len(rollout.experts)] = rollout.experts
    routes = _Routes(ids.flatten(0, 1), {block.index for block in blocks if block.by_table})
    yield {_ROUTES_KWARG: routes}
    if len(routes.replayed) < len(blocks):
        raise LowrollError(
            f"Only {len(routes.replayed)} of the policy's {len(blocks)} MoE blocks replayed their "
            "routes: the others do not choose experts with torch's top-k or max."
        )
