"""The shapes that vLLM 0.32.0, SGLang 1.0.1 and transformers 5.27.1 refuse or misread.

`plan` asks before any work and `check` afterwards. docs/plans.md tabulates the rules.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from lowroll.compat.linear_shapes import integer_settings, linear_shape
from lowroll.compat.shape_rules import ModuleShape, ShapeFault, shape_fault
from lowroll.errors import LowrollError, check_choice, check_integer, short_list
from lowroll.planning import Plan, Role
from lowroll.planning.modules import ServedModule, TensorSplit, served_modules
from lowroll.planning.server_names import SERVERS

TARGETS = {"vllm": "vLLM", "sglang": "SGLang", "transformers": "transformers"}
_TP_SIZES = range(1, 129)


class ShapeError(LowrollError):
    """A target would not load the model's shapes on this many ranks."""


@dataclass(frozen=True)
class ShapeProblem:
    """The modules of one shape that do not load as they should.

    Attributes:
        modules: their names.
        cause: what is wrong, and what each target then does.
        remedy: the tensor-parallel sizes at which this shape is fine, and what else helps.
    """

    modules: tuple[str, ...]
    cause: str
    remedy: str


def check_deployment(target: str | None, tp_size: int) -> None:
    """Refuse an unknown target, or a tensor-parallel size that is out of range."""
    if target is not None:
        check_choice("target", target, TARGETS)
    check_integer("tensor_parallel", tp_size, least=1, most=max(_TP_SIZES))


def required_targets(target: str | None, tp_size: int) -> tuple[str, ...]:
    """List the targets that the shapes must suit. Several ranks imply both servers."""
    if target:
        return (target,)
    return SERVERS if tp_size > 1 else ()


def shape_problems(
    plan: Plan,
    config: PreTrainedConfig,
    targets: Sequence[str],
    tp_size: int,
    dialect: str | None = None,
    expert_parallel: bool = False,
) -> list[ShapeProblem]:
    """Find the shapes that any of the targets refuses or misreads. The default dialect is `fp8`.

    With `expert_parallel`, each rank holds whole experts, so only the other layers have to split.
    """
    found = []
    for shape, modules in _modules_by_shape(plan, config, expert_parallel).items():
        if faults := _faults(shape, targets, tp_size, dialect):
            working = [size for size in _TP_SIZES if not _faults(shape, targets, size, dialect)]
            remedies = dict.fromkeys(fault.remedy for fault in faults.values() if fault.remedy)
            remedy = " ".join([f"Rank counts that work: {format_sizes(working)}.", *remedies])
            found.append(ShapeProblem(tuple(modules), " ".join(_describe(faults)), remedy))
    return found


def check_shapes(
    plan: Plan,
    config: PreTrainedConfig,
    targets: Sequence[str],
    tp_size: int,
    dialect: str | None = None,
    expert_parallel: bool = False,
) -> None:
    """Refuse a plan that has any of `shape_problems`, and name the rank counts that work."""
    if not targets:
        return
    if not (problems := shape_problems(plan, config, targets, tp_size, dialect, expert_parallel)):
        return
    lines = "".join(f"- {short_list(p.modules, 1)}: {p.cause} {p.remedy}\n" for p in problems)
    working = format_sizes(working_tp_sizes(plan, config, targets, dialect, expert_parallel))
    raise ShapeError(
        f"This {plan.model_type} model in {plan.format} would not load as it should.\n"
        f"{lines}Rank counts that work for the whole model: {working}."
    )


def working_tp_sizes(
    plan: Plan,
    config: PreTrainedConfig,
    targets: Sequence[str],
    dialect: str | None = None,
    expert_parallel: bool = False,
) -> list[int]:
    """List the tensor-parallel sizes at which the whole model suits all of these targets."""
    sizes = list(_TP_SIZES)
    for shape in _modules_by_shape(plan, config, expert_parallel):
        sizes = [size for size in sizes if not _faults(shape, targets, size, dialect)]
    return sizes


def format_sizes(sizes: Sequence[int]) -> str:
    """Write parallel sizes as a list for a message."""
    return ", ".join(map(str, sizes)) or "none"


def _faults(
    shape: ModuleShape, targets: Sequence[str], tp_size: int, dialect: str | None
) -> dict[str, ShapeFault]:
    found = {target: shape_fault(shape, target, tp_size, dialect or "fp8") for target in targets}
    return {target: fault for target, fault in found.items() if fault}


def _describe(faults: dict[str, ShapeFault]) -> Iterator[str]:
    """Yield a sentence for each cause, and then one for each outcome that it has in the targets."""
    causes: dict[str, dict[str, list[str]]] = {}
    for target, fault in faults.items():
        causes.setdefault(fault.cause, {}).setdefault(fault.outcome, []).append(TARGETS[target])
    for cause, outcomes in causes.items():
        yield f"{cause}."
        yield from (f"In {' and '.join(names)}, {outcome}." for outcome, names in outcomes.items())


def _modules_by_shape(
    plan: Plan, config: PreTrainedConfig, expert_parallel: bool
) -> dict[ModuleShape, list[str]]:
    """Group the names of a plan's experts and linear layers by their shapes, experts first."""
    settings = integer_settings(config.get_text_config())
    shapes = defaultdict(list)
    for module in sorted(served_modules(plan), key=lambda module: module.role is not Role.EXPERTS):
        if module.role is Role.EXPERTS:
            shapes[_experts_shape(module, plan.model_type, expert_parallel)].append(module.name)
        elif module.role is Role.LINEAR:
            shapes[linear_shape(module, settings)].append(module.name)
    return shapes


def _experts_shape(module: ServedModule, model_type: str, expert_parallel: bool) -> ModuleShape:
    down = module.entries[-1]
    count, hidden, inner = down.part_shape
    padded = model_type == "gpt_oss" and down.scheme is not None and down.scheme.name == "mxfp4"
    return ModuleShape(
        "experts",
        TensorSplit.EXPERTS,
        (inner,),
        hidden,
        down.scheme,
        module.mixed,
        padded=padded,
        whole_experts=count if expert_parallel else 0,
    )
