"""The role of each tensor in a model, read from the model's structure."""

from typing import NamedTuple

from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from lowroll.errors import LowrollError
from lowroll.planning.expert_layouts import MatrixLayout
from lowroll.planning.indexers import find_indexers
from lowroll.planning.plans import Caution, Role
from lowroll.planning.routers import CONVOLUTIONS, find_moe_blocks


class TensorUse(NamedTuple):
    """A tensor's role, its layout if it is a matrix, and any caution about it."""

    role: Role
    layout: MatrixLayout = MatrixLayout()
    caution: Caution | None = None


def tensor_uses(hf_model: PreTrainedModel) -> dict[Tensor, TensorUse]:
    """Find the use of every tensor in the model's `state_dict`."""
    decoder = hf_model.get_decoder()
    head = hf_model.get_output_embeddings()
    prefix = next((name for name, module in hf_model.named_modules() if module is decoder), None)
    hidden = getattr(hf_model.config.get_text_config(), "hidden_size", None)
    if prefix is None or decoder is head or not isinstance(hidden, int):
        raise LowrollError(
            f"Unsupported architecture: found no single decoder in {type(hf_model).__name__}."
        )
    tensors = hf_model.state_dict(keep_vars=True)

    uses = {}
    blocks = find_moe_blocks(decoder, prefix, hidden)
    for block, traced in blocks.items():
        for name, layout in traced.stacks.items():
            uses[tensors[f"{block}.{name}"]] = TensorUse(Role.EXPERTS, layout)
        for name, role in traced.router.items():
            uses[tensors[f"{block}.{name}"]] = TensorUse(role)
        for module in hf_model.get_submodule(block).modules():
            # One number a token, inside an MoE block, can only weight a shared expert.
            if isinstance(module, nn.Linear) and module.out_features == 1:
                uses.setdefault(module.weight, TensorUse(Role.SHARED_GATE))

    # The head comes last, so that a tensor tied to it counts as the embedding.
    modules = [module for module in decoder.modules() if module is not head]
    if isinstance(head, nn.Module):
        modules.append(head)
    for module in modules:
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name, tensor in own:
            if module is head and tensor.ndim == 2:
                uses.setdefault(tensor, TensorUse(Role.HEAD))
            uses.setdefault(tensor, _use_by_class(module, name, tensor))
    for name, caution in find_indexers(decoder, prefix, blocks).items():
        use = uses[tensors[name]]
        if use.role is Role.LINEAR or (caution is Caution.INDEXER and use.role is not Role.ROUTER):
            uses[tensors[name]] = use._replace(caution=caution)
    return {tensor: uses.get(tensor, TensorUse(Role.TOWER)) for tensor in tensors.values()}


def _use_by_class(module: nn.Module, name: str, tensor: Tensor) -> TensorUse:
    if isinstance(module, nn.Embedding):
        return TensorUse(Role.EMBEDDING if tensor is module.weight else Role.OTHER)
    if isinstance(module, CONVOLUTIONS):
        return TensorUse(Role.CONVOLUTION)
    if isinstance(module, nn.Linear | Conv1D) and tensor is module.weight:
        # GPT-2's Conv1D is no convolution: it is a linear layer that stores [K, N].
        return TensorUse(Role.LINEAR, MatrixLayout(transposed=isinstance(module, Conv1D)))
    # All the rest are kept. The names serve only to give a better reason.
    if "Norm" in type(module).__name__:
        return TensorUse(Role.NORM)
    return TensorUse(Role.BIAS if name.endswith("bias") else Role.OTHER)
