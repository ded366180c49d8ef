"""A plan's matrices as vLLM and SGLang hold them: fused, and a layer's experts as one module.

Servers fuse and split each layer by hand, model by model, so its name is all there is to go by.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from lowroll.planning.plans import Caution, Entry, Plan, Role


class TensorSplit(Enum):
    """The dimension of a weight [N, K] that tensor parallelism divides among the ranks."""

    NONE = auto()
    ROWS = auto()  # vLLM's ColumnParallelLinear
    HEADS = auto()  # rows, by whole heads
    COLUMNS = auto()  # vLLM's RowParallelLinear
    EXPERTS = auto()  # the inner width: the rows of gate and up, and the columns of down


# The linear layers that servers fuse or split: their name for it, its split, and its members.
_SERVED_LINEARS = (
    ("qkv_proj", TensorSplit.HEADS, ("q_proj", "k_proj", "v_proj")),
    ("wqkv", TensorSplit.HEADS, ("wq", "wk", "wv")),
    ("gate_up_proj", TensorSplit.ROWS, ("gate_proj", "up_proj")),
    ("gate_up_proj", TensorSplit.ROWS, ("w1", "w3")),
    ("fused_qkv_a_proj", TensorSplit.NONE, ("q_a_proj", "kv_a_proj_with_mqa")),
    ("fused_wqa_wkv", TensorSplit.NONE, ("wq_a", "wkv")),  # DeepSeek-V4's, on disk
    ("fused_wqa_wkv", TensorSplit.NONE, ("q_a_proj", "kv_proj")),  # and in memory
    ("in_proj_qkvz", TensorSplit.ROWS, ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", TensorSplit.ROWS, ("in_proj_b", "in_proj_a")),
    *((name, TensorSplit.HEADS, ()) for name in ("q_proj", "q_b_proj", "kv_b_proj", "wq_b")),
    *((name, TensorSplit.ROWS, ()) for name in ("up_proj", "input_linear", "wo_a")),
    *((name, TensorSplit.COLUMNS, ()) for name in ("o_proj", "out_proj", "wo", "down_proj", "w2")),
    *((name, TensorSplit.COLUMNS, ()) for name in ("output_linear", "wo_b")),
)
_SPLITS = {name: split for name, split, _ in _SERVED_LINEARS}
FUSED_NAMES = {members[0]: name for name, _, members in reversed(_SERVED_LINEARS) if members}
"""The name of each fused layer, by that of its first member on disk."""
# The layers that servers build without a quantization config, by the ends of their names on disk.
_NEVER_QUANTIZED = (".compressor.wkv", ".compressor.wgate", ".indexer.weights_proj")
# MiniMax-M3's indexer, which vLLM makes a part of qkv_proj, so that it cannot be kept alone.
_FUSED_INDEXER = (".index_q_proj", ".index_k_proj")


@dataclass(frozen=True)
class ServedModule:
    """A module that a reader either quantizes or leaves alone, as a whole.

    Attributes:
        name: what the reader calls it.
        role: what it does.
        entries: its matrices.
        members: the modules on disk that are fused into it; for experts, those of the first.
    """

    name: str
    role: Role
    entries: tuple[Entry, ...]
    members: tuple[str, ...] = ()

    @property
    def leaf(self) -> str:
        """The last component of its name."""
        return self.name.rpartition(".")[2]

    @property
    def split(self) -> TensorSplit:
        """How servers divide a linear layer. Each rank holds all of an indexer."""
        if ".indexer." in self.name:
            return TensorSplit.NONE
        return _SPLITS.get(self.leaf, TensorSplit.NONE)

    @property
    def quantized(self) -> bool:
        """Whether any of its matrices is quantized."""
        return any(entry.scheme for entry in self.entries)

    @property
    def mixed(self) -> bool:
        """Whether its matrices differ in format."""
        first, *others = (entry.scheme for entry in self.entries)
        if first is None:
            return any(others)
        return not all(scheme and scheme.decodes_as(first) for scheme in others)


def module_of(weight_name: str) -> str:
    """Name the layer that has this weight."""
    return weight_name.removesuffix(".weight")


def parent_of(weight_name: str) -> str:
    """Name the module that holds the layer that has this weight."""
    return module_of(weight_name).rpartition(".")[0]


def is_never_quantized(weight_name: str) -> bool:
    """Say whether servers hold this weight on disk unquantized, whatever a checkpoint declares."""
    return module_of(weight_name).endswith(_NEVER_QUANTIZED)


def served_caution(weight_name: str, traced: Caution | None) -> Caution | None:
    """Adapt the caution that tracing gave a linear weight on disk to what servers can load."""
    if traced is Caution.INDEXER and module_of(weight_name).endswith(_FUSED_INDEXER):
        return Caution.FUSED_INDEXER
    if traced is not Caution.INDEXER and is_never_quantized(weight_name):
        return Caution.NOT_SERVED_QUANTIZED
    return traced


def fold_indices(name: str) -> str:
    """Replace the index of each layer and expert in a name with a star."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def experts_module(entry: Entry) -> str:
    """Name the module that holds these experts in a server. It ends in `experts` for any model."""
    tensor = entry.pieces[0]
    parent = parent_of(tensor.name).removesuffix(f".{tensor.expert}")
    return parent.removesuffix(".experts") + ".experts"


