"""What each tensor of a model does, read from the model's structure."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedModel

from lowroll.planning.records import Role
from lowroll.planning.routers import CONVOLUTIONS, MoeBlock, find_moe_blocks


@dataclass(frozen=True)
class Use:
    """A tensor's role and, for experts, its layout. `Entry` describes the fields."""

    role: Role
    parts: int = 1
    transposed: bool = False


def _expert_uses(block: MoeBlock, tensors: dict[str, Tensor]) -> dict[str, Use]:
    """Tell [E, 2I, H] with [E, H, I] from their transposes, and from ungated experts."""
    uses = dict.fromkeys(block.stacks, Use(Role.EXPERTS))
    if len(block.stacks) == 2 and tensors[block.stacks[0]].ndim == 3:
        first, second = block.stacks
        (_, *up), (_, *down) = tensors[first].shape, tensors[second].shape
        if up == [2 * down[1], down[0]]:
            uses[first] = Use(Role.EXPERTS, parts=2)
        elif up == [down[1], 2 * down[0]]:
            uses[first] = Use(Role.EXPERTS, parts=2, transposed=True)
            uses[second] = Use(Role.EXPERTS, transposed=True)
    return uses


def tensor_uses(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Use]:
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    inside = next((name for name, module in model.named_modules() if module is decoder), "")
    inside = f"{inside}." if inside else ""
    blocks = find_moe_blocks(model, inside, model.config.get_text_config().hidden_size)

    uses: dict[str, Use] = {}
    for block in blocks:
        uses |= _expert_uses(block, tensors)
        for name in block.router:
            uses[name] = Use(Role.ROUTER if tensors[name].ndim == 2 else Role.ROUTER_BIAS)

    def role_of(name: str, tensor: Tensor) -> Role:
        module = model.get_submodule(name.rpartition(".")[0])
        if module is head and tensor.ndim == 2:
            return Role.HEAD
        if isinstance(module, nn.Embedding):
            return Role.EMBEDDING
        if module is not head and not name.startswith(inside):
            return Role.TOWER
        if isinstance(module, CONVOLUTIONS):
            return Role.CONVOLUTION
        if not isinstance(module, nn.Linear) or tensor is not module.weight:
            # All of these are kept. The names serve only to give a better reason.
            if "Norm" in type(module).__name__:
                return Role.NORM
            return Role.BIAS if name.endswith("bias") else Role.OTHER
        # One number a token, inside an MoE block, can only weight a shared expert.
        if module.out_features == 1 and any(name.startswith(f"{b.name}.") for b in blocks):
            return Role.SHARED_GATE
        return Role.LINEAR

    return {name: uses.get(name) or Use(role_of(name, tensor)) for name, tensor in tensors.items()}
