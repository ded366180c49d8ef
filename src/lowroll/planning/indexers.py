"""Finding the indexers of sparse attention by data flow, never by name.

An indexer scores the earlier tokens, and attention then reads only the top-k of them. Each kind of
attention runs on the meta device, inside its layer and with the arguments that the decoder gives.
"""

import inspect
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from lowroll.planning.data_flow import DataFlow, aten
from lowroll.planning.plans import Caution
from lowroll.planning.routers import CONVOLUTIONS, module_signature

_TOKENS = 2**14  # A model may skip its top-k while all tokens fit the budget.

_LayerCalls = dict[nn.Module, tuple[tuple[Any, ...], dict[str, Any]]]
"""The arguments and keywords that a decoder gives each of its layers."""


class _ReturnedError(Exception):
    """A signal that ends a trace. Its argument names the sources of the module's output."""


class _SelectionTracer(DataFlow):
    """A tracer that collects the tensors that reach a selection, and follows them no further."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.selecting: frozenset[str] = frozenset()

    def after(self, op: Any, args: Any, result: Any) -> None:
        if op in (aten.topk, aten.sort):
            self.selecting |= self.sources(args)
            self.forget(result)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Masks and rotary tables branch on values, and any branch will do here.
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return 0
        return super().__torch_dispatch__(op, types, args, kwargs)


def find_indexers(decoder: nn.Module, prefix: str, blocks: Collection[str]) -> dict[str, Caution]:
    """Find the tensors that reach a top-k outside these MoE blocks, by their names in memory."""
    found: dict[str, Caution] = {}
    layer_calls = cache(partial(_layer_calls, decoder))
    by_signature: dict[Hashable, dict[str, Caution]] = {}
    for name, layer, sublayer in _compound_sublayers(decoder, prefix, blocks):
        signature = module_signature(sublayer), *map(type, sublayer.children())
        if signature not in by_signature:
            by_signature[signature] = _trace(layer, sublayer, layer_calls())
        found |= {f"{name}.{key}": caution for key, caution in by_signature[signature].items()}
    return found


def _compound_sublayers(
    decoder: nn.Module, prefix: str, blocks: Collection[str]
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Yield the sublayers that may hold an indexer, each after its name and its layer.

    An indexer is a module with several inputs, unlike a linear layer, a norm or an activation.
    """
    for layer_name, layer in decoder.named_modules(prefix=prefix):
        if not isinstance(layer, GradientCheckpointingLayer):
            continue
        for key, child in layer.named_children():
            name = f"{layer_name}.{key}"
            parts = list(child.children())
            is_recurrent = any(isinstance(part, CONVOLUTIONS) for part in parts)
            has_experts = any(f"{block}.".startswith(f"{name}.") for block in blocks)
            if is_recurrent or has_experts or isinstance(child, nn.ModuleList):
                continue
            if any(map(_has_several_inputs, parts)):
                yield name, layer, child


def _has_several_inputs(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) > 1


def _layer_calls(decoder: nn.Module) -> _LayerCalls:
    """Run a decoder with layers that only record their arguments. If that fails, return none."""
    layers = [each for each in decoder.modules() if isinstance(each, GradientCheckpointingLayer)]
    calls: _LayerCalls = {}

    def record(layer: nn.Module, extra_results: int, *args: Any, **kwargs: Any) -> Any:
        calls[layer] = args, kwargs
        hidden_states = args[0] if args else kwargs["hidden_states"]
        return (hidden_states, *[None] * extra_results) if extra_results else hidden_states

    tokens = min(_TOKENS, getattr(decoder.config, "max_position_embeddings", None) or _TOKENS)
    for extra_results in range(3):  # A layer may return more than its hidden states.
        for layer in layers:
            layer.forward = partial(record, layer, extra_results)
        try:
            with suppress(Exception), torch.no_grad(), torch.device("meta"), _SelectionTracer({}):
                decoder(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
                return calls
        finally:
            for layer in layers:
                del layer.forward
    return {}


def _trace(layer: nn.Module, sublayer: nn.Module, calls: _LayerCalls) -> dict[str, Caution]:
    """Run a layer until a sublayer returns, and tell which of the sublayer's tensors select."""
    tensors = sublayer.state_dict(keep_vars=True)
    tracer = _SelectionTracer(tensors)

    def stop(module: nn.Module, args: Any, output: Any) -> None:
        raise _ReturnedError(tracer.sources(output))

    try:
        args, kwargs = calls[layer]
        with sublayer.register_forward_hook(stop), torch.no_grad(), torch.device("meta"), tracer:
            layer(*args, **kwargs)
    except _ReturnedError as returned:
        shared = dict.fromkeys(tracer.selecting & returned.args[0], Caution.FEEDS_INDEXER)
        return dict.fromkeys(tracer.selecting, Caution.INDEXER) | shared
    except Exception:  # The model's code may need real values.
        return dict.fromkeys(tensors, Caution.UNTRACED)
    return {}  # On text alone, the layer does not call it.