def fused_group(name: str, tensors: Mapping[str, Tensor]) -> str:
    """Name the first of the linear weights that servers fuse this one with, or else this one."""
    module, _, suffix = name.rpartition(".")
    parent, _, leaf = module.rpartition(".")
    for members in (members for _, _, members in _SERVED_LINEARS if leaf in members):
        siblings = (f"{parent}.{member}.{suffix}" for member in members)
        width = tensors[name].shape[-1]
        fused = [each for each in siblings if each in tensors and tensors[each].shape[-1] == width]
        if len(fused) > 1:
            return fused[0]
    return name


def served_modules(plan: Plan) -> list[ServedModule]:
    """List the linear layers, experts and routers of the language model, and its head."""
    groups: dict[tuple[str, Role], list[Entry]] = defaultdict(list)
    modules = []
    for entry in plan.entries:
        if entry.role is Role.EXPERTS:
            groups[experts_module(entry), entry.role].append(entry)
        elif entry.role is Role.LINEAR:
            groups[entry.group, entry.role].append(entry)
        elif entry.role in (Role.ROUTER, Role.HEAD):
            modules.append(ServedModule(module_of(entry.pieces[0].name), entry.role, (entry,)))
        elif entry.role is Role.EMBEDDING:
            heads = (name for name in map(module_of, entry.tied) if name.endswith("lm_head"))
            modules += [ServedModule(name, Role.HEAD, (entry,)) for name in heads]
    for (name, role), entries in groups.items():
        build = _served_experts if role is Role.EXPERTS else _served_linear
        modules.append(build(name, entries))
    return modules


def _served_experts(name: str, entries: list[Entry]) -> ServedModule:
    on_disk = [module_of(t.name) for entry in entries for t in entry.pieces if t.expert == 0]
    usual = [f"{name}.0.{leaf}" for leaf in ("gate_proj", "up_proj", "down_proj")]
    return ServedModule(name, Role.EXPERTS, tuple(entries), tuple(on_disk or usual))


def _served_linear(group: str, unordered: list[Entry]) -> ServedModule:
    entries = tuple(sorted(unordered, key=lambda entry: entry.name != group))
    members = tuple(dict.fromkeys(module_of(t.name) for entry in entries for t in entry.pieces))
    if len(members) == 1:
        return ServedModule(members[0], Role.LINEAR, entries)
    parent, _, leaf = members[0].rpartition(".")
    return ServedModule(f"{parent}.{FUSED_NAMES.get(leaf, leaf)}", Role.LINEAR, entries, members)
