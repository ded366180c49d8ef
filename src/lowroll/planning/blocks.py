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
            # `find_moe_blocks` takes only the parameters of a block's own children for stacks.
            block, _child, _parameter = entry.name.rsplit(".", 2)
            stacks.setdefault(block, []).append(entry)
    return stacks


def moe_blocks(hf_model: PreTrainedModel, plan: Plan) -> dict[str, MoeBlock]:
    """Describe each MoE block, having checked its family's routing against the model's code."""
    family = family_of(hf_model.config)
    routers = [e for e in plan.entries if e.role in (Role.ROUTER, Role.ROUTER_BIAS)]

    blocks = {}
    returns_pair = {}  # Each kind of block is checked once.
    for name, stacks in expert_stacks(plan).items():
        assert family.routing
        routing = family.routing(hf_model.config.get_text_config())
        module = hf_model.get_submodule(name)

        # A key is a name within the block. A router may have two biases: that of its linear layer,
        # and one that the routing adds to the scores.
        prefix = f"{name}."
        members = {e.name.removeprefix(prefix): e for e in routers if e.name.startswith(prefix)}
        (weight_key,) = (key for key, entry in members.items() if entry.role is Role.ROUTER)
        router = members[weight_key]
        linear_bias_key = weight_key.removesuffix("weight") + "bias"
        bias_key = next((key for key in members if key not in (weight_key, linear_bias_key)), None)

        experts, inner, hidden = stacks[0].part_shape
        check_integer("The number of experts", experts, least=1, most=2**15)
        routing.check_experts(experts)
        if (kind := (type(module), router.shape)) not in returns_pair:
            keys = weight_key, linear_bias_key, bias_key
            returns_pair[kind] = check_routing(module, routing, *keys)
        requirements = MoeRequirements(
            routing=routing,
            function=family.function(module.experts),
            precisions=_distinct_precisions(stacks),
            experts=experts,
            hidden=hidden,
            inner=inner,
            biased=len(list(module.experts.parameters())) > len(stacks),
        )
        bias = prefix + bias_key if bias_key else None
        blocks[name] = MoeBlock(name, router, bias, tuple(stacks), requirements, returns_pair[kind])
    return blocks


def requirements_of(plan: Plan, blocks: dict[str, MoeBlock], device: str) -> Requirements:
    """Collect what a planned model needs of its kernels on this type of device."""
    linears = [entry for entry in plan.entries if entry.role in (Role.LINEAR, Role.ROUTER)]
    moes = dict.fromkeys(block.requirements for block in blocks.values())
    return Requirements(device, _distinct_precisions(linears), tuple(moes))


def _distinct_precisions(entries: list[Entry]) -> tuple[LayerPrecision, ...]:
    return tuple(dict.fromkeys(LayerPrecision(e.scheme, e.activations) for e in entries))
