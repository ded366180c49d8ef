"""The check at load that each of our layers computes what transformers' own does.

A twin of the model runs on a few tokens, first in transformers and then on our layers. Each of ours
is given the input that transformers' had, so a difference is laid to the layer that made it.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from lowroll.errors import LowrollError, short_message
from lowroll.kernels import PAGE_SIZE, PagedBatch
from lowroll.model.building import build_model
from lowroll.model.inference import InferenceModel
from lowroll.model.layers import ForwardBatch, Layer
from lowroll.model.positions import RotaryEmbedding
from lowroll.model.twin import VOCABULARY, TwinWeights, build_twin
from lowroll.planning import MoeBlock, Plan
from lowroll.utils.isolation import true_fp32, warn

_TOKENS = 8
_TOLERANCE = 2e-4  # of a token's norm

_passed: set[str] = set()
"""The configurations that have passed in this process."""


class _MismatchError(Exception):
    """A layer's result is not transformers'. The message says which, and by how much."""


@true_fp32()
def check_layers(config: PreTrainedConfig, plan: Plan, blocks: dict[str, MoeBlock]) -> None:
    """Refuse a model of which any kind of layer would not give transformers' result."""
    key = json.dumps(config.to_dict() | {"_name_or_path": None}, default=str)
    if key in _passed:
        return
    input_ids = torch.arange(_TOKENS) * 7 % VOCABULARY
    mismatch = None
    for seed in range(2):  # A near tie between two experts may round either way, but not twice.
        with _quiet_transformers():
            twin = build_twin(config, seed)
            try:
                outputs = _run_transformers(twin, input_ids)
            except Exception as error:  # another library may have put GPU kernels in its modules
                warn(
                    f"lowroll's layers are not checked against this {config.model_type} model's, "
                    f"since transformers cannot run it on the CPU: {short_message(error)}"
                )
                return
        try:
            _compare(twin, plan, blocks, input_ids, outputs)
        except _MismatchError as error:
            mismatch = error
        else:
            _passed.add(key)
            return
    raise LowrollError(
        f"Unsupported architecture: the engine would run this {config.model_type} model wrongly. "
        f"On {_TOKENS} tokens and random weights, {mismatch}."
    )


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hold back transformers' advice on faster kernels, which does not concern the engine."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _first(output: Any) -> Any:
    """Return the hidden states among a module's results."""
    return output[0] if isinstance(output, tuple) else output


@torch.no_grad()
def _run_transformers(twin: PreTrainedModel, input_ids: Tensor) -> dict[str, Tensor]:
    """Return each module's output, by its name. The model's own name is empty: its logits."""
    outputs = {}

    def record(name: str, module: nn.Module, args: object, output: Any) -> None:
        if isinstance(_first(output), Tensor):
            outputs[name] = _first(output).clone()

    hooks = [m.register_forward_hook(partial(record, name)) for name, m in twin.named_modules()]
    outputs[""] = twin(input_ids=input_ids[None], use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return outputs


@torch.no_grad()
def _compare(
    twin: PreTrainedModel,
    plan: Plan,
    blocks: dict[str, MoeBlock],
    input_ids: Tensor,
    outputs: dict[str, Tensor],
) -> None:
    """Put our layers into the twin and run it. Raise at the first result that differs."""
    classes = {name: type(module).__name__ for name, module in twin.named_modules()}
    weights = TwinWeights(twin, plan)
    present = {
        name: block for name, block in blocks.items() if block.router.name in weights.matrices
    }
    model = build_model(twin, weights, present)

    def check(name: str, actual: Tensor) -> Tensor:
        expected = outputs[name].view(actual.shape)
        error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max()
        if not error <= _TOLERANCE:
            what = name or "the LM head"
            raise _MismatchError(f"{what} is {error:.2%} off transformers' {classes[name]}")
        return expected.clone()

    def correct(layer: Layer, args: object, output: Any) -> Any:
        if _first(output) is None:  # A router's choice shows in the result of its experts.
            return output
        expected = check(layer.name, _first(output))
        return (expected, *output[1:]) if isinstance(output, tuple) else expected

    for layer in _outermost_layers(model.decoder):
        if not isinstance(layer, RotaryEmbedding):  # Its tables show in attention's result.
            layer.register_forward_hook(correct)
    logits, _ = model(input_ids, _one_sequence(model), torch.arange(_TOKENS))
    check("", logits)


def _outermost_layers(module: nn.Module) -> Iterator[Layer]:
    """Yield those of our layers that transformers' own code calls."""
    for child in module.children():
        yield from [child] if isinstance(child, Layer) else _outermost_layers(child)


def _one_sequence(model: InferenceModel) -> ForwardBatch:
    """Allocate the caches for a sequence that fits on one page."""
    assert _TOKENS <= PAGE_SIZE
    model.ensure_positions(_TOKENS)
    empty = partial(torch.empty, 1, dtype=torch.float32)
    pages = {name: empty(*model.backend.page_shape(*s)) for name, s in model.kv_shapes.items()}
    states = {name: [empty(*s) for s in shapes] for name, shapes in model.state_shapes.items()}
    positions = torch.arange(_TOKENS)
    row = positions.new_zeros(1)
    paged = PagedBatch(positions, row.expand(_TOKENS), positions, row[None], row)
    return ForwardBatch(model.backend, paged, pages, states)
