"""What each tensor of a model does, read from the model's structure."""

from dataclasses import dataclass, field

from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from lowroll.errors import LowrollError
from lowroll.planning.layouts import ExpertLayout
from lowroll.planning.plans import Role
from lowroll.planning.routers import CONVOLUTIONS, find_moe_blocks


@dataclass(frozen=True)
class Use:
    """A tensor's role and, for a matrix, its layout."""

    role: Role
    layout: ExpertLayout = field(default_factory=ExpertLayout)


def tensor_uses(model: PreTrainedModel) -> dict[Tensor, Use]:
    """The use of every tensor in the model's `state_dict`."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    prefix = next((name for name, module in model.named_modules() if module is decoder), None)
    width = getattr(model.config.get_text_config(), "hidden_size", None)
    if prefix is None or decoder is head or not isinstance(width, int):
        raise LowrollError(
            f"Unsupported architecture: found no single decoder in {type(model).__name__}."
        )
    tensors = model.state_dict(keep_vars=True)

    uses: dict[Tensor, Use] = {}
    for block in find_moe_blocks(decoder, prefix, width):
        for name, layout in block.stacks.items():
            uses[tensors[f"{block.name}.{name}"]] = Use(Role.EXPERTS, layout)
        for name, role in block.router.items():
            uses[tensors[f"{block.name}.{name}"]] = Use(role)
        for module in model.get_submodule(block.name).modules():
            # One number a token, inside an MoE block, can only weight a shared expert.
            if isinstance(module, nn.Linear) and module.out_features == 1:
                uses.setdefault(module.weight, Use(Role.SHARED_GATE))

    # The head comes last, so that a tensor tied to it counts as the embedding.
    modules = [module for module in decoder.modules() if module is not head]
    for module in [*modules, head] if isinstance(head, nn.Module) else modules:
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name, tensor in own:
            is_head = module is head and tensor.ndim == 2
            uses.setdefault(tensor, Use(Role.HEAD) if is_head else _use(module, name, tensor))
    return {tensor: uses.get(tensor) or Use(Role.TOWER) for tensor in tensors.values()}


def _use(module: nn.Module, name: str, tensor: Tensor) -> Use:
    if isinstance(module, nn.Embedding):
        return Use(Role.EMBEDDING if tensor is module.weight else Role.OTHER)
    if isinstance(module, CONVOLUTIONS):
        return Use(Role.CONVOLUTION)
    if isinstance(module, nn.Linear | Conv1D) and tensor is module.weight:
        # GPT-2's Conv1D is no convolution: it is a linear layer that stores [K, N].
        return Use(Role.LINEAR, ExpertLayout(transposed=isinstance(module, Conv1D)))
    # All the rest are kept. The names serve only to give a better reason.
    if "Norm" in type(module).__name__:
        return Use(Role.NORM)
    return Use(Role.BIAS if name.endswith("bias") else Role.OTHER)
