"""The shapes that vLLM 0.32.0, SGLang 1.0.1 and transformers 5.27.1 refuse or misread.

`plan` asks before any work and `check` afterwards. docs/plans.md tabulates the rules.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from lowroll.compat.shape_rules import Fault, Setting, Shape, Split, fault_in
from lowroll.errors import check_choice, check_integer
from lowroll.planning.modules import ServedModule, served_modules
from lowroll.planning.plans import Plan, Role

TARGETS = {"vllm": "vLLM", "sglang": "SGLang", "transformers": "transformers"}
SERVERS = ("vllm", "sglang")
MOST_RANKS = 128

# Servers choose how to split a layer by hand, model by model, so its name is all there is to go by.
_SPLITS = {
    **dict.fromkeys(("qkv_proj", "wqkv", "q_proj", "q_b_proj", "kv_b_proj"), Split.HEADS),
    **dict.fromkeys(("gate_up_proj", "up_proj"), Split.ROWS),
    **dict.fromkeys(("o_proj", "out_proj", "wo", "down_proj", "w2"), Split.COLUMNS),
}


@dataclass(frozen=True)
class Misfit:
    """Modules of one shape that do not load as they should.

    Attributes:
        modules: their names.
        cause: what is wrong, and what each target then does.
        ranks: the tensor-parallel sizes at which this shape is fine.
        remedy: those, and what else helps.
    """

    modules: tuple[str, ...]
    cause: str
    ranks: tuple[int, ...]
    remedy: str


def check_deployment(target: str | None, ranks: int) -> None:
    if target is not None:
        check_choice("target", target, TARGETS)
    check_integer("tensor_parallel", ranks, least=1, most=MOST_RANKS)


def required_targets(target: str | None, ranks: int) -> tuple[str, ...]:
    """Those that the shapes have to suit. To ask for several ranks is to ask for a server."""
    return (target,) if target else SERVERS if ranks > 1 else ()


def misfits(
    plan: Plan,
    config: PreTrainedConfig,
    targets: Sequence[str],
    ranks: int,
    dialect: str | None = None,
) -> list[Misfit]:
    """Without a dialect, block FP8 is taken to be in `fp8`."""

    def faults(shape: Shape, ranks: int) -> dict[str, Fault]:
        found = {t: fault_in(shape, Setting(t, ranks, dialect or "fp8")) for t in targets}
        return {target: fault for target, fault in found.items() if fault}

    result = []
    for shape, modules in _shapes(plan, config).items():
        if found := faults(shape, ranks):
            working = tuple(n for n in range(1, MOST_RANKS + 1) if not faults(shape, n))
            remedies = dict.fromkeys(fault.remedy for fault in found.values() if fault.remedy)
            remedy = " ".join([f"Rank counts that work: {counts(working)}.", *remedies])
            result.append(Misfit(tuple(modules), " ".join(_sentences(found)), working, remedy))
    return result


def working_ranks(
    plan: Plan,
    config: PreTrainedConfig,
    targets: Sequence[str],
    dialect: str | None = None,
    whole_experts: bool = False,
) -> list[int]:
    """The tensor-parallel sizes at which the whole model suits all of these targets."""
    shapes, own = _shapes(plan, config), dialect or "fp8"
    return [
        ranks
        for ranks in range(1, MOST_RANKS + 1)
        if not any(
            fault_in(s, Setting(t, 1 if whole_experts and s.split is Split.EXPERTS else ranks, own))
            for s in shapes
            for t in targets
        )
    ]


def counts(ranks: Sequence[int]) -> str:
    return ", ".join(map(str, ranks)) or "none"


def _sentences(faults: dict[str, Fault]) -> Iterator[str]:
    causes: dict[str, dict[str, list[str]]] = {}
    for target, fault in faults.items():
        causes.setdefault(fault.cause, {}).setdefault(fault.outcome, []).append(TARGETS[target])
    for cause, outcomes in causes.items():
        yield f"{cause}."
        yield from (f"In {' and '.join(names)}, {what}." for what, names in outcomes.items())


def _shapes(plan: Plan, config: PreTrainedConfig) -> dict[Shape, list[str]]:
    text = config.get_text_config()
    heads = _count(text, "num_attention_heads") or 1
    kv_heads = _count(text, "num_key_value_heads") or heads
    shapes: dict[Shape, list[str]] = {}
    for module in served_modules(plan):
        if module.role is Role.EXPERTS:
            shapes.setdefault(_of_experts(module, plan.model_type), []).append(module.name)
        elif module.role is Role.LINEAR:
            shapes.setdefault(_of_linear(module, heads, kv_heads), []).append(module.name)
    return dict(sorted(shapes.items(), key=lambda item: item[0].split is not Split.EXPERTS))


def _count(config: Any, key: str) -> int | None:
    value = config.to_dict().get(config.attribute_map.get(key, key))
    return value if isinstance(value, int) else None


def _of_experts(module: ServedModule, model_type: str) -> Shape:
    _, hidden, inner = module.entries[-1].part_shape
    scheme = module.entries[-1].scheme
    padded = model_type == "gpt_oss" and scheme is not None and scheme.name == "mxfp4"
    return Shape("experts", Split.EXPERTS, (inner,), hidden, scheme, module.mixed, padded=padded)


def _of_linear(module: ServedModule, heads: int, kv_heads: int) -> Shape:
    split, first = _SPLITS.get(module.leaf, Split.NONE), module.entries[0]
    rows = [entry.part_shape[1] for entry in module.entries for _ in range(entry.parts)]
    shares = {"qkv_proj": (heads, kv_heads, kv_heads), "gate_up_proj": (1, 1)}.get(module.leaf)
    if shares and len(rows) == 1:  # fused on disk already
        rows = [rows[0] * share // sum(shares) for share in shares]
    head_counts = (heads, *[kv_heads] * (len(rows) - 1)) if split is Split.HEADS else ()
    columns = first.part_shape[2]
    return Shape(module.leaf, split, tuple(rows), columns, first.scheme, module.mixed, head_counts)
