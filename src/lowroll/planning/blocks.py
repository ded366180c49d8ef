"""A model's MoE blocks as the engine runs them, and what the whole model needs of its kernels."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from lowroll.errors import check_integer
from lowroll.kernels import LayerPrecision, MoeRequirements, Requirements
from lowroll.planning.families import family_of
from lowroll.planning.plans import Entry, Plan, Role
from lowroll.planning.routing_check import check_routing


@dataclass(frozen=True)
class MoeBlock:
    """One MoE block, by names in memory.

    Attributes:
        name: the block's.
        router: its router's matrix.
        bias: the bias of its routing, if that has one.
        stacks: gate and up (or only up), then down.
        needs: what it asks of a kernel.
        returns_pair: whether the stock block returns its router's results beside its own.
    """

    name: str
    router: Entry
    bias: str | None
    stacks: tuple[Entry, ...]
    needs: MoeRequirements
    returns_pair: bool


def _precisions(entries: list[Entry]) -> tuple[LayerPrecision, ...]:
    return tuple(
        dict.fromkeys(LayerPrecision(entry.scheme, entry.activations) for entry in entries)
    )


def expert_stacks(plan: Plan) -> dict[str, list[Entry]]:
    """List a plan's MoE blocks in order, by their names in memory, each with its expert stacks.

    The planner finds a block as the module whose children hold stacks, so it is two levels up.
    """
    stacks: dict[str, list[Entry]] = {}
    for entry in plan.entries:
        if entry.role is Role.EXPERTS:
            stacks.setdefault(entry.name.rsplit(".", 2)[0], []).append(entry)
    return stacks


def moe_blocks(hf_model: PreTrainedModel, plan: Plan) -> dict[str, MoeBlock]:
    """Describe each MoE block, having checked its family's routing against the model's code."""
    family = family_of(hf_model.config)
    routers = [e for e in plan.entries if e.role in (Role.ROUTER, Role.ROUTER_BIAS)]

    blocks, checked = {}, {}
    for name, own in expert_stacks(plan).items():
        assert family.routing
        module, routing = (
            hf_model.get_submodule(name),
            family.routing(hf_model.config.get_text_config()),
        )
        parts = [entry for entry in routers if entry.name.startswith(f"{name}.")]
        (router,) = (entry for entry in parts if entry.role is Role.ROUTER)
        linear_bias = router.name.removesuffix("weight") + "bias"
        bias = next((e.name for e in parts if e.name not in (router.name, linear_bias)), None)
        experts, inner, hidden = own[0].part_shape
        check_integer("The number of experts", experts, least=1, most=2**15)
        routing.check_experts(experts)
        if (kind := (type(module), router.shape)) not in checked:
            inside = [
                each and each.removeprefix(f"{name}.") for each in (router.name, linear_bias, bias)
            ]
            checked[kind] = check_routing(module, routing, *inside)
        needs = MoeRequirements(
            routing=routing,
            function=family.function(module.experts),
            precisions=_precisions(own),
            experts=experts,
            hidden=hidden,
            inner=inner,
            biased=len(list(module.experts.parameters())) > len(own),
        )
        blocks[name] = MoeBlock(name, router, bias, tuple(own), needs, checked[kind])
    return blocks


def requirements_of(plan: Plan, blocks: dict[str, MoeBlock], device: str) -> Requirements:
    linears = [entry for entry in plan.entries if entry.role in (Role.LINEAR, Role.ROUTER)]
    moes = dict.fromkeys(block.needs for block in blocks.values())
    return Requirements(device, _precisions(linears), tuple(moes))
