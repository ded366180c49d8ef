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
    """One MoE block. All names are those in memory.

    Attributes:
        name: the block's name.
        router: its router's matrix.
        bias: the name of the bias that its routing adds to the scores, if it has one.
        stacks: gate and up (or only up), then down.
        requirements: what it asks of a kernel.
        returns_pair: whether transformers' block returns its router's results beside its output.
    """

    name: str
    router: Entry
    bias: str | None
    stacks: tuple[Entry, ...]
    requirements: MoeRequirements
    returns_pair: bool


def expert_stacks(plan: Plan) -> dict[str, list[Entry]]:
    """List a plan's MoE blocks in order, by their names in memory, each with its expert stacks."""
    stacks: dict[str, list[Entry]] = {}
    for entry in plan.entries:
        if entry.role is Role.EXPERTS:
            assert entry.moe_block, "a plan from a document does not know its MoE blocks"
            stacks.setdefault(entry.moe_block, []).append(entry)
    return stacks


def moe_blocks(hf_model: PreTrainedModel, plan: Plan) -> dict[str, MoeBlock]:
    """Describe each MoE block, having checked its family's routing against the model's code."""
    family = family_of(hf_model.config)
    routers = {entry.moe_block: entry for entry in plan.entries if entry.role is Role.ROUTER}
    biases = [entry for entry in plan.entries if entry.role is Role.ROUTER_BIAS]

    blocks = {}
    returns_pair = {}  # Each kind of block is checked once.
    for name, stacks in expert_stacks(plan).items():
        assert family.routing
        routing = family.routing(hf_model.config.get_text_config())
        module = hf_model.get_submodule(name)
        router = routers[name]
        linear_bias = router.name.removesuffix("weight") + "bias"
        bias = next((e.name for e in biases if e.moe_block == name and e.name != linear_bias), None)
        experts, inner, hidden = stacks[0].part_shape
        check_integer("The number of experts", experts, least=1, most=2**15)
        routing.check_experts(experts)
        if (kind := (type(module), router.shape)) not in returns_pair:
            names = (router.name, linear_bias, bias)
            local_names = (each and each.removeprefix(f"{name}.") for each in names)
            returns_pair[kind] = check_routing(module, routing, *local_names)
        requirements = MoeRequirements(
            routing=routing,
            function=family.function(module.experts),
            precisions=_distinct_precisions(stacks),
            experts=experts,
            hidden=hidden,
            inner=inner,
            biased=len(list(module.experts.parameters())) > len(stacks),
        )
        blocks[name] = MoeBlock(name, router, bias, tuple(stacks), requirements, returns_pair[kind])
    return blocks


def requirements_of(plan: Plan, blocks: dict[str, MoeBlock], device: str) -> Requirements:
    """Collect what a planned model needs of its kernels on this type of device."""
    linears = [entry for entry in plan.entries if entry.role in (Role.LINEAR, Role.ROUTER)]
    moes = dict.fromkeys(block.requirements for block in blocks.values())
    return Requirements(device, _distinct_precisions(linears), tuple(moes))


def _distinct_precisions(entries: list[Entry]) -> tuple[LayerPrecision, ...]:
    return tuple(dict.fromkeys(LayerPrecision(e.scheme, e.activations) for e in entries))
