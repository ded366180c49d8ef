"""A model's MoE blocks as the engine runs them, and what the whole model needs of its kernels."""

from dataclasses import dataclass, replace

from transformers import GradientCheckpointingLayer, PreTrainedModel

from lowroll.errors import check_integer
from lowroll.kernels import LayerPrecision, MoeRequirements, Requirements
from lowroll.planning.families import known_family
from lowroll.planning.plans import Entry, Plan, Role
from lowroll.planning.routing_check import RouterKeys, check_routing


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
        is_layer: whether it is a whole decoder layer, which calls its router and experts itself.
        by_token_id: whether a table gives each token's experts, so that routing only weighs them.
    """

    name: str
    router: Entry
    bias: str | None
    stacks: tuple[Entry, ...]
    requirements: MoeRequirements
    returns_pair: bool
    is_layer: bool = False
    by_token_id: bool = False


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
    family = known_family(hf_model.config)
    roles = Role.ROUTER, Role.ROUTER_BIAS, Role.ROUTER_PART
    routers = [entry for entry in plan.entries if entry.role in roles]

    blocks = {}
    returns_pair = {}  # Each kind of block is checked once.
    for name, stacks in expert_stacks(plan).items():
        assert family.routing
        routing = family.routing(hf_model.config.get_text_config())
        module = hf_model.get_submodule(name)

        prefix = f"{name}."
        members = {e.name.removeprefix(prefix): e for e in routers if e.name.startswith(prefix)}
        keys = _router_keys(members)
        router = members[keys.weight]
        if keys.table:
            routing = replace(routing, bias_space=None)

        experts, inner, hidden = stacks[0].part_shape
        check_integer("The number of experts", experts, least=1, most=2**15)
        routing.check_experts(experts)
        # A whole layer cannot run on stand-ins. The check of layers at load covers its routing.
        is_layer = isinstance(module, GradientCheckpointingLayer)
        if (kind := (type(module), router.shape, keys)) not in returns_pair:
            returns_pair[kind] = not is_layer and check_routing(module, routing, keys)
        requirements = MoeRequirements(
            routing=routing,
            function=family.function(module.experts),
            precisions=_distinct_precisions(stacks),
            experts=experts,
            hidden=hidden,
            inner=inner,
            biased=len(list(module.experts.parameters())) > len(stacks),
        )
        blocks[name] = MoeBlock(
            name=name,
            router=router,
            bias=prefix + keys.bias if keys.bias else None,
            stacks=tuple(stacks),
            requirements=requirements,
            returns_pair=returns_pair[kind],
            is_layer=is_layer,
            by_token_id=bool(keys.table),
        )
    return blocks


def _router_keys(members: dict[str, Entry]) -> RouterKeys:
    """Tell a router's tensors apart, given their entries by their names within the block."""
    (weight,) = (key for key, entry in members.items() if entry.role is Role.ROUTER)
    linear_bias = weight.removesuffix("weight") + "bias"
    biases = (k for k, e in members.items() if e.role is Role.ROUTER_BIAS and k != linear_bias)
    tables = (key for key, entry in members.items() if not entry.dtype.is_floating_point)
    return RouterKeys(weight, linear_bias, next(biases, None), next(tables, None))


def requirements_of(plan: Plan, blocks: dict[str, MoeBlock], device: str) -> Requirements:
    """Collect what a planned model needs of its kernels on this type of device."""
    linears = [entry for entry in plan.entries if entry.role in (Role.LINEAR, Role.ROUTER)]
    if head := plan.int8_head:
        linears.append(head)
    moes = dict.fromkeys(block.requirements for block in blocks.values())
    return Requirements(device, _distinct_precisions(linears), tuple(moes))


def _distinct_precisions(entries: list[Entry]) -> tuple[LayerPrecision, ...]:
    return tuple(dict.fromkeys(LayerPrecision(e.scheme, e.activations) for e in entries))
